"""What two generations say to each other.

They may be different releases, in either order. So messages and fields are only added, with defaults,
and what is not understood is skipped. A release that cannot keep to that raises `oldest`.
"""

import os
import select
import socket
from collections import deque
from collections.abc import Sequence

import msgspec
import trio

from instar.messages import Change
from instard.frames import Frames
from instard.metrics.registry import Snapshot
from instard.rpc.connection import State
from instard.runner.messages import KeeperInfo
from instard.worker import SLICE_SECONDS, Slice

PROTOCOL = 1
OLDEST = 1


class _Message(msgspec.Struct, tag=True):
    pass


class Offer(_Message):
    protocol: int
    oldest: int
    listeners: list[str]
    connections: int
    keeper: KeeperInfo | None = None
    to: int | None = None
    dry_run: bool = False
    backends: list[str] = []
    sockets: list[str] = []  # Of services.
    reader: int = 1  # The old daemon's `READER`.


class Loaded(_Message):
    changes: list[Change]
    probation: float


class Failed(_Message):
    """With `hands_back`, the sender has been serving, and a `Switch` follows."""

    reason: str
    message: str
    hands_back: bool = False


class Listener(_Message):
    address: str
    protocol: str


class Socket(_Message):
    address: str


class Handles(_Message):
    tree: str
    names: list[str]


class Transferred(_Message):
    pass


class Switch(_Message):
    attempt: int
    began: float
    paused: float
    counters: Snapshot


class Connections(_Message):
    states: list[State]


class Ping(_Message):
    pass


class Pong(_Message):
    pause: float | None = None
    is_deploying: bool = False  # The new daemon keeps the deadline for that itself.


class Probe(_Message):
    pass


class Applied(_Message):
    pass


Message = (
    Offer
    | Loaded
    | Failed
    | Listener
    | Socket
    | Handles
    | Transferred
    | Switch
    | Connections
    | Ping
    | Pong
    | Probe
    | Applied
)


class _Header(msgspec.Struct):
    fds: int
    message: msgspec.Raw


_decode_header = msgspec.json.Decoder(_Header).decode
_decode_message = msgspec.json.Decoder(Message).decode


class Link:
    def __init__(self, sock: socket.socket) -> None:
        self._frames = Frames(sock)
        self._inbox: deque[bytearray] = deque()

    def queue(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Takes over `fds`."""
        self._frames.queue(msgspec.json.encode({"fds": len(fds), "message": message}), fds)

    async def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        self.queue(message, fds)
        while not self._frames.flush():
            await trio.lowlevel.wait_writable(self._frames.sock)

    async def receive(self) -> tuple[Message, list[int]]:
        """Raises ConnectionError at the end."""
        while True:
            while not self._inbox:
                await trio.lowlevel.wait_readable(self._frames.sock)
                self._read()
            header = _decode_header(self._inbox.popleft())
            fds = self._frames.take_fds(header.fds)
            try:
                return _decode_message(header.message), fds
            except msgspec.ValidationError as error:
                for fd in fds:
                    os.close(fd)
                if "`$.type`" not in str(error):
                    raise ConnectionAbortedError(0, f"cannot read the other generation's message: {error}") from None

    def _read(self) -> None:
        """The rest of a long message follows at once. Waiting for it keeps it from taking turns with the callers."""
        share, readable = Slice(), select.poll()
        readable.register(self._frames.sock, select.POLLIN)
        self._inbox.extend(self._frames.receive())
        while not self._inbox and not share.is_over() and readable.poll(SLICE_SECONDS * 1000):
            self._inbox.extend(self._frames.receive())

    def close(self) -> None:
        self._frames.close()
