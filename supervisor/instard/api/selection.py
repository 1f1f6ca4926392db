"""The jobs that a list of ids names, where 12_[3-7] stands for those tasks."""

import re
from collections.abc import Iterator

from instar.messages import ArraySummary
from instard.api.lookup import find
from instard.errors import refusal
from instard.model import arrays
from instard.model.job import Record
from instard.store import Store
from instard.store.bodies import encode

_FEW = 1000
_TASKS = re.compile(r"([0-9]+)_\[(.*)\]")


def named(store: Store, ids: list[str], after: int, *, tasks: bool) -> Iterator[tuple[int, Record | None, int]]:
    """As `JobTable.scan`: the position, the record and its size. A range may reach beyond its array.

    With `tasks`, an array is followed by those that have a record.
    """
    position = 0
    for id in ids:
        if match := _TASKS.fullmatch(id):
            array, spans = match[1], _spans(store, match[1], match[2])
        else:
            position += 1
            record = find(store, id) if position > after or tasks else None
            if position > after:
                yield _listed(position, record)
            summary = record.job.array if record and tasks else None
            array, spans = id, list(arrays.ranges(summary.indices)) if summary else []
            if summary and position + summary.tasks > after and (few := _few_rows(store, id, summary)) is not None:
                yield from (_listed(position + at, store.jobs.get(task)) for at, task in few if position + at > after)
                position, spans = position + summary.tasks, []
        for span in spans:
            for offset in range(max(after - position, 0), len(span)):
                task = f"{array}_{span[offset]}"
                yield _listed(
                    position + offset + 1, store.jobs.get(task) if match or store.jobs.has_row(task) else None
                )
            position += len(span)


def _few_rows(store: Store, id: str, summary: ArraySummary) -> list[tuple[int, str]] | None:
    """The place, from 1, and the id of each task that has a record. None if a look at every index costs no more."""
    if summary.tasks <= _FEW or len(ids := store.jobs.all_member_ids(id, _FEW)) == _FEW:
        return None
    return sorted(((arrays.position_of(summary, int(task.partition("_")[2])) or 0) + 1, task) for task in ids)


def _listed(position: int, record: Record | None) -> tuple[int, Record | None, int]:
    return position, record, len(encode(record)) if record else 0


def _spans(store: Store, id: str, indices: str) -> list[range]:
    summary = find(store, id).job.array
    if summary is None:
        raise refusal("InvalidRequest", f"job {id} is no array, so it has no tasks")
    end = max(span.stop for span in arrays.ranges(summary.indices))
    spans = [range(span.start, min(span.stop, end), span.step) for span in arrays.ranges(indices.replace(" ", ""))]
    if sum(map(len, spans)) > arrays.MAX_TASKS:
        raise refusal("LimitExceeded", f"a range names at most {arrays.MAX_TASKS} tasks")
    return spans
