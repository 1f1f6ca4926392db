"""A client's connection."""

import os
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


class Connection:
    __slots__ = ("_on_wake", "fd", "gone", "interest", "outlives_peer", "parsed", "state", "topic")

    def __init__(self, fd: int, state: State, on_wake: Callable[["Connection"], None]) -> None:
        self.fd = fd
        self.state = state
        self._on_wake = on_wake
        self.interest: int | None = None  # What epoll watches for.
        self.gone = False  # The peer reads no more.
        self.topic: Hashable | None = None  # What the open call waits for.
        self.outlives_peer = False
        self.parsed: Any = None  # The protocol's own view of the open call.

    def wake(self) -> None:
        self.topic = None
        self._on_wake(self)

    def read(self) -> None:
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            self.state.ended = self.gone
            return
        except OSError:
            data, self.gone = b"", True
        self.state.unread += data
        self.state.ended = not data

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
        """Take one step, without blocking. False if it needs more bytes, or has set `topic`."""
