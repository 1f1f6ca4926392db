"""A child's stdin, when a client feeds it: a pipe, or a terminal. Nothing is buffered here."""

from __future__ import annotations

import binascii
import contextlib
import fcntl
import functools
import os
import struct
import termios
from collections.abc import Callable

from instard.keeper.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    _Sink = Callable[[dict[str, Any]], None]


class Inputs:
    def __init__(self, loop: Loop, send: _Sink, record: _Sink) -> None:
        self._loop = loop
        self._send = send
        self._record = record
        self.fds: dict[str, int] = {}
        self._full: set[str] = set()

    def adopt(self, id: str, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fds[id] = fd

    def resize(self, id: str, rows: int, columns: int) -> None:
        with contextlib.suppress(KeyError, OSError):
            fcntl.ioctl(self.fds[id], termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def feed(self, child: dict[str, Any], message: dict[str, Any]) -> None:
        """Answers once something was taken. `child["fed"]` is None if a keeper died with the input open."""
        id = child["id"]
        fed = child.get("fed")
        offset = message["offset"]
        if id in self._full:
            self._loop.unwatch(self.fds[id])
            self._full.remove(id)
        if id in self.fds and fed is not None and fed >= offset:
            data = binascii.a2b_base64(message["data"])[fed - offset :]
            try:
                written = os.write(self.fds[id], data) if data else 0
            except BlockingIOError:
                self._full.add(id)
                self._loop.watch(self.fds[id], functools.partial(self.feed, child, message), write=True)
                return
            except OSError:  # The child has closed its stdin.
                self._finish(child)
            else:
                child["fed"] = fed + written
                if message["close"] and written == len(data):
                    self._finish(child)
        self._send({"op": "input", "id": id, "asked": offset, "offset": child.get("fed"), "closed": id not in self.fds})

    def _finish(self, child: dict[str, Any]) -> None:
        child["input"] = "whole"
        self._record(child)
        self.close(child["id"])

    def close(self, id: str) -> None:
        if (fd := self.fds.pop(id, None)) is not None:
            if id in self._full:
                self._full.remove(id)
                self._loop.unwatch(fd)
            os.close(fd)
