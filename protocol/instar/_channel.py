"""Blocking calls on plain dictionaries. The command line uses this alone, as msgspec is slow to import."""

from __future__ import annotations

import os
import select
import signal
import socket
import time

from instar._exchange import RECONNECT_SECONDS, Exchange
from instar._places import ShortAddress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from instar._ssh import Remote


class Channel:
    def __init__(self, place: str | Remote, patience: float = RECONNECT_SECONDS) -> None:
        self._place = place
        self.path = place if isinstance(place, str) else place.host
        self.patience = patience
        self._idle: socket.socket | None = None
        self._seen_daemon = False
        self._signals: int | None = None

    def wake_on_signals(self) -> None:
        """For a program of our own, as a process has one wakeup fd.

        Python would leave a signal that comes just before `recv` unhandled until the daemon next speaks.
        """
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)

    def close(self) -> None:
        if self._idle:
            self._idle.close()
            self._idle = None

    def another(self) -> Channel:
        """To the same daemon, for another thread."""
        return Channel(self._place, self.patience)

    def call(self, method: str, /, **parameters: Any) -> dict[str, Any]:
        (reply,) = self._replies(Exchange(method, parameters, more=False, patience=self.patience))
        return reply

    def stream(self, method: str, /, **parameters: Any) -> Generator[dict[str, Any], None, None]:
        return self._replies(Exchange(method, parameters, more=True, patience=self.patience))

    def _replies(self, exchange: Exchange) -> Generator[dict[str, Any], None, None]:
        while not exchange.finished:
            # The call owns its connection, so a caller may make other calls while it reads a stream.
            sock, self._idle = self._idle, None
            try:
                sock = sock or self.connect()
                try:
                    sock.sendall(exchange.request(), socket.MSG_NOSIGNAL)
                except ConnectionError:
                    exchange.not_sent()  # Read on: the daemon may have said why before it hung up.
                while not exchange.finished:
                    if (reply := exchange.next_reply()) is None:
                        exchange.receive(self._receive(sock))
                    else:
                        yield reply
            except OSError as error:
                time.sleep(exchange.retry_delay(error, self.path, seen_daemon=self._seen_daemon))
            finally:
                if exchange.reusable and self._idle is None:
                    self._idle = sock
                elif sock:
                    sock.close()

    def _receive(self, sock: socket.socket) -> bytes:
        if self._signals is not None:
            watched = select.poll()
            for fd in (sock.fileno(), self._signals):
                watched.register(fd, select.POLLIN)
            while sock.fileno() not in dict(watched.poll()):
                try:
                    os.read(self._signals, 4096)
                except BlockingIOError:
                    continue  # The handler made a call, which emptied it.
        return sock.recv(1 << 18)

    def connect(self) -> socket.socket:
        tunnel = None if isinstance(self._place, str) else self._place.dial()
        sock = tunnel.sock if tunnel else socket.socket(socket.AF_UNIX)
        try:
            if tunnel:
                while not tunnel.is_open():
                    pass
            else:
                with ShortAddress(self.path) as address:
                    sock.connect(address)
        except BaseException:
            sock.close()
            raise
        self._seen_daemon = True
        return sock
