"""What the keeper says, as types. `instard.keeper` describes the wire."""

from typing import Any

import msgspec
from msgspec import Struct

from instard.model.events import Report


class KeeperInfo(Struct, frozen=True):
    pid: int
    version: str
    code: str
    protocol: int
    fd_limit: int
    abilities: list[str] = []


class KeeperState(Struct, frozen=True):
    """Each link begins with this."""

    info: KeeperInfo
    running: list[str]
    ended: list[Report]
    sockets: dict[str, int]


class Notice(Struct, frozen=True):
    """`op` is output, input, ready or no_room."""

    op: str
    id: str
    end: int | None = None
    gap: int | None = None
    mono: float = 0.0
    offset: int | None = None
    asked: int | None = None
    closed: bool = False
    why: str = "the disk is full"


class Listener:
    """Each listener hears everything, and picks what is its own."""

    def on_attached(self, state: KeeperState) -> None:
        """If this raises, the link is made anew."""

    def on_reports(self, reports: list[Report]) -> None:
        pass

    def on_notice(self, notice: Notice) -> None:
        pass


def report_from(message: dict[str, Any]) -> Report:
    if failure := message.get("failure"):  # It may quote a path that is not UTF-8.
        failure["message"] = failure["message"].encode(errors="surrogateescape").decode(errors="backslashreplace")
    return msgspec.convert(message, Report)
