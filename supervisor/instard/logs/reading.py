"""One Logs call's way through a log. All that it remembers is in the call's progress."""

from typing import Any

from msgspec import Struct

from instar.messages import LogChunk, LogsRequest
from instard.errors import refusal
from instard.logs.log import Entry, Log

STREAMS = ("stdout", "stderr")


class Source(Struct):
    """A log, and which of it is wanted."""

    name: str
    is_finished: bool
    can_grow: bool = True
    start: int = 0
    stop: int | None = None  # Where the wanted run ends, if another has followed it.
    number: int | None = None
    index: int | None = None
    end: int = 0  # How far it is known to have been written.
    child: str | None = None  # The keeper's child that waits for an attached reader.
    is_service: bool = False
    is_placed: bool = True  # Where an instance's output starts is not known until it has a process.


class Reading:
    def __init__(self, log: Log, source: Source, request: LogsRequest, progress: dict[str, Any]) -> None:
        self._log = log
        self._source = source
        self._request = request
        self._progress = progress
        if "offset" in progress:
            return
        # Without follow, a job that writes faster than the caller reads must not keep it for ever.
        progress.update(offset=source.start, skip=0, lines=None, end=None if request.follow else log.end())
        if source.stop is not None:
            progress["end"] = source.stop
        if request.cursor is not None:
            self._resume(request.cursor)
        elif request.tail is not None:
            entries, whole_to = log.before(log.end() if source.stop is None else source.stop, 1)
            progress.update(offset=entries[0].end if entries else whole_to, lines=request.tail or None, is_last=True)
        elif request.since_at is not None:
            first, _, _ = log.after(log.oldest, 1)
            if first and first[0].at < request.since_at:
                progress["offset"] = max(log.start_of(request.since_at), source.start)

    def _resume(self, cursor: str) -> None:
        self._progress["offset"] = offset_in(cursor)

    @property
    def offset(self) -> int:
        return int(self._progress["offset"])

    def _wants(self, entry: Entry) -> bool:
        source, request = self._source, self._request
        is_theirs = source.number in (None, entry.number) and source.index in (None, entry.index)
        is_in_time = entry.at >= (request.since_at or 0) and not self._is_too_late(entry)
        is_of_the_run = source.start <= entry.start and (source.stop is None or entry.start < source.stop)
        return is_theirs and is_of_the_run and request.stream in ("both", STREAMS[entry.stream]) and is_in_time

    def _is_too_late(self, entry: Entry) -> bool:
        return self._request.until_at is not None and entry.at > self._request.until_at

    def step(self, *, only_one: bool) -> list[LogChunk] | None:
        """None at the end of what there is."""
        progress = self._progress
        if progress["lines"] is not None:
            self._rewind()
            return []
        if progress["end"] is not None and self.offset >= progress["end"]:
            return None
        entries, offset, is_gap = self._log.after(self.offset)
        if offset == self.offset:
            return None
        if is_gap:
            reason = self._log.why_missing(self.offset)
            progress.update(offset=offset, skip=0)
            return [self.marker(gap=reason)]
        groups: list[list[Entry]] = []
        for entry in entries:
            if self._wants(entry):
                last = groups[-1][-1] if groups else None
                if last and (last.stream, last.number) == (entry.stream, entry.number) and not self._request.timestamps:
                    groups[-1].append(entry)
                elif last and only_one:
                    break
                else:
                    groups.append([entry])
                entry.data = entry.data[progress["skip"] :]
            progress.update(offset=entry.end, skip=0)
        return [self._chunk(group) for group in groups]

    def _chunk(self, group: list[Entry]) -> LogChunk:
        first, data = group[0], b"".join(entry.data for entry in group)
        id = str(first.number or self._source.name)
        return LogChunk(STREAMS[first.stream], data, str(group[-1].end), first.at, id)

    def marker(self, *, gap: str | None = None) -> LogChunk:
        """`gap` is why output is missing here."""
        stream = "stderr" if self._request.stream == "stderr" else "stdout"
        return LogChunk(stream, b"", str(self.offset), gap=gap is not None, reason=gap)

    def _rewind(self) -> None:
        progress = self._progress
        entries, offset = self._log.before(self.offset)
        for entry in filter(self._wants, entries):
            skip = self._count_back(entry)
            if skip is not None:
                progress.update(offset=entry.start, skip=skip, lines=None)
                return
        progress["offset"] = offset
        if entries and entries[-1].at < (self._request.since_at or 0):
            progress["lines"] = None
        elif offset <= max(self._log.oldest, self._source.start):
            progress.update(offset=self._source.start, lines=None)

    def _count_back(self, entry: Entry) -> int | None:
        """Where in this entry the tail starts, if it does."""
        progress = self._progress
        # The newline that ends the output starts no line.
        data = entry.data.removesuffix(b"\n") if progress.pop("is_last", False) else entry.data
        if (count := data.count(b"\n")) >= progress["lines"]:
            return len(data.rsplit(b"\n", progress["lines"])[0]) + 1
        progress["lines"] -= count
        return None


def offset_in(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 19):
        raise refusal("InvalidRequest", "cursor must be that of an earlier reply")
    return int(cursor)
