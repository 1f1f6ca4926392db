"""One Logs call's way through several logs at once, in time order, or through one with an end or a filter.

Its cursor has a part for each log, with commas between. A part is an offset. Where a filter was in the middle of a
line it is START-OFFSET, and a call that resumes reads again from START, sending nothing up to OFFSET.
"""

import heapq
import time
from collections.abc import Iterator
from typing import Any

from instar.messages import LogChunk, LogsRequest
from instar.text import from_wire
from instard.logs.log import PROXY_INDEX, Entry, Log
from instard.logs.reading import STREAMS, Reading, Source, offset_in
from instard.logs.sieve import Sieve

_ENTRIES_PER_STEP = 1000
_BYTES_PER_STEP = 1 << 17
_HELD_BYTES = 1 << 18  # Of lines that have not matched yet, for the whole call.


class Strand(Reading):
    """One log of a merge. Its request has only its own id, and its own part of the cursor."""

    def __init__(self, log: Log, source: Source, request: LogsRequest, progress: dict[str, Any]) -> None:
        super().__init__(log, source, request, progress)
        self._sieve = Sieve(from_wire(request.contains), progress) if request.contains else None
        self.is_past_until = False

    def _resume(self, cursor: str) -> None:
        start, dash, sent = cursor.partition("-")
        offset = max(offset_in(start), self._source.start)
        self._progress.update(offset=offset, sent=offset_in(sent) if dash else 0)

    @property
    def cursor(self) -> str:
        start = self._sieve.oldest_open() if self._sieve else None
        if start is None:
            start = self.offset
        sent = max(self.offset, self._progress.get("sent", 0))
        return str(sent) if start == sent else f"{start}-{sent}"

    def seeks_tail(self) -> bool:
        """Takes a step back, if the start of the tail is still to be found."""
        if self._progress["lines"] is None:
            return False
        self._rewind()
        return True

    def _count_back(self, entry: Entry) -> int | None:
        return self._sieve.count_back(entry) if self._sieve else super()._count_back(entry)

    def ahead(self) -> Iterator[Entry]:
        """What is still to be taken. A gap is an entry without data, which sorts before all others."""
        offset, end = self.offset, self._progress["end"]
        most = 1  # The other logs may well fill the step.
        while end is None or offset < end:
            entries, following, is_gap = self._log.after(offset, most)
            if is_gap:
                yield Entry(offset, following, 0.0, 0, 0, 0, b"")
            elif not entries:
                return
            for entry in entries:
                if self._is_too_late(entry):
                    self.is_past_until = True
                    return
                yield entry
            offset, most = following, min(most * 8, _ENTRIES_PER_STEP)

    def take(self, entry: Entry) -> LogChunk | None:
        """Moves past the entry. The chunk's cursor is left to the merge."""
        progress, source, id = self._progress, self._source, self._request.id
        is_new = entry.end > progress.get("sent", 0)
        skip = progress["skip"]
        progress.update(offset=entry.end, skip=0)
        if not entry.data:
            if self._sieve:
                self._sieve.forget()
            gap = self.marker(gap=self._log.why_missing(entry.start))
            gap.source = id
            return gap if is_new else None
        if not self._wants(entry):
            return None
        entry.data = entry.data[skip:]
        data = self._sieve.sift(entry) if self._sieve else entry.data
        if not data or not is_new:
            return None
        index = "proxy" if entry.index == PROXY_INDEX else entry.index
        writer = f"{source.name}:{index}" if source.is_service else id
        job = str(entry.number or source.name)
        return LogChunk(STREAMS[entry.stream], data, "", entry.at, job, source=id, writer=writer)

    def trim(self, room: int) -> None:
        if self._sieve:
            self._sieve.trim(room)


class Merge:
    def __init__(self, request: LogsRequest, strands: dict[int, Strand], cursors: list[str]) -> None:
        """`cursors` has a part for each log, and `strands` those that can be read now, by their place in it."""
        self._request = request
        self._strands = strands
        self._cursors = [strands[place].cursor if place in strands else part for place, part in enumerate(cursors)]

    def marker(self) -> LogChunk:
        return LogChunk("stderr" if self._request.stream == "stderr" else "stdout", b"", ",".join(self._cursors))

    def step(self, *, only_one: bool) -> list[LogChunk] | None:
        """None at the end of what there is."""
        if any(strand.seeks_tail() for strand in self._strands.values()):
            return []
        began_at = time.time()
        groups: list[list[LogChunk]] = []
        count = size = 0
        for place, entry in heapq.merge(*map(self._ahead, self._strands), key=lambda each: each[1].at):
            count += 1
            # A log that had nothing a moment ago may by now have something older than this.
            if began_at < entry.at <= time.time() or count > _ENTRIES_PER_STEP or size > _BYTES_PER_STEP:
                break
            size += len(entry.data)
            chunk = self._strands[place].take(entry)
            self._cursors[place] = self._strands[place].cursor
            if chunk is None:
                continue
            chunk.cursor = ",".join(self._cursors)
            if groups and self._continues(groups[-1][-1], chunk):
                groups[-1].append(chunk)
            elif groups and only_one:
                break  # The call ends with the first chunk, whose cursor is before this one.
            else:
                groups.append([chunk])
        for strand in self._strands.values():
            strand.trim(_HELD_BYTES // len(self._strands))
        return [self._joined(group) for group in groups] if count else None

    def _ahead(self, place: int) -> Iterator[tuple[int, Entry]]:
        return ((place, entry) for entry in self._strands[place].ahead())

    def _continues(self, last: LogChunk, chunk: LogChunk) -> bool:
        is_same = (last.source, last.id, last.stream) == (chunk.source, chunk.id, chunk.stream)
        return is_same and not chunk.gap and not self._request.timestamps

    def _joined(self, group: list[LogChunk]) -> LogChunk:
        chunk = group[0]
        chunk.data, chunk.cursor = b"".join(each.data for each in group), group[-1].cursor
        if not self._request.also:
            chunk.source = chunk.writer = None
        return chunk
