"""Following one log, as lines that are safe to show."""

import asyncio
import codecs
import collections
import contextlib
import re
import time
from collections.abc import Callable

from instar import messages as m
from instar.aio import AsyncClient
from instar.errors import ConnectionLost, InstarError, NoDaemon, Unavailable
from instartop import _text as text
from instartop._feed import RETRY_SECONDS, Feed

_TAIL, _KEPT, _LONGEST_LINE = 200, 1000, 2000
_FLOOD_LINES = 5000  # In a second. Nobody reads that, so we skip to the end rather than fall behind.
_SETTLE_SECONDS = 0.15  # A key that is held down must not open a log, and perhaps an ssh, for each row.
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")  # These are dropped. Any other escape is shown as text.

_Source = tuple[str | None, str]  # A writer and its stream.


class Lines:
    """As a terminal would have them, where a carriage return lets a progress bar write over itself."""

    def __init__(self) -> None:
        # A whole line goes by its number. An open one goes by its source, and stands where that last wrote.
        self._lines = collections.OrderedDict[int | _Source, tuple[str, bytes]]()  # With what is not yet decoded.
        self.count = 0  # Of all whole lines so far.

    def take(self, chunk: m.LogChunk) -> None:
        if chunk.gap:
            self.note(f"output is missing: {chunk.reason}")
        if not chunk.data:
            return
        source = chunk.id, chunk.stream
        begun, undecoded = self._lines.pop(source, ("", b""))
        data = undecoded + chunk.data
        decoded, length = codecs.utf_8_decode(data, "backslashreplace", False)
        *whole, rest = (begun + decoded).split("\n")
        self.count += len(whole)
        for number, line in enumerate(whole[-_KEPT:], self.count - min(len(whole), _KEPT)):
            self._put(number, _overwritten(line))
        if rest or data[length:]:
            self._put(source, _overwritten(rest) + ("\r" if rest.endswith("\r") else ""), data[length:])

    def note(self, message: str) -> None:
        self._put(self.count, f"({message})")
        self.count += 1

    def _put(self, key: int | _Source, line: str, undecoded: bytes = b"") -> None:
        self._lines[key] = line, undecoded
        if len(self._lines) > _KEPT:
            self._lines.popitem(last=False)

    def all(self) -> list[str]:
        return [line.rstrip("\r") for line, _ in self._lines.values()]


def _overwritten(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2][:_LONGEST_LINE]


class Log:
    def __init__(self, id: str, on_change: Callable[[], None]) -> None:
        self.id = id
        self._on_change = on_change
        self._lines = Lines()
        self.back = 0  # How many lines before the end the view stops.
        self.page = 1

    def move(self, lines: int) -> None:
        self.back = max(min(self.back - lines, len(self._lines.all()) - self.page), 0)

    def draw(self, width: int, height: int) -> list[str]:
        self.page = max(height, 1)
        lines = self._lines.all()
        shown = lines[: max(len(lines) - self.back, self.page)][-self.page :]
        rows = [row for line in shown for row in text.wrapped(_COLOURS.sub("", line).expandtabs(), width)]
        return rows[-self.page :]

    async def follow(self, client: AsyncClient, feed: Feed) -> None:
        await asyncio.sleep(_SETTLE_SECONDS)
        async with client:
            while True:
                try:
                    if await self._read(client):
                        return
                except (NoDaemon, ConnectionLost, Unavailable):
                    pass  # The feed tells of the outage.
                except InstarError as error:
                    self._lines.note(str(error))
                    self._on_change()
                    return
                await asyncio.sleep(RETRY_SECONDS)
                await feed.wait_until_up()

    async def _read(self, client: AsyncClient) -> bool:
        """From the tail on. Returns whether the log has ended, and not merely outrun us."""
        lines, second, count_then = Lines(), time.monotonic(), 0
        async with contextlib.aclosing(client.logs(self.id, stream="both", follow=True, tail=_TAIL)) as chunks:
            async for chunk in chunks:
                before = lines.count
                lines.take(chunk)
                if self.back and lines is self._lines:  # What is being read stays in place.
                    self.move(before - lines.count)
                self._lines = lines
                self._on_change()
                if time.monotonic() > second + 1:
                    second, count_then = time.monotonic(), lines.count
                elif lines.count - count_then > _FLOOD_LINES:
                    return False
        return True
