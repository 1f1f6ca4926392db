"""What a method is given, and what it may return.

A method is called again and again until it returns a reply, perhaps by another generation each time.
It keeps what it must remember in `call.progress`, as JSON data. One that only reads may instead return a generator,
which yields wherever others can have a turn and returns the reply. Another generation starts that anew.
"""

from collections.abc import Callable, Generator, Hashable
from typing import Any, TypeVar

from msgspec import Struct

from instard.rpc.access import Caller

T = TypeVar("T")
Steps = Generator[None, None, T]


class Call(Struct):
    caller: Caller
    more: bool
    progress: dict[str, Any]
    fd: int = -1  # Of its connection, to ask the kernel about the caller.


class Wait(Struct):
    """Call me again when `topic` is notified. With `outlives_peer`, also if the caller has hung up."""

    topic: Hashable
    outlives_peer: bool = False


class More(Struct):
    """Send these replies of a stream, which may be none, and call me again."""

    replies: list[Any]
    outlives_peer: bool = False


Handler = Callable[[Call, Any], object]


class Method(Struct):
    request: type[Struct]
    handler: Handler
    admins_only: bool = False
    # Its steps then share the commit of the loop's turn, and are undone and taken again if that fails. So they may
    # change nothing but the store and `call.progress`. Any other method sees only what is committed.
    writes: bool = False
    only_reads: bool = False  # It is not begun for a caller that has hung up.


class Interface(Struct):
    name: str
    description: str
    methods: dict[str, Method]
