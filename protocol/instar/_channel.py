"""Blocking calls on plain dictionaries. The command line uses this alone, as msgspec is slow to import."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time

from instar._exchange import RECONNECT_SECONDS, Exchange
from instar._link import Link, Pause

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Generator
    from typing import Any

    from instar._link import Deadline
    from instar._ssh import Remote


_READER_SECONDS = 1.0  # A stream that ends this soon after its reader has left, as with `| grep -q`, ends well.


class ReaderGone(Exception):
    """Nobody reads `Channel.output` any more."""


class Channel(Link):
    def __init__(self, place: str | Remote, patience: float = RECONNECT_SECONDS) -> None:
        super().__init__(place, patience)
        self._signals: int | None = None
        self.wake_at: float | None = None  # From this monotonic time on, a quiet stream yields an empty reply.
        self._give_up_at: float | None = None
        self.output: int | None = None  # A pipe or socket. Once its reader has left, a stream raises ReaderGone.

    def wake_on_signals(self) -> None:
        """For a program of our own, as a process has one wakeup fd.

        Python would leave a signal that comes just before `poll` unhandled until the daemon next speaks.
        """
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)

    def expect_daemon(self) -> None:
        """Even a first call then waits for one that is away."""
        self._seen_daemon = True

    def another(self) -> Channel:
        """To the same daemon, for another thread."""
        other = Channel(self._place, self.patience)
        other._seen_daemon = self._seen_daemon
        return other

    def call(self, method: str, deadline: Deadline | None = None, /, **parameters: object) -> dict[str, Any]:
        (reply,) = self._replies(Exchange(method, parameters, more=False, patience=self.patience), deadline)
        return reply

    def stream(self, method: str, /, **parameters: object) -> Generator[dict[str, Any], None, None]:
        return self._replies(Exchange(method, parameters, more=True, patience=self.patience), None)

    def connect(self) -> socket.socket:
        """A blocking connection, which is the caller's to use and close."""
        import socket

        with contextlib.closing(self._connect()) as pauses:
            try:
                while True:
                    self._wait(next(pauses), is_stream=False)
            except StopIteration as connected:
                sock = socket.socket(fileno=connected.value.detach())
        sock.setblocking(True)
        return sock

    def _replies(self, exchange: Exchange, deadline: Deadline | None) -> Generator[dict[str, Any], None, None]:
        with contextlib.closing(self._steps(exchange, deadline)) as steps:
            for step in steps:
                if not isinstance(step, Pause):
                    yield step
                    continue
                is_down = step.fd is None
                if exchange.more and is_down and self.wake_at is not None:
                    yield {}
                if not self._wait(step, is_stream=exchange.more and step.is_for_reply):
                    yield {}

    def _wait(self, pause: Pause, *, is_stream: bool) -> bool:
        """False if a stream was quiet until `wake_at`."""
        if pause.fd is None:
            time.sleep(pause.seconds or 0)
            return True
        watched = select.poll()
        watched.register(pause.fd, pause.events)
        if self._signals is not None:
            watched.register(self._signals, select.POLLIN)
        if is_stream and self.output is not None and self._give_up_at is None:
            watched.register(self.output, 0)
        seconds = self._stream_seconds() if is_stream else pause.seconds
        ready = dict(watched.poll(None if seconds is None else seconds * 1000))
        if self.output in ready:
            self._give_up_at = time.monotonic() + _READER_SECONDS
        if pause.fd in ready:
            return True
        if self._signals in ready:
            with contextlib.suppress(BlockingIOError):  # The handler made a call, which emptied the pipe.
                os.read(self._signals, 4096)
        if is_stream and _has_come(self._give_up_at):
            raise ReaderGone
        return not (is_stream and _has_come(self.wake_at))

    def _stream_seconds(self) -> float | None:
        moments = [each for each in (self.wake_at, self._give_up_at) if each is not None]
        if not moments:
            return None
        return max(min(moments) - time.monotonic(), 0)


def _has_come(moment: float | None) -> bool:
    return moment is not None and time.monotonic() >= moment
