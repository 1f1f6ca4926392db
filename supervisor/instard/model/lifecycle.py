"""The table that moves a job, from its record alone.

A phase is read from the record, so any generation can carry on after a handoff, a rollback or a crash. Each
event is followed by ticks, until the phase stays the same. An event that has no cell is late, and changes nothing.
"""

from collections.abc import Callable
from enum import StrEnum

import msgspec

from instar.messages import HookResult
from instard.model import arrays, ending, hooks, starting, stopping, suspension, waiting
from instard.model import events as on
from instard.model.clock import AT_ONCE, Now
from instard.model.effects import Effect, KeepRun, Tell, Wake
from instard.model.job import Chain, Record
from instard.model.table import Cell, Row, Table
from instard.model.transition import Surroundings, Transition

_TICK = on.Tick()


class Phase(StrEnum):
    WAITING = "waiting"  # It is held, or waits for other jobs or for a time.
    QUEUED = "queued"  # It waits for room.
    PROLOG = "prolog"
    PLACED = "placed"  # It has its room. Only a part stays here, until its Release.
    LAUNCHING = "launching"
    RUNNING = "running"  # It may be suspended.
    STOPPING = "stopping"
    SWEEPING = "sweeping"  # Its main process has ended, and nothing else of it may be left.
    MEASURED = "measured"  # Its usage is on record, so its cgroup can go.
    EPILOG = "epilog"
    FINISHED = "finished"
    ARRAY = "array"  # An array has no run of its own, and follows its tasks.


def phase_of(record: Record) -> Phase:
    job, run = record.job, record.run
    if record.is_finished:
        return Phase.FINISHED
    if job.array:
        return Phase.ARRAY
    if job.state == "queued":
        return Phase.WAITING if record.is_deferred else Phase.QUEUED
    if run.epilog_begun:
        return Phase.EPILOG
    if run.exit:
        return Phase.MEASURED if run.measured else Phase.SWEEPING
    if not run.launched:
        return Phase.PROLOG if run.chain else Phase.PLACED
    if record.stop:
        return Phase.STOPPING
    return Phase.LAUNCHING if job.state == "starting" else Phase.RUNNING


def handle(
    record: Record, event: on.Event, now: Now, surroundings: Surroundings, *, ticks: bool = True
) -> list[Effect] | None:
    """Changes `record`, and returns the effects. With None, the event was late and the record is untouched.

    Without `ticks`, it only takes note, and is due at once. That is for a wish that goes to many jobs in one turn.
    """
    if record.is_finished:
        return None
    transition, before = Transition(record, now, surroundings), arrays.standing(record)
    if not isinstance(event, on.Tick) and not TABLE.fire(record, event, transition):
        return None
    if ticks:
        TABLE.repeat(record, _TICK, transition)
    if not ticks:
        transition.wake_by(AT_ONCE)
    _wrap_up(transition, before)
    return transition.effects


def _wrap_up(transition: Transition, before: str) -> None:
    record, job = transition.record, transition.record.job
    record.wake = None if record.is_finished else transition.wake
    if record.is_finished and job.elapsed_seconds is None:
        job.elapsed_seconds = record.elapsed(transition.now)
    is_first_run_under_way = job.pid and record.run.number == 1 and not record.runs_again
    needs_us_to_the_end = job.retries or job.preemptible or job.script or job.share or job.warn_to != "main"
    if record.is_finished or (is_first_run_under_way and not needs_us_to_the_end):
        record.bars_downgrade = False
    if job.parent and record.kind == "task" and before != arrays.standing(record):
        ended = next((each.record.job for each in transition.effects if isinstance(each, KeepRun)), None)
        transition.do(Tell(job.parent, on.TaskMoved(record, before, ended)))
    if job.parent and record.kind == "step" and record.is_finished:
        transition.do(Wake(job.parent))


def _nothing(transition: Transition, event: on.Event) -> None:
    pass


def _amend(transition: Transition, event: on.Amend) -> None:
    job = transition.record.job
    job.limits, job.time_seconds, job.priority = event.limits, event.time_seconds, event.priority
    job.name = event.name or job.name
    if job.array and event.array_limit:
        job.array = msgspec.structs.replace(job.array, limit=event.array_limit)
    transition.announce()


def _review_waits(transition: Transition, event: on.Tick) -> None:
    if stop := waiting.review(transition):
        starting.cancel(transition, stop)


def _run(transition: Transition, event: on.Tick) -> None:
    if not transition.predates_boot:  # Otherwise the keeper is about to report it lost.
        suspension.advance(transition)
        stopping.keep_time(transition)


def _hook_report(transition: Transition, event: on.HookReport) -> None:
    chain = transition.record.run.chain
    if chain and chain.child == event.report.id:
        _take_result(transition, chain, hooks.on_report(transition, chain, event))


def _hook_missing(transition: Transition, event: on.HookMissing) -> None:
    if chain := transition.record.run.chain:
        _take_result(transition, chain, hooks.on_missing(transition, chain))


def _watch_hook(transition: Transition) -> None:
    """A hook that is abandoned makes way for the next, which has a deadline of its own."""
    while (chain := transition.record.run.chain) and (result := hooks.watch(transition, chain)):
        _take_result(transition, chain, result)


def _take_result(transition: Transition, chain: Chain, result: HookResult | None) -> None:
    if result is None:
        return
    record = transition.record
    is_wanted = record.stop is None if chain.event == "prolog" else suspension.has_open_ballot(record)
    veto = hooks.advance(transition, chain, result, is_wanted=is_wanted)
    if chain.event == "prolog" and record.run.chain is None:
        starting.after_prolog(transition, veto)
    elif chain.event == "preresume" and record.run.chain is None:
        suspension.close_ballot(transition, veto)
    if chain.event in ("preresume", "postsuspend") and result.outcome != "accepted":
        transition.announce()


def _tick(advance: Callable[[Transition, on.Tick], None], *leads_to: Phase) -> Cell:
    """The cell for a tick in a phase in which a hook can be in flight."""

    def handle(transition: Transition, event: on.Tick) -> None:
        _watch_hook(transition)
        advance(transition, event)

    return Cell(handle, *leads_to)


_HOOKS: Row = {on.HookReport: Cell(_hook_report), on.HookMissing: Cell(_hook_missing)}
_SUSPENDING: Row = {on.Suspend: Cell(suspension.suspend), on.Resume: Cell(suspension.resume)}
_AFTER_THE_EXIT: Row = {
    **_HOOKS,
    on.Report: Cell(ending.note_output),
    on.Missing: Cell(ending.missing),
    on.AskStop: Cell(stopping.ask),
}

TABLE = Table(
    phase_of,
    {
        Phase.WAITING: {
            on.Tick: Cell(_review_waits, Phase.QUEUED, Phase.FINISHED),
            on.Hold: Cell(waiting.hold),
            on.Unhold: Cell(waiting.unhold, Phase.QUEUED),
            on.AskStop: Cell(starting.cancel, Phase.FINISHED),
            on.Amend: Cell(_amend),
        },
        Phase.QUEUED: {
            on.Start: Cell(starting.start, Phase.PROLOG, Phase.PLACED),
            on.Hold: Cell(waiting.hold, Phase.WAITING),
            on.Refuse: Cell(starting.refuse, Phase.FINISHED),
            on.AskStop: Cell(starting.cancel, Phase.FINISHED),
            on.Amend: Cell(_amend),
        },
        Phase.PROLOG: {
            **_SUSPENDING,
            on.Tick: _tick(_nothing, Phase.SWEEPING),
            on.HookReport: Cell(_hook_report, Phase.PLACED, Phase.SWEEPING),
            on.HookMissing: Cell(_hook_missing, Phase.SWEEPING),
            on.Release: Cell(starting.release),
            on.AskStop: Cell(stopping.ask),
            on.Requeue: Cell(stopping.requeue),
        },
        Phase.PLACED: {
            **_SUSPENDING,
            on.Tick: Cell(starting.launch_when_free, Phase.LAUNCHING, Phase.SWEEPING),
            on.Missing: Cell(_nothing),
            on.Release: Cell(starting.release),
            on.AskStop: Cell(stopping.ask),
            on.Requeue: Cell(stopping.requeue),
        },
        Phase.LAUNCHING: {
            **_SUSPENDING,
            on.Tick: Cell(_run, Phase.STOPPING),
            on.Report: Cell(starting.report, Phase.RUNNING, Phase.SWEEPING),
            on.Missing: Cell(starting.missing, Phase.SWEEPING),
            on.LaunchFailed: Cell(starting.launch_failed, Phase.SWEEPING),
            on.Thawed: Cell(suspension.thawed),
            on.GroupFailed: Cell(ending.group_failed),
            on.AskStop: Cell(stopping.ask, Phase.STOPPING),
            on.Requeue: Cell(stopping.requeue, Phase.STOPPING),
        },
        Phase.RUNNING: {
            **_SUSPENDING,
            **_HOOKS,
            on.Tick: _tick(_run, Phase.STOPPING),
            on.Report: Cell(starting.report, Phase.SWEEPING),
            on.Missing: Cell(starting.missing),
            on.FreezeTried: Cell(suspension.freeze_tried),
            on.Thawed: Cell(suspension.thawed),
            on.JobFrozen: Cell(suspension.job_frozen),
            on.JobThawed: Cell(suspension.job_thawed),
            on.GroupFailed: Cell(ending.group_failed),
            on.AskStop: Cell(stopping.ask, Phase.STOPPING),
            on.Requeue: Cell(stopping.requeue, Phase.STOPPING),
            on.Amend: Cell(_amend),
        },
        Phase.STOPPING: {
            **_HOOKS,
            on.Tick: _tick(stopping.press),
            on.Report: Cell(starting.report, Phase.SWEEPING),
            on.Missing: Cell(starting.missing, Phase.SWEEPING),
            on.LaunchFailed: Cell(starting.launch_failed, Phase.SWEEPING),
            on.Seen: Cell(stopping.name_survivors),
            on.GroupFailed: Cell(ending.group_failed),
            on.AskStop: Cell(stopping.ask),
            on.Requeue: Cell(stopping.requeue),
        },
        Phase.SWEEPING: {
            **_AFTER_THE_EXIT,
            on.Requeue: Cell(stopping.requeue),
            on.Tick: _tick(ending.sweep),
            on.Seen: Cell(ending.seen, Phase.MEASURED),
            on.Thawed: Cell(ending.await_steps),
            on.JobFrozen: Cell(suspension.job_frozen),
            on.GroupFailed: Cell(ending.group_failed),
        },
        Phase.MEASURED: {
            **_AFTER_THE_EXIT,
            on.Requeue: Cell(stopping.requeue),
            on.Tick: _tick(ending.clean_up),
            on.Removed: Cell(ending.removed, Phase.EPILOG),
            on.GroupFailed: Cell(ending.group_failed),
        },
        Phase.EPILOG: {
            **_AFTER_THE_EXIT,
            on.Requeue: Cell(ending.requeue),
            on.Tick: _tick(ending.finish_after_epilog, Phase.FINISHED, Phase.QUEUED, Phase.WAITING),
        },
        Phase.FINISHED: {},
        Phase.ARRAY: {
            on.Tick: Cell(arrays.settle, Phase.FINISHED),
            on.Hold: Cell(waiting.hold),
            on.Unhold: Cell(waiting.unhold),
            on.TaskMoved: Cell(arrays.task_moved),
            on.Suspend: Cell(suspension.suspend),
            on.Resume: Cell(arrays.resume),
            on.AskStop: Cell(arrays.cancel),
            on.Amend: Cell(_amend),
        },
    },
)
