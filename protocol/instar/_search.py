"""Searching logs for a regular expression, with no I/O. It runs in the client, where a slow one holds up nobody else.

Make a Logs call for each of `requests`. Give each reply to `take`, and call `finish` after the call's last. Both return
the chunks to pass on, which all have data or a gap.
"""

from __future__ import annotations

import binascii
import itertools
import re
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Chunk = dict[str, Any]

_LONGEST_LINE = 1 << 24  # A longer one is searched in pieces.


class Search:
    def __init__(self, pattern: str | re.Pattern[str] | None, parameters: dict[str, Any]) -> None:
        """With no pattern, all output passes as it comes."""
        self._pattern = None if pattern is None else re.compile(pattern)
        self._parameters = parameters
        self._cursor: str | None = None
        self._open: dict[tuple[str, str], tuple[bytearray, Chunk]] = {}  # Each writer's unfinished line.
        self._tail: _Tail | None = None
        self._follows_later = False
        tail = parameters.get("tail")
        if self._pattern and isinstance(tail, int) and tail > 0 and parameters.get("cursor") is None:
            self._tail = _Tail(tail)
            self._follows_later = bool(parameters.get("follow"))

    def requests(self) -> Iterator[dict[str, Any]]:
        if self._tail is None:
            yield self._parameters
            return
        # Only the whole log shows which matches are the last.
        yield self._parameters | {"tail": None, "follow": False}
        if self._follows_later:
            self._follows_later = False
            yield self._parameters | {"tail": None, "cursor": self._cursor}

    def take(self, reply: Chunk) -> list[Chunk]:
        self._cursor = reply.get("cursor", self._cursor)
        if self._pattern is None:
            return [reply] if reply.get("data") or reply.get("gap") else []
        if reply.get("gap"):
            cut = self._close([writer for writer, (_, chunk) in self._open.items() if _source(chunk) == _source(reply)])
            if self._tail is None:
                return [*cut, reply]
            self._tail.add_gap(reply)
            return []
        if not reply.get("data"):
            return []
        writer = reply["id"], reply["stream"]
        held, _ = self._open.pop(writer, (bytearray(), reply))
        ended, newline, rest = binascii.a2b_base64(reply["data"]).rpartition(b"\n")
        lines = b""
        if newline:
            lines, held = bytes(held) + ended + newline, bytearray()
        held += rest
        if len(held) >= _LONGEST_LINE:
            lines += held
        elif held:
            self._open[writer] = held, reply
        return self._matches(lines, reply)

    def finish(self) -> list[Chunk]:
        chunks = [] if self._follows_later else self._close(list(self._open))
        if self._tail:
            chunks, self._tail = self._tail.chunks(), None
        return chunks

    def _close(self, writers: list[tuple[str, str]]) -> list[Chunk]:
        """Their unfinished lines will get no more."""
        chunks = []
        for writer in writers:
            held, chunk = self._open.pop(writer)
            chunks += self._matches(bytes(held), chunk)
        return chunks

    def _matches(self, data: bytes, chunk: Chunk) -> list[Chunk]:
        assert self._pattern
        search = self._pattern.search
        *whole, last = data.decode(errors="surrogateescape").split("\n")
        found = [f"{line}\n" for line in whole if search(line)]
        if last and search(last):
            found.append(last)
        if self._tail:
            self._tail.add(found, chunk)
            return []
        return [_with_text(chunk, "".join(found))] if found else []


class _Tail:
    """The last matches of each log, and the gaps in which one of those may have been."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._numbers = itertools.count()
        self._lines: dict[str | None, deque[tuple[int, Chunk]]] = {}
        self._gaps: list[tuple[int, Chunk]] = []

    def add(self, lines: list[str], chunk: Chunk) -> None:
        kept = self._lines.setdefault(_source(chunk), deque(maxlen=self._count))
        kept.extend((next(self._numbers), _with_text(chunk, line)) for line in lines[-self._count :])

    def add_gap(self, chunk: Chunk) -> None:
        self._gaps.append((next(self._numbers), chunk))

    def chunks(self) -> list[Chunk]:
        numbered = [each for kept in self._lines.values() for each in kept]
        for number, gap in self._gaps:
            kept = self._lines.get(_source(gap), deque())
            if len(kept) < self._count or kept[0][0] < number:
                numbered.append((number, gap))
        return [chunk for _, chunk in sorted(numbered, key=lambda each: each[0])]


def _source(chunk: Chunk) -> str | None:
    return chunk.get("source")


def _with_text(chunk: Chunk, text: str) -> Chunk:
    return chunk | {"data": binascii.b2a_base64(text.encode(errors="surrogateescape"), newline=False).decode()}
