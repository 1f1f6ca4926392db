"""Keeps the lines that hold a text. It takes no regular expression, as one can run for hours."""

from typing import Any

from instard.logs.log import Entry

_BYTES = "latin-1"  # A call's progress is JSON, and this turns any bytes into a string and back.
_LINE_COST = 64  # What an open line weighs beside its bytes.
_MOST_SEQUELS = 256  # A crash loop leaves any number of writers in a log.


class Sieve:
    """A line can span entries, with those of other writers in between. It passes from the moment that it matches."""

    def __init__(self, text: bytes, progress: dict[str, Any]) -> None:
        self._text = text.decode(_BYTES)
        self._progress = progress
        # Each writer's unfinished line, the oldest first: the offset of its first entry, and the part of it that is
        # held back, or None once it has matched.
        self._open: dict[str, tuple[int, str | None]] = progress.setdefault("open", {})

    def oldest_open(self) -> int | None:
        return next((start for start, _ in self._open.values()), None)

    def forget(self) -> None:
        self._open.clear()

    def sift(self, entry: Entry) -> bytes:
        writer = _writer(entry)
        first, newline, others = entry.data.decode(_BYTES).partition("\n")
        start, held = self._open.get(writer, (entry.start, ""))
        line = (held or "") + first
        has_matched = held is None or self._text in line
        passed = line + newline if has_matched else ""
        if newline:
            self._open.pop(writer, None)
            *whole, line = others.split("\n")
            start, has_matched = entry.start, self._text in line
            passed += "".join([f"{each}\n" for each in whole if self._text in each])
            if has_matched:
                passed += line
        if line:
            self._open[writer] = start, None if has_matched else line
        return passed.encode(_BYTES)

    def trim(self, room: int) -> None:
        """Drops the oldest of what is held back beyond `room` bytes."""
        for writer, (start, held) in reversed(list(self._open.items())):
            room -= _LINE_COST
            if room <= 0:
                del self._open[writer]
            elif held:
                self._open[writer] = start, held[-room:]
                room -= len(held)

    def count_back(self, entry: Entry) -> int | None:
        """Counts matching lines off the tail, given entries from the last. Says where in this one the tail starts."""
        progress, writer = self._progress, _writer(entry)
        # How the line goes on in its writer's next entry, or None if it has been counted.
        sequels: dict[str, str | None] = progress.setdefault("sequels", {})
        sequel = sequels.pop(writer, "")
        if len(sequels) >= _MOST_SEQUELS:
            del sequels[next(iter(sequels))]
        position = len(entry.data)
        for piece in reversed(entry.data.decode(_BYTES).split("\n")):
            if progress["lines"] and sequel is not None and self._text in piece + sequel:
                progress["lines"] -= 1
                sequel = None
            position -= len(piece)
            if not position:
                sequels[writer] = None if sequel is None else (piece + sequel)[: len(self._text)]
            elif not progress["lines"]:
                del progress["sequels"]
                return position
            else:
                position, sequel = position - 1, ""
        return None


def _writer(entry: Entry) -> str:
    return f"{entry.number}/{entry.stream}"
