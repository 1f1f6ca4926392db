"""A client's connection."""

import contextlib
import os
import socket
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from msgspec import Struct, field

_READ_BYTES = 1 << 16


class State(Struct, omit_defaults=True):
    """All that a successor needs, beside the descriptor."""

    listener: str
    protocol: str
    uid: int = -1
    unread: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)
    call: bytes | None = None  # The request that is open,
    progress: dict[str, Any] = {}  # and how far it has come.
    ended: bool = False  # The peer will send no more.
    closing: bool = False  # We will answer no more.
    pid: int = 0  # The caller's, if it is known.


class Connection:
    __slots__ = (
        "_on_wake",
        "fd",
        "gone",
        "interest",
        "is_readable",
        "outlives_peer",
        "parsed",
        "state",
        "steps",
        "topic",
        "wants_to_write",
    )

    def __init__(self, fd: int, state: State, on_wake: Callable[["Connection"], None]) -> None:
        self.fd = fd
        self.state = state
        self._on_wake = on_wake
        self.interest: int | None = None  # What epoll watches for.
        self.gone = False  # The peer reads no more.
        self.topic: Hashable | None = None  # What the open call waits for.
        self.outlives_peer = False
        self.parsed: Any = None  # The protocol's own view of the open call,
        self.steps: Any = None  # and the rest of it, if its method is a generator.
        self.is_readable = False
        self.wants_to_write = False  # The next step of the open call needs the turn's transaction.

    @property
    def size(self) -> int:
        state = self.state
        return len(state.unread) + len(state.call or b"") + len(state.unsent)

    def wake(self) -> None:
        self.topic = None
        self._on_wake(self)

    def read(self) -> None:
        self.is_readable = False
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            self.state.ended = self.gone
            return
        except OSError:
            data, self.gone = b"", True
        self.state.unread += data
        self.state.ended = not data

    def answer_aside(self, answer: Callable[[State], bool]) -> None:
        """Nothing is taken from the socket unless it is answered. The caller keeps anyone else from reading."""
        state = self.state
        if state.unread or state.call or state.unsent or state.closing or self.gone:  # In the order of the bytes' way.
            return
        with socket.socket(fileno=os.dup(self.fd)) as sock:
            request = sock.recv(_READ_BYTES, socket.MSG_PEEK)
            copy = State(state.listener, state.protocol, state.uid, bytearray(request))
            if answer(copy) and copy.call is None:
                sock.recv(len(request) - len(copy.unread))
                with contextlib.suppress(BlockingIOError):
                    del copy.unsent[: sock.send(copy.unsent)]
                if copy.unsent or copy.closing:
                    sock.shutdown(socket.SHUT_RDWR)

    def flush(self) -> None:
        unsent = self.state.unsent
        if unsent and not self.gone:
            try:
                del unsent[: os.write(self.fd, unsent)]
            except BlockingIOError:
                pass
            except OSError:
                self.gone = True
        if self.gone:
            unsent.clear()


class WireProtocol(Protocol):
    max_request_bytes: int

    def advance(self, connection: Connection) -> bool:
        """Take one step, without blocking. False if it needs more bytes, or has set `topic` or `wants_to_write`."""
