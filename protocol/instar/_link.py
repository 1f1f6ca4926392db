"""A client's connections to one daemon: connect, send, read, and connect again.

Nothing here blocks. Where it would, it yields a `Pause`, and `_channel` or `_async_channel` does the waiting. So
blocking calls, trio and asyncio all run this same code.
"""

from __future__ import annotations

import _socket as socket  # All that we need, and `socket` takes a tenth of the command's start to import.
import select
import time

from instar._exchange import RECONNECT_SECONDS, Exchange
from instar._places import ShortAddress
from instar.errors import TimedOut

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from instar._ssh import Remote

_BACKLOG_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 3600.0  # poll() overflows beyond 24 days.


class Pause:
    """Wait until `fd` has one of the poll `events`, or until `seconds` have passed. Waking early is harmless."""

    def __init__(
        self, fd: int | None = None, events: int = 0, *, seconds: float | None = None, is_for_reply: bool = False
    ) -> None:
        self.fd = fd
        self.events = events
        self.seconds = seconds
        self.is_for_reply = is_for_reply


class Deadline:
    def __init__(self, seconds: float, problem: TimedOut) -> None:
        self._at = time.monotonic() + seconds
        self._problem = problem

    def check(self) -> float:
        """Returns the seconds that are left, or raises the problem."""
        left = self._at - time.monotonic()
        if left <= 0:
            raise self._problem
        return left


class Link:
    def __init__(self, place: str | Remote, patience: float = RECONNECT_SECONDS) -> None:
        self._place = place
        self.is_remote = not isinstance(place, str)
        self.path = place if isinstance(place, str) else place.host
        self.patience = patience
        self._idle: socket.socket | None = None
        self._seen_daemon = False

    def close(self) -> None:
        if self._idle:
            self._idle.close()
            self._idle = None

    def _steps(self, exchange: Exchange, deadline: Deadline | None) -> Generator[dict[str, Any] | Pause, None, None]:
        """The replies, and the pauses between them. Closing it early closes the call's connection."""
        if deadline:
            deadline.check()
        steps = self._converse(exchange)
        try:
            for step in steps:
                if deadline and isinstance(step, Pause):
                    step.seconds = min(deadline.check(), step.seconds or _LONGEST_PAUSE_SECONDS)
                yield step
        finally:
            steps.close()

    def _converse(self, exchange: Exchange) -> Generator[dict[str, Any] | Pause, None, None]:
        while not exchange.finished:
            # The call owns its connection, so a caller may make other calls while it reads a stream.
            sock, self._idle = self._idle, None
            try:
                if sock is None:
                    sock = yield from self._connect()
                yield from _send(sock, exchange)
                yield from _receive(sock, exchange)
            except OSError as error:
                yield Pause(seconds=exchange.retry_delay(error, self.path, seen_daemon=self._seen_daemon))
            finally:
                if exchange.reusable and self._idle is None:
                    self._idle = sock
                elif sock:
                    sock.close()

    def _connect(self) -> Generator[Pause, None, socket.socket]:
        tunnel = None if isinstance(self._place, str) else self._place.dial()
        sock = tunnel.sock if tunnel else socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            if tunnel:
                while not tunnel.is_open():
                    yield Pause(sock.fileno(), select.POLLIN)
            else:
                while not _is_accepted(sock, self.path):
                    yield Pause(seconds=_BACKLOG_SECONDS)
        except BaseException as error:
            sock.close()
            if isinstance(error, ConnectionResetError):  # The bridge had reached a daemon, which has died.
                self._seen_daemon = True
            raise
        self._seen_daemon = True
        return sock


def _is_accepted(sock: socket.socket, path: str) -> bool:
    try:
        with ShortAddress(path) as address:
            sock.connect(address)
    except BlockingIOError:  # The listener's backlog is full, and poll() cannot wait for room in it.
        return False
    return True


def _send(sock: socket.socket, exchange: Exchange) -> Generator[Pause, None, None]:
    unsent = memoryview(exchange.request())
    while unsent:
        try:
            sent = sock.send(unsent, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        except ConnectionError:
            exchange.not_sent()  # The caller reads on, as the daemon may have said why before it hung up.
            return
        unsent = unsent[sent:]
        if unsent:
            yield Pause(sock.fileno(), select.POLLOUT)


def _receive(sock: socket.socket, exchange: Exchange) -> Generator[dict[str, Any] | Pause, None, None]:
    while not exchange.finished:
        reply = exchange.next_reply()
        if reply is not None:
            yield reply
            continue
        yield Pause(sock.fileno(), select.POLLIN, is_for_reply=True)
        try:
            exchange.receive(sock.recv(1 << 18))
        except BlockingIOError:
            continue
