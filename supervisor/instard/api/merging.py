"""The method Logs, for a call with `also`, `untilAt` or `contains`."""

import math
import time
from collections.abc import Callable
from typing import Any

import msgspec

from instar.errors import CallError
from instar.messages import LogChunk, LogsRequest
from instard.api.streams import StreamMethods
from instard.errors import refusal
from instard.logs.merge import Merge, Strand
from instard.logs.reading import Source
from instard.notifier import AnyOf
from instard.rpc.calls import Call, More, Wait

Find = Callable[[str, dict[str, Any]], Source]  # Takes an id, and the progress of that id alone.


def is_plain(request: LogsRequest) -> bool:
    return not request.also and request.until_at is None and request.contains is None


def read_merged(streams: StreamMethods, find: Find, call: Call, request: LogsRequest) -> LogChunk | More | Wait:
    ids = _distinct([request.id, *request.also])
    cursors = request.cursor.split(",") if request.cursor else ["0"] * len(ids)
    _check(request, len(cursors) == len(ids))
    until_at = math.inf if request.until_at is None else request.until_at
    follows = request.follow and time.time() < until_at  # Asked before the logs are read, so no line is missed.
    progress = call.progress.setdefault("each", [{} for _ in ids])
    sources = _sources(find, ids, progress, was_accepted=bool(request.cursor or call.progress.get("is_accepted")))
    call.progress["is_accepted"] = True

    ends: dict[str, int] = {}
    for source in sources.values():
        ends[source.name] = max(ends.get(source.name, 0), source.end)
    logs = {name: streams.log_of(name, end) for name, end in ends.items()}
    strands = {}
    for place, source in sources.items():
        if source.is_placed:
            own = msgspec.structs.replace(request, id=ids[place], cursor=cursors[place] if request.cursor else None)
            strands[place] = Strand(logs[source.name], source, own, progress[place])

    merge = Merge(request, strands, cursors)
    chunks = merge.step(only_one=not call.more)
    if chunks is not None:
        return More(chunks) if call.more or not chunks else chunks[0]
    growing = [
        (source, strands[place].offset if place in strands else 0)
        for place, source in sources.items()
        if not source.is_finished and not (place in strands and strands[place].is_past_until)
    ]
    if not follows or not growing:
        return merge.marker()
    if call.more and not call.progress.get("is_marked"):
        call.progress["is_marked"] = True  # With no cursor, a caller that resumed would count a tail from a later end.
        return More([merge.marker()])
    return Wait(AnyOf(tuple(streams.growth_of(source, offset) for source, offset in growing), until_at))


def _distinct(ids: list[str]) -> list[str]:
    """A service includes its instances."""
    return [id for id in dict.fromkeys(ids) if ":" not in id or id.partition(":")[0] not in ids]


def _check(request: LogsRequest, cursor_fits: bool) -> None:
    if not cursor_fits:
        raise refusal("InvalidRequest", "cursor must be that of an earlier reply, to a call with the same id and also")
    if request.attached:
        raise refusal("InvalidRequest", "an attached reader takes all of one job: leave out also, untilAt and contains")
    if "\n" in (request.contains or ""):
        raise refusal("InvalidRequest", "contains is looked for within a line, so it cannot hold a newline")


def _sources(find: Find, ids: list[str], progress: list[dict[str, Any]], *, was_accepted: bool) -> dict[int, Source]:
    """By their place in `ids`. One that is pruned or removed during the call does not end the others."""
    sources = {}
    for place, id in enumerate(ids):
        try:
            sources[place] = find(id, progress[place])
        except CallError as error:
            is_gone = error.name.endswith(".NoSuchJob")
            if not (is_gone and was_accepted and len(ids) > 1):
                raise
    return sources
