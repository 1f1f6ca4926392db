"""Setting a bad record aside alone, and making the sums fit the records that are left."""

import collections
import contextlib
import logging

from instar.messages import FINAL_STATES, Job, Limits, Usage
from instard.jobs import salvage
from instard.jobs.changes import Jobs
from instard.model import arrays, states
from instard.model.job import Record, Run
from instard.rpc.access import user_name
from instard.runner import clock
from instard.store import BadRecord, Store

log = logging.getLogger(__name__)


def set_aside_suspects(store: Store, jobs: Jobs, tree: str) -> list[Record]:
    """Returns the records that stand in for them."""
    suspects, store.suspects = store.suspects, {}
    store.on_rollback(lambda: store.suspects.update(suspects))
    stand_ins, sums_hold = [], True
    for id, why in suspects.items():
        if (outline := store.repairs.outline(id)) is None:
            continue
        kind, _, state, _ = outline
        announced = store.repairs.last_announced(id)
        before = _revive(store, announced or _blank(id, *outline), tree)
        record = _judge(before, state, why, is_first_time=store.repairs.set_aside(id, why))
        store.jobs.put(record, clock.now().wall)
        stand_ins.append(record)
        log.error("job %s is set aside in the table bad_records, and is now %s: %s", id, record.job.state, why)
        may_have_barred = store.tallies.get("bar a downgrade", "") > 0
        if kind == "job" and announced and announced.state == state and not may_have_barred:
            store.bookings.follow(before, record)
            store.queue.leave(id)
        else:
            sums_hold = False
    if not sums_hold:
        recount(store)
    for record in stand_ins:
        jobs.announce_stand_in(record)
    return stand_ins


def _revive(store: Store, job: Job, tree: str) -> Record:
    """A record from what an event says, and from the other tables."""
    if job.array_index is not None:
        store.bulk.restore(job)
    gpus = [device for device, user in store.bookings.gpu_users().items() if user == job.id]
    number = store.jobs.run_number(job.id)
    run = Run(number, clock.now().boot, tree, gpus, launched=job.pid is not None)
    steps = 0 if job.array else len(store.jobs.all_member_ids(job.id, -1))
    record = Record(job, run, bars_downgrade=number > 1 or bool(job.retries or job.preemptible), steps=steps)
    record.retries_used, record.is_cancelled = min(number - 1, job.retries), job.state == "stopping"
    return record


def _judge(revived: Record, state: str, why: str, *, is_first_time: bool) -> Record:
    """A job that has a process goes on, once. Any other unfinished one is lost. `state` is what its row says."""
    record = revived.snapshot()
    job = record.job
    if state in FINAL_STATES:
        states.declare(job, state, job.reason)
    elif job.pid and is_first_time and job.state in states.STARTED_STATES:
        return record
    else:
        states.declare(job, "lost", f"its record was bad, and is set aside: {why}")
    job.finished_at, record.bars_downgrade = job.finished_at or clock.now().wall, False
    return record


def _blank(id: str, kind: str, parent: str | None, state: str, uid: int) -> Job:
    job = Job(id, "unknown", user_name(uid), uid, state, ["unknown"], {}, clock.now().wall, Limits(), Usage())
    if kind == "instance":
        job.service = parent
    elif parent:
        job.parent, job.array_index = parent, int(id.partition("_")[2]) if kind == "task" else None
    return job


def after_rescue(store: Store) -> bool:
    """Returns whether the store is a copy of a damaged one, whose sums had yet to be made to fit."""
    if not store.facts.get("rescued", bool, False):
        return False
    store.facts.delete("rescued")
    store.facts.put("salvage_above", 0)  # Any of the keeper's children may have lost its record.
    salvage.skip_logged(store)
    recount(store)
    return True


def recount(store: Store) -> None:
    """It reads every unfinished job, which only damage is worth."""
    store.tallies.write()
    store.repairs.start_sums_anew()
    store.repairs.end_waits_for_the_lost()
    store.jobs.skip_numbers(store.repairs.highest_number())
    for id in (*store.repairs.unfinished_ids(), *store.repairs.finished_arrays()):
        try:
            record = store.jobs.get(id)
        except BadRecord:  # It is a suspect now, so this runs again.
            continue
        assert record
        if record.job.array:
            _count_tasks(store, record)
        store.bookings.enter_anew(record)
        if record.kind == "array" or (record.kind == "job" and id.isdecimal()):
            store.queue.follow(record)
        if record.is_set_back:
            store.queue.follow_task(record)
        if record.job.array or record.is_deferred:
            store.jobs.wake(id, behind=1)


def _count_tasks(store: Store, array: Record) -> None:
    summary = array.job.array
    assert summary
    counts = collections.Counter[str]()
    for state, tasks in store.repairs.task_counts(array.job.id).items():
        counts[arrays.bucket(state)] += tasks
    without_rows = summary.tasks - counts.total()
    if array.stop or array.is_finished:
        counts["cancelled"] += without_rows
    else:  # Those before its position have had their turn, so a row that is missing there was lost.
        indices = (arrays.index_at(summary, position) for position in range(array.position))
        lost = [index for index in indices if not store.jobs.has_row(f"{array.job.id}_{index}")]
        counts.update(lost=len(lost), queued=without_rows - len(lost))
        if counts["lost"] and array.worst is None:
            array.worst = (min(lost, default=0), "lost", None, None)
    set_back = collections.Counter[str]()
    for id in store.jobs.member_ids(array.job.id):
        with contextlib.suppress(BadRecord):  # It is a suspect now, so this runs again.
            set_back.update(map(arrays.standing, filter(None, [store.jobs.get(id)])))
    found = +counts, set_back["ready"], set_back["deferred"]
    if found != (summary.counts, array.ready_tasks, array.deferred_tasks):
        summary.counts, array.ready_tasks, array.deferred_tasks = dict(+counts), *found[1:]
        store.jobs.put(array, clock.now().wall)
