"""Arrays. A task gets a record only when it leaves the queue, so a big array costs no more."""

import functools
import itertools
import re
from collections.abc import Iterator

import msgspec

from instar.messages import ACTIVE_STATES, ArraySummary, Job, Usage
from instard.errors import refusal
from instard.model import events, stopping, waiting
from instard.model.effects import CancelUnstarted, TellMembers
from instard.model.job import Record
from instard.model.states import move
from instard.model.transition import Transition

_CATCH_UP_SECONDS = 1.0  # A stop goes to the tasks in slices, and a crash can cut that short.
MAX_TASKS = 1_000_000
_BUCKETS = {"starting": "running", "stopping": "running", "ready": "queued", "deferred": "queued"}
_SUMMED = ("cpu_seconds", "memory_bytes", "cache_bytes", "read_bytes", "write_bytes", "oom_kills")


def parse(text: str, default_limit: int) -> ArraySummary:
    indices, percent, limit = text.replace(" ", "").partition("%")
    if percent and not re.fullmatch(r"[1-9][0-9]{0,6}", limit):
        raise refusal("InvalidRequest", "after the % of an array comes how many tasks run at once, as in 0-99%4")
    spans = ranges(indices)
    tasks = sum(map(len, spans))
    if tasks > MAX_TASKS:
        raise refusal("LimitExceeded", f"an array has at most {MAX_TASKS} tasks, not {tasks}")
    may_overlap = any(a.stop > b.start for a, b in itertools.pairwise(sorted(spans, key=lambda span: span.start)))
    if may_overlap and len(set[int]().union(*spans)) != tasks:
        raise refusal("InvalidRequest", "the array names an index twice")
    return ArraySummary(indices, int(limit or default_limit), tasks, {"queued": tasks})


@functools.lru_cache(maxsize=64)
def ranges(indices: str) -> tuple[range, ...]:
    spans = []
    for text in indices.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", text)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise refusal("InvalidRequest", f"{text[:40]!r} is not part of an array: write 0-99, 1,5,7 or 0-100:10")
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return tuple(spans)


def index_at(summary: ArraySummary, position: int) -> int:
    for span in ranges(summary.indices):
        if position < len(span):
            return span[position]
        position -= len(span)
    raise IndexError(position)


def position_of(summary: ArraySummary, index: int) -> int | None:
    before = 0
    for span in ranges(summary.indices):
        if index in span:
            return before + span.index(index)
        before += len(span)
    return None


def indices_between(summary: ArraySummary, first: int, end: int) -> Iterator[int]:
    """Those at these positions."""
    for span in ranges(summary.indices):
        yield from span[max(first, 0) : max(end, 0)]
        first, end = first - len(span), end - len(span)


def task_of(array: Record, index: int) -> Record | None:
    """A task that has no record of its own: queued, or cancelled with its array."""
    job = array.job
    position = position_of(job.array, index) if job.array else None
    if job.array is None or position is None:
        return None
    if array.is_finished and not array.stop:
        return None  # It has run, and is being pruned.
    task = msgspec.structs.replace(
        job,
        id=f"{job.id}_{index}",
        parent=job.id,
        array_index=index,
        array=None,
        usage=Usage(),
        state="queued",
        reason=None,
        hooks=[],
        killed_leftovers=0,
        dropped_output_bytes=None,
        elapsed_seconds=None,
        limits=msgspec.structs.replace(job.limits),
        started_at=None,
        finished_at=None,
        exit_code=None,
        signal=None,
        processes=None,
        held_by=None,
        number=int(job.id) + (position + 1) % job.array.tasks if job.array.numbered else None,
    )
    if array.stop:
        move(task, "cancelled", array.stop.reason)
        task.finished_at = array.stop.at
    return Record(task, makes_folders=array.makes_folders)


def take_next(array: Record) -> Record:
    """The task at the array's position, which moves on."""
    assert array.job.array
    task = task_of(array, index_at(array.job.array, array.position))
    assert task
    array.position += 1
    return task


def bucket(state: str) -> str:
    """The state under which an array counts a task."""
    return _BUCKETS.get(state, state)


def standing(task: Record) -> str:
    """Its bucket, or else ready or deferred if it is queued with a record of its own."""
    if task.is_set_back and task.job.state == "queued":
        return "deferred" if task.is_deferred else "ready"
    return bucket(task.job.state)


def untouched(array: Record) -> int:
    """How many of its tasks are queued and have no record."""
    assert array.job.array
    return array.job.array.counts.get("queued", 0) - array.ready_tasks - array.deferred_tasks


def quota(array: Record) -> int:
    """How many of its tasks may start now."""
    summary = array.job.array
    assert summary
    if array.suspension or array.stop:
        return 0
    active = summary.counts.get("running", 0) + summary.counts.get("suspended", 0)
    return min(summary.limit - active, summary.counts.get("queued", 0) - array.deferred_tasks)


def _recount(array: Record, before: str, after: str, tasks: int) -> None:
    summary = array.job.array
    assert summary
    counts = dict(summary.counts)
    counts[before] -= tasks
    counts[after] = counts.get(after, 0) + tasks
    counts = {state: count for state, count in counts.items() if count}
    array.job.array = msgspec.structs.replace(summary, counts=counts)


def task_moved(transition: Transition, event: events.TaskMoved) -> None:
    array, job, task = transition.record, transition.record.job, event.task.job
    assert task.array_index is not None
    _recount(array, bucket(event.before), bucket(task.state), 1)
    for place, change in ((event.before, -1), (standing(event.task), 1)):
        array.ready_tasks += change * (place == "ready")
        array.deferred_tasks += change * (place == "deferred")
    if event.ended:
        _add_run(job, event.ended)
        if event.task.turn and not untouched(array):  # Or a task could keep the array's place for ever.
            array.turn = max(array.turn or 0, event.task.turn)
    if not event.task.is_finished:
        return
    _add_run(job, task)
    if task.state != "succeeded" and (array.worst is None or task.array_index < array.worst[0]):
        array.worst = (task.array_index, task.state, task.exit_code, task.signal)


def _add_run(array: Job, task: Job) -> None:
    add_usage(array.usage, task.usage)
    array.killed_leftovers += task.killed_leftovers
    if task.dropped_output_bytes:
        array.dropped_output_bytes = (array.dropped_output_bytes or 0) + task.dropped_output_bytes


def add_usage(total: Usage, task: Usage) -> None:
    for name in _SUMMED:
        used = getattr(task, name)
        if used is not None:
            setattr(total, name, (getattr(total, name) or 0) + used)
    if task.peak_memory_bytes:
        total.peak_memory_bytes = max(total.peak_memory_bytes or 0, task.peak_memory_bytes)


def cancel(transition: Transition, event: events.AskStop) -> None:
    array = transition.record
    assert array.job.array
    array.stop = array.stop or stopping.stop_from(event, transition.now)
    array.suspension = None
    if unstarted := untouched(array):
        _recount(array, "queued", "cancelled", unstarted)
        transition.do(CancelUnstarted(unstarted))
    if event.tasks_too:
        transition.do(TellMembers(events.AskStop(event.final_state, event.reason, event.grace)))


def resume(transition: Transition, event: events.Resume) -> None:
    suspension = transition.record.suspension
    if suspension and event.thaw:
        suspension.thawing = True  # It starts tasks again once none is suspended.


def settle(transition: Transition, event: events.Tick) -> None:
    """An array's own state follows from its tasks'."""
    array, job, now = transition.record, transition.record.job, transition.now
    if stop := waiting.review(transition):
        cancel(transition, stop)
    assert job.array
    counts = job.array.counts
    if array.suspension and array.suspension.thawing and "suspended" not in counts:
        array.suspension = None
    if job.started_at is None and "running" in counts:
        job.started_at, array.began = now.wall, (now.boot, now.mono)
    if not any(state in counts for state in ACTIVE_STATES):
        _finish(transition, counts)
    elif array.stop:
        transition.move("stopping", array.stop.reason)
        transition.wake_by(now.mono + _CATCH_UP_SECONDS)
    elif array.suspension:
        transition.move("suspended", f"suspended by {array.suspension.user}")
    else:
        transition.move("queued" if job.started_at is None else "running", None)


def _finish(transition: Transition, counts: dict[str, int]) -> None:
    array, job = transition.record, transition.record.job
    job.finished_at, job.held_by, array.suspension = transition.now.wall, None, None
    most_first = sorted(counts, key=lambda state: -counts[state])
    summary = ", ".join(f"{counts[state]} {state}" for state in most_first)
    if array.stop and "cancelled" in counts:
        transition.move("cancelled", f"{array.stop.reason}: {summary}")
    elif array.worst:
        index, state, job.exit_code, job.signal = array.worst
        transition.move(state, f"{summary}; the first that did not succeed is {job.id}_{index}")
    else:
        job.exit_code = 0
        transition.move("succeeded", summary)
