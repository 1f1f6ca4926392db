"""Every cell of the table of jobs, and every arrow, in virtual time."""

import copy

import msgspec
import pytest
from msgspec.structs import replace

from instar.messages import Job, Limits, Usage
from instard.config import model
from instard.model import arrays, lifecycle
from instard.model import effects as do
from instard.model import events as on
from instard.model.clock import Now
from instard.model.job import Exit, Record, Suspension
from instard.model.lifecycle import TABLE, phase_of
from instard.model.lifecycle import Phase as P
from instard.model.transition import Surroundings, Transition

BEGAN = 100.0
CANCEL = on.AskStop("cancelled", "cancelled by ann", 5)
SUSPEND, FORCE = on.Suspend("ann", False), on.Resume("key", True, force=True)
START, TICK = on.Start("tree", "/job-1"), on.Tick()
HOLD, AGAIN = on.Hold("ann", False), on.Requeue("again", 1)


def report(id="1", status=...):
    exit = None if status is ... else Exit(status, 0, BEGAN + 1)
    return on.Report(id, "boot", 7, 0, BEGAN, True, exit is not None, ticks=1, exit=exit)


RUNS, EXITS = report(), report(status=3 << 8)
ACCEPTS, REJECTS = (on.HookReport(report("1:hook-1", status), "no") for status in (0, 256))


class Life:
    """A job that is taken to a phase by real events."""

    def __init__(self, *events, hook=None, steps=(), waits=None, hold=None, is_waiting=False, **fields):
        self.record = Record(Job("1", "a", "ann", 1, "queued", ["a"], {}, 0, Limits(), Usage(), **fields))
        self.record.is_waiting, self.record.run.hold_until = is_waiting, hold
        self.now = Now(BEGAN, 0, "boot")
        self.surroundings = Surroundings(
            model.Jobs(), [model.Hook(hook, ["hook"], 30)] if hook else [], steps, waits or {}
        )
        self.after(*events)

    def after(self, *events):
        for event in events:
            assert lifecycle.handle(self.record, copy.deepcopy(event), self.now, self.surroundings) is not None
        return self

    def later(self, seconds=0, boot="boot"):
        self.now = Now(self.now.mono + seconds, 0, boot)
        return self

    def only(self, event):
        """Fires one cell, without the ticks that would follow."""
        transition = Transition(self.record, self.now, self.surroundings)
        assert TABLE.fire(self.record, copy.deepcopy(event), transition)
        return transition


FROZEN = (START, RUNS, SUSPEND, on.FreezeTried(True, 2))
STEP = [Life(START, RUNS).record]
WAY_TO = {
    P.WAITING: lambda **more: Life(is_waiting=True, after_ok=["0"], **more),
    P.QUEUED: Life,
    P.PROLOG: lambda: Life(START, hook="prolog"),
    P.PLACED: lambda: Life(START, hold=BEGAN + 60),
    P.LAUNCHING: lambda **more: Life(START, **more),
    P.RUNNING: lambda **more: Life(START, RUNS, **more),
    P.STOPPING: lambda: Life(START, RUNS, CANCEL),
    P.SWEEPING: lambda **more: Life(START, EXITS, **more),
    P.MEASURED: lambda **more: Life(START, EXITS, on.Seen(True), **more),
    P.EPILOG: lambda: Life(START, EXITS, on.Seen(True), on.Removed(), hook="epilog"),
    P.FINISHED: lambda: Life(CANCEL),
    P.ARRAY: lambda: Life(array=arrays.parse("0-1", 2)),
}


def at(phase, *events, **more):
    return WAY_TO[phase](**more).after(*events)


def with_hook(phase):
    """A postsuspend hook stays in flight, whatever happens to the job."""
    ends = {P.RUNNING: [], P.STOPPING: [CANCEL], P.SWEEPING: [EXITS], P.MEASURED: [EXITS, on.Seen(True)]}
    return Life(*FROZEN, *ends[phase], hook="postsuspend") if phase in ends else at(phase)


def task(state, before):
    job = Job("1_0", "a", "ann", 1, state, ["a"], {}, 0, Limits(), Usage(), parent="1", array_index=0)
    return on.TaskMoved(Record(replace(job, finished_at=1 if state == "failed" else None)), before)


def value(record, path):
    for name in path.split("__"):
        record = getattr(record, name)
    return record


CASES = []


def case(life, event, leads_to=None, asks=(), wake=None, **fields):
    """`asks` are the classes of its effects, and `fields` are paths in the record, with `__` for a dot."""
    phase = phase_of(life.record)
    name = f"{phase}-{type(event).__name__}"
    CASES.append(pytest.param(life, event, leads_to or phase, list(asks), wake, fields, id=name))


ENDED_HOOK = (do.CountHook, do.Forget)
AMEND = on.Amend(Limits(cpus=2), 50, 3)

case(at(P.WAITING, waits={"0": None}), TICK, is_waiting=True)
case(at(P.WAITING, waits={"0": "succeeded"}), TICK, P.QUEUED)
case(at(P.WAITING, waits={"0": "oom"}), TICK, P.FINISHED, [do.Say], job__reason="cancelled, as job 0 ended as oom")
for phase in (P.WAITING, P.QUEUED):
    case(at(phase), CANCEL, P.FINISHED, [do.Say], job__state="cancelled", job__reason="cancelled by ann")
for phase, leads_to in ((P.WAITING, None), (P.QUEUED, P.WAITING), (P.ARRAY, None)):
    case(at(phase), HOLD, leads_to, [do.Announce], job__held_by="ann", held_by_admin=False, bars_downgrade=True)
    case(at(phase, HOLD), on.Unhold(), P.QUEUED if leads_to else None, [do.Announce], job__held_by=None)
case(Life(HOLD), on.Hold("root", True), asks=[do.Announce], job__held_by="root", held_by_admin=True)
case(Life(on.Hold("root", True)), HOLD, job__held_by="root", held_by_admin=True)
case(Life(is_waiting=True, after_fail=["0"], waits={"0": "timeout"}), TICK, P.QUEUED)
IN_VAIN = Life(is_waiting=True, after_fail=["0", "2"], waits={"0": "succeeded", "2": None})
case(IN_VAIN, TICK, P.FINISHED, [do.Say], job__reason="cancelled, as job 0 succeeded")
for begin_at, leads_to, wake in ((30, None, BEGAN + 30), (0, P.QUEUED, None)):
    early = Life(begin_at=begin_at)
    early.record.awaits_begin = True
    case(early, TICK, leads_to, wake=wake)
RETRIED = (START, EXITS, on.Seen(True), on.Removed())
case(Life(*RETRIED, retries=1, retry_delay_seconds=9).later(8), TICK, wake=BEGAN + 9)
case(Life(*RETRIED, retries=1, retry_delay_seconds=9).later(9), TICK, P.QUEUED)
case(Life(*RETRIED, retries=1, retry_delay_seconds=9).later(boot="next"), TICK, P.QUEUED)
for phase in (P.PROLOG, P.PLACED):
    case(at(phase), AGAIN, job__state="stopping", runs_again=True)
case(at(P.STOPPING), AGAIN, runs_again=False)
for phase in (P.SWEEPING, P.MEASURED):
    case(at(phase), replace(AGAIN, turn=7.5, hold=HOLD), asks=[do.Announce], stop=None, runs_again=True, turn=7.5)
for phase in (P.WAITING, P.QUEUED, P.RUNNING, P.ARRAY):
    case(at(phase), AMEND, asks=[do.Announce], job__limits__cpus=2, job__time_seconds=50, job__priority=3)
case(Life(output="%j-%%j"), START, P.PLACED, job__state="starting", job__output="1-%j", job__cgroup="/job-1")
case(Life(hook="prolog"), START, P.PROLOG, [do.LaunchHook], BEGAN + 30, job__reason="runs its prolog")
case(Life(), on.Refuse("no user"), P.FINISHED, [do.Say], job__state="failed", job__exit_code=126)

for phase in (P.PROLOG, P.PLACED, P.LAUNCHING, P.RUNNING, P.ARRAY):
    case(at(phase), SUSPEND, suspension__user="ann", suspension__allowance=86400, suspension__frozen=None)
    case(at(phase, SUSPEND), FORCE, suspension__thawing=True)
for phase in (P.PROLOG, P.PLACED):
    case(at(phase), on.Release(4), job__rank=4, run__hold_until=None)
    case(at(phase), CANCEL, job__state="stopping", stop__grace=5)
HOOK_RUNS = on.HookReport(report("1:hook-1"))
case(at(P.PROLOG), TICK, wake=BEGAN + 30)
case(at(P.PROLOG).later(30), TICK, asks=[do.AskReport])
case(at(P.PROLOG, HOOK_RUNS).later(30), TICK, asks=[do.KillHook], wake=BEGAN + 31)
case(at(P.PROLOG, HOOK_RUNS).later(35), TICK, P.SWEEPING, [do.KillHook, *ENDED_HOOK, do.Say], run__failure__code=126)
case(at(P.PROLOG), ACCEPTS, P.PLACED, ENDED_HOOK)
case(at(P.PROLOG, CANCEL), ACCEPTS, P.SWEEPING, ENDED_HOOK, run__launched=False, run__failure=None)
case(at(P.PROLOG), REJECTS, P.SWEEPING, [*ENDED_HOOK, do.Say], run__failure__message="prolog hook hook rejected: no")
case(at(P.PROLOG).later(boot="next"), on.HookMissing(), P.SWEEPING, [*ENDED_HOOK, do.Say], run__failure=None)
for phase in (P.PROLOG, P.RUNNING, P.STOPPING, P.SWEEPING, P.MEASURED, P.EPILOG):
    case(with_hook(phase).later(9), on.HookMissing(), asks=[do.LaunchHook], wake=BEGAN + 39, hooks_run=1)
    case(with_hook(phase), HOOK_RUNS, run__chain__leader__pid=7)
    case(with_hook(phase), on.HookReport(report("1:hook-9", 0)), run__chain__child="1:hook-1")
case(with_hook(P.RUNNING), REJECTS, asks=[*ENDED_HOOK, do.Say, do.Announce], run__chain=None, job__state="suspended")
VOTING = (*FROZEN, on.Resume("key", True))
case(Life(*VOTING, hook="preresume"), ACCEPTS, asks=ENDED_HOOK, suspension__thawing=True)
case(Life(*VOTING, hook="preresume"), REJECTS, asks=[*ENDED_HOOK, do.Say, do.Announce], suspension__thawing=False)

case(at(P.PLACED), TICK, wake=BEGAN + 60, job__reason="waits for its other nodes")
case(at(P.PLACED).later(60), TICK, P.SWEEPING, stop__final_state="cancelled", run__launched=False)
case(at(P.PLACED).later(boot="next"), on.Missing(True), run__launched=False)
released = at(P.PLACED)
released.only(on.Release(0))
case(released, TICK, P.LAUNCHING, [do.Launch], job__reason=None)

case(at(P.RUNNING, time_seconds=9).later(9), TICK, P.STOPPING, stop__final_state="timeout", stop__grace=10)
case(at(P.LAUNCHING, time_seconds=9).later(9), TICK, asks=[do.AskReport], stop=None, wake=BEGAN + 9.5)
hangs_before_exec = at(P.LAUNCHING, msgspec.structs.replace(RUNS, started=False), time_seconds=9)
case(hangs_before_exec.later(9), TICK, P.STOPPING, stop__final_state="timeout")
for phase in (P.LAUNCHING, P.RUNNING):
    case(at(phase, time_seconds=9).later(8), TICK, wake=BEGAN + 9)
    case(at(phase, time_seconds=9).later(9, boot="next"), TICK, stop=None)
    case(at(phase), CANCEL, P.STOPPING, job__state="stopping", runs_again=False)
    case(at(phase), on.Requeue("again", 1), P.STOPPING, runs_again=True, bars_downgrade=True)
    case(at(phase, SUSPEND, FORCE), on.Thawed(), suspension=None)
    case(at(phase, SUSPEND), on.Thawed(), suspension__user="ann")
    failure = "cannot freeze it: busy"
    case(at(phase, SUSPEND), on.GroupFailed("busy"), wake=BEGAN + 0.1, freeze_failure=failure, suspension__thawing=True)
case(at(P.LAUNCHING, SUSPEND).later(10), TICK, asks=[do.Thaw], wake=BEGAN + 10.1, suspension__thawing=True)
case(at(P.LAUNCHING), RUNS, P.RUNNING, [do.CountLaunch], job__state="running", job__pid=7)
case(at(P.LAUNCHING), EXITS, P.SWEEPING, [do.CountLaunch], job__state="running")
case(at(P.LAUNCHING), on.Missing(True), asks=[do.Launch])
case(at(P.LAUNCHING), on.Missing(False), P.SWEEPING, run__exit__status=None)
case(at(P.LAUNCHING, CANCEL), on.Missing(True), P.SWEEPING, run__exit__status=None)
for life in (at(P.LAUNCHING), at(P.LAUNCHING, CANCEL)):
    case(life, on.LaunchFailed("no cgroup"), P.SWEEPING, [do.CountLaunch], run__failure__message="no cgroup")

WARNED = {"time_seconds": 9, "warn_signal": 10, "warn_seconds": 2}
case(at(P.RUNNING, **WARNED), TICK, wake=BEGAN + 7)
case(at(P.RUNNING, **WARNED).later(7), TICK, asks=[do.Warn], wake=BEGAN + 9)
case(at(P.RUNNING, **WARNED).later(7).after(TICK), TICK, wake=BEGAN + 9)
case(at(P.RUNNING, SUSPEND), TICK, asks=[do.Freeze], wake=BEGAN + 0.1)
case(at(P.RUNNING, SUSPEND).later(4), on.FreezeTried(False), wake=BEGAN + 5, job__state="running")
case(at(P.RUNNING, SUSPEND), on.FreezeTried(True, 2), job__state="suspended", job__processes=2, suspensions=1)
case(at(P.RUNNING, SUSPEND, FORCE), on.FreezeTried(True, 2), job__state="running")
case(Life(*FROZEN, steps=STEP).later(4), CANCEL, P.STOPPING, [do.TellMembers] * 2, job__suspended_seconds=4)
JOB_FROZEN = on.JobFrozen(Suspension("ann", False, None, BEGAN), "suspended by ann")
for phase in (P.RUNNING, P.SWEEPING):
    case(at(phase, parent="0"), JOB_FROZEN, job__state="suspended", suspension__frozen=BEGAN)
case(at(P.RUNNING, JOB_FROZEN, parent="0").later(3), on.JobThawed(), job__state="running", job__suspended_seconds=3)
for phase in (P.RUNNING, P.STOPPING):
    case(at(phase), EXITS, P.SWEEPING, run__exit__status=3 << 8)
    case(at(phase), on.Missing(True), asks=[do.Adopt])

unsignalled = at(P.RUNNING)
unsignalled.only(CANCEL)
case(unsignalled, TICK, asks=[do.Terminate], wake=BEGAN + 5)
case(at(P.LAUNCHING, CANCEL), TICK, asks=[do.AskReport], stop__signalled=None)
case(at(P.STOPPING).later(4), TICK, wake=BEGAN + 5)
case(at(P.STOPPING).later(5), TICK, asks=[do.Kill], wake=BEGAN + 5.002)
case(at(P.STOPPING).later(5).after(TICK).later(11), TICK, asks=[do.Kill, do.Look], wake=BEGAN + 16.5)
STUCK = "stuck: SIGKILL does not end process 7"
case(at(P.STOPPING).later(5).after(TICK).later(11), on.Seen(False, [7]), wake=BEGAN + 16.5, job__reason=STUCK)
case(at(P.STOPPING).later(1), replace(CANCEL, grace=2), stop__grace=3)
case(at(P.STOPPING), replace(CANCEL, grace=99), stop__grace=5)
case(at(P.RUNNING, on.Requeue("again", 1)), CANCEL, runs_again=False, stop__reason="cancelled by ann")
for phase in (P.STOPPING, P.SWEEPING, P.MEASURED):
    busy, reason = on.GroupFailed("busy"), "stuck: its cgroup fails: busy"
    case(at(phase), busy, wake=BEGAN + 0.002)
    case(at(phase, busy).later(11), busy, asks=[do.Say], wake=BEGAN + 11.5, job__reason=reason)

for phase in (P.SWEEPING, P.MEASURED, P.EPILOG):
    case(at(phase), replace(report(status=0), dropped=9, end=5), run__exit__status=3 << 8, log_end=5)
    case(at(phase, replace(EXITS, output_is_stored=False)), on.Missing(True), run__output_is_stored=True)
    case(at(phase), CANCEL, stop=None, run__lingers=False)
case(at(P.SWEEPING), TICK, asks=[do.Look])
case(at(P.SWEEPING, steps=STEP), TICK, asks=[do.TellMembers, do.Thaw], wake=BEGAN + 0.1)
case(at(P.SWEEPING, steps=STEP), on.Thawed(), wake=None)
case(at(P.SWEEPING).later(2), on.Seen(False, [8, 9]), wake=BEGAN + 2.25, job__killed_leftovers=0)
case(at(P.SWEEPING).later(3), on.Seen(False, [8, 9]), asks=[do.Kill], wake=BEGAN + 3.002, job__killed_leftovers=2)
case(at(P.SWEEPING, replace(EXITS, output_is_stored=False)), on.Seen(True), asks=[do.CloseOutput])
case(at(P.SWEEPING), on.Seen(True, usage=Usage(2.5, 9)), P.MEASURED, job__usage=Usage(2.5))
case(at(P.MEASURED), TICK, asks=[do.RemoveGroup], wake=BEGAN + 0.1)
case(with_hook(P.MEASURED), TICK, wake=BEGAN + 30)
case(at(P.MEASURED), on.Removed(), P.EPILOG, job__state="running")
case(at(P.MEASURED, hook="epilog"), on.Removed(), P.EPILOG, [do.LaunchHook], BEGAN + 30, job__state="stopping")
case(at(P.EPILOG), TICK, wake=BEGAN + 30)
case(at(P.EPILOG), AGAIN, runs_again=False)
case(Life(*RETRIED, hook="epilog", retries=1), replace(AGAIN, hold=HOLD), asks=[do.Announce], job__held_by="ann")
done, again = at(P.MEASURED), at(P.RUNNING, on.Requeue("again", 1), EXITS, on.Seen(True))
for life in (done, again):
    life.only(on.Removed())
failed = at(P.MEASURED, retries=2)
failed.only(on.Removed())
case(failed, TICK, P.WAITING, [do.Forget, do.KeepRun], job__run=2, job__reason="run 1 failed: exited with status 3")
case(done, TICK, P.FINISHED, [do.Forget, do.Say], job__state="failed", job__exit_code=3)
case(again, TICK, P.QUEUED, [do.Forget, do.KeepRun], run__number=2, run__exit=None, job__pid=None, stop=None)

case(at(P.ARRAY), task("starting", "queued"), job__array__counts={"queued": 1, "running": 1})
case(at(P.ARRAY), CANCEL, asks=[do.CancelUnstarted, do.TellMembers], job__array__counts={"cancelled": 2})
case(at(P.ARRAY, task("starting", "queued")), TICK, job__state="running", began=("boot", BEGAN))
case(at(P.ARRAY, task("starting", "queued"), CANCEL), TICK, wake=BEGAN + 1, job__state="stopping")
last = at(P.ARRAY, *[task("starting", "queued")] * 2, task("failed", "running"))
last.only(task("failed", "running"))
case(last, TICK, P.FINISHED, job__state="failed", job__reason="2 failed; the first that did not succeed is 1_0")


@pytest.mark.parametrize(("life", "event", "leads_to", "asks", "wake", "fields"), CASES)
def test_a_cell(life, event, leads_to, asks, wake, fields):
    life = copy.deepcopy(life)
    transition = life.only(event)
    assert (phase_of(life.record), list(map(type, transition.effects))) == (leads_to, asks)
    assert transition.wake == pytest.approx(wake)
    assert {path: value(life.record, path) for path in fields} == fields


def test_every_cell_and_every_arrow_has_a_case():
    tried = {(phase_of(each.values[0].record), type(each.values[1]), each.values[2]) for each in CASES}
    cells = {(phase, event): cell for phase, row in TABLE.rows.items() for event, cell in row.items()}
    assert {(phase, event) for phase, event, _ in tried} == set(cells)
    arrows = {(phase, event, after) for (phase, event), cell in cells.items() for after in cell.leads_to}
    assert {each for each in tried if each[0] is not each[2]} == arrows


@pytest.mark.parametrize("phase", P)
def test_an_event_without_a_cell_changes_nothing(phase):
    samples = {type(each.values[1]): each.values[1] for each in CASES}
    assert set(samples) == set(on.Event.__subclasses__())
    life = at(phase)
    before = copy.deepcopy(life.record)
    assert phase_of(before) is phase
    for kind in set(samples) - set(TABLE.rows[phase]):
        assert not lifecycle.handle(life.record, samples[kind], life.now, life.surroundings)
        assert life.record == before


def to_its_end(life, status):
    return life.later(2).after(replace(RUNS, output_is_stored=True, exit=Exit(status, 0, life.now.mono)))


PREEMPT = on.Requeue("preempted", 1, is_preemption=True)


@pytest.mark.parametrize(
    ("before", "status", "after", "state", "retries_used"),
    [
        ([], 0, [], "succeeded", 0),
        ([], 256, [], "queued", 1),
        ([], 9, [], "queued", 1),
        ([], None, [], "queued", 1),
        ([CANCEL], 256, [], "cancelled", 0),
        ([], 256, [CANCEL], "failed", 0),
        ([on.AskStop("timeout", "late", 1)], 15, [], "timeout", 0),
        ([on.AskStop("timeout", "late", 1), AGAIN], 15, [], "queued", 0),
        ([PREEMPT], 0, [], "queued", 0),
        ([PREEMPT], 256, [], "queued", 0),
        ([PREEMPT], 256, [CANCEL], "cancelled", 0),
        ([CANCEL, PREEMPT], 256, [], "cancelled", 0),
        ([], 0, [AGAIN], "queued", 0),
        ([], 0, [AGAIN, CANCEL], "succeeded", 0),
    ],
)
def test_what_follows_a_run(before, status, after, state, retries_used):
    record = to_its_end(at(P.RUNNING, *before, retries=1), status).after(*after, on.Seen(True), on.Removed()).record
    assert (record.job.state, record.retries_used, record.bars_downgrade) == (
        state,
        retries_used,
        state == "queued" and not retries_used,
    )


def test_a_job_that_succeeded_before_its_preemption_came_does_not_run_again():
    life = at(P.RUNNING).later(5).after(PREEMPT, report(status=0), on.Seen(True), on.Removed())
    assert life.record.job.state == "succeeded"


def test_a_job_that_starts_past_its_time_still_has_a_running_event():
    life = at(P.LAUNCHING, time_seconds=1).later(5)
    asked = lifecycle.handle(life.record, RUNS, life.now, life.surroundings)
    assert [each.job.state for each in asked if isinstance(each, do.Announce)] == ["running"]
    assert life.record.job.state == "stopping"
