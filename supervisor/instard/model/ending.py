"""From the exit of the main process to the end of the run.

What outlives the main process gets a short time, and is then counted and killed. The usage is committed before the
cgroup goes, and the epilog runs last.
"""

import copy

from instar.messages import Usage
from instard.model import events, hooks, outcome, stopping, suspension, waiting
from instard.model.clock import AT_ONCE
from instard.model.effects import CloseOutput, Forget, KeepRun, Look, RemoveGroup, Say, Thaw
from instard.model.ids import child_of
from instard.model.job import Record, Run
from instard.model.transition import Transition


def note_output(transition: Transition, event: events.Report) -> None:
    record = transition.record
    record.run.output_is_stored = event.output_is_stored
    record.run.input_was_cut |= event.input == "cut"
    record.job.dropped_output_bytes = event.dropped
    record.log_end = max(record.log_end, event.end)
    record.log_size = event.kept or record.log_size


def missing(transition: Transition, event: events.Missing) -> None:
    transition.record.run.output_is_stored = True  # No keeper has any more of it.


def sweep(transition: Transition, event: events.Tick) -> None:
    record = transition.record
    if record.suspension:
        record.run.lingers = False  # Its leftovers are frozen, and would not end by themselves.
        if record.suspension.by_admin and record.job.retries:  # Or its user could kill it to get it going again.
            waiting.hold(transition, events.Hold(record.suspension.user, True))
    suspension.end(transition, "it has ended")
    if transition.surroundings.steps:  # Each step wakes its job when it has finished.
        stopping.stop_steps(transition, record.stop.grace if record.stop else 0)
        transition.ask(Thaw())
    else:
        transition.ask(Look())


def await_steps(transition: Transition, event: events.Thawed) -> None:
    if transition.surroundings.steps:
        transition.back_off(None)


def seen(transition: Transition, event: events.Seen) -> None:
    record = transition.record
    if not event.is_empty:
        _press_leftovers(transition, event)
    elif not record.run.output_is_stored:
        transition.do(CloseOutput())
        transition.back_off(None)
    else:
        record.job.usage = outcome.final_usage(event.usage, record)
        if record.kind == "step":
            outcome.blame_step(record, event.job_oom_kills)
        record.run.shortage, record.run.measured = event.shortage, True


def _press_leftovers(transition: Transition, event: events.Seen) -> None:
    job, run, now = transition.record.job, transition.record.run, transition.now.mono
    assert run.exit
    spared_until = _spared_until(transition, run.exit.mono)
    if now < spared_until:
        transition.back_off(min(now + stopping.patience(now - run.exit.mono), spared_until))
        return
    if not job.killed_leftovers and not run.sweeping:
        job.killed_leftovers = len(event.pids)
    stopping.kill(transition)
    stopping.name_survivors(transition, event)


def _spared_until(transition: Transition, exited: float) -> float:
    """Programs such as `tee` and `gzip` hold the end of the job's output, and end once their input does."""
    record, config = transition.record, transition.surroundings.config
    if transition.predates_boot or record.job.pid is None:
        return AT_ONCE
    linger_end = exited + config.linger if record.run.lingers else AT_ONCE
    if record.stop and record.stop.signalled is not None:
        grace_end = record.stop.signalled + record.stop.grace
        return grace_end if record.stop.children_too else min(linger_end, grace_end)
    if record.deadline is not None:
        return min(linger_end, record.deadline + config.grace)
    return linger_end


def group_failed(transition: Transition, event: events.GroupFailed) -> None:
    """A group that has just fallen empty can be busy for a moment, so this is said only once it lasts."""
    record, now = transition.record, transition.now.mono
    if record.suspension and record.suspension.frozen is None:
        suspension.give_up(transition, f"cannot freeze it: {event.cause}")
        transition.back_off(now + 0.1)
        return
    record.run.sweeping = record.run.sweeping or now
    reason = f"stuck: its cgroup fails: {event.cause}"
    if now - record.run.sweeping > stopping.STUCK_SECONDS and record.job.reason != reason:
        transition.do(Say("error", f"job {record.job.id} is {reason}"))
        record.job.reason = reason
    transition.back_off(stopping.next_poll(transition))


def clean_up(transition: Transition, event: events.Tick) -> None:
    if transition.record.run.chain is None:
        transition.ask(RemoveGroup())


def removed(transition: Transition, event: events.Removed) -> None:
    record = transition.record
    if record.run.chain:
        return
    suspension.end(transition, "it has ended")  # The first release could suspend a step that was already measured.
    record.run.epilog_begun = True
    if hooks.begin(transition, "epilog"):
        transition.move("stopping", "runs its epilog")


def requeue(transition: Transition, event: events.Requeue) -> None:
    """Its epilog has been told whether this run is the last, and that stands."""
    if outcome.cause_of_next_run(transition.record, transition.now.boot):
        stopping.requeue(transition, event)


def finish_after_epilog(transition: Transition, event: events.Tick) -> None:
    record = transition.record
    if record.run.chain:
        return
    if record.run.launched:
        transition.do(Forget(child_of(record)))
    if cause := outcome.cause_of_next_run(record, transition.now.boot):
        _queue_again(transition, cause)
    else:
        finish(transition)


def finish(transition: Transition) -> None:
    job = transition.record.job
    outcome.conclude(transition.record, transition.now)
    job.held_by = None
    if job.schedule and job.state != "succeeded":  # Nobody waits for it.
        transition.do(Say("warning", f"job {job.id} of schedule {job.schedule} {job.state}: {job.reason}"))
    else:
        transition.do(Say("debug", f"job {job.id} {job.state}: {job.reason}"))


def _queue_again(transition: Transition, cause: str) -> None:
    record, now = transition.record, transition.now
    ended = copy.deepcopy(record)
    outcome.conclude(ended, now)
    ended.job.elapsed_seconds = ended.elapsed(now)
    transition.do(KeepRun(ended, cause))
    transition.move("queued", outcome.describe_run(ended))
    if cause == "retry":
        record.retries_used += 1
        record.retry_at = now.boot, now.mono + record.job.retry_delay_seconds
    _clear_run(record)


def _clear_run(record: Record) -> None:
    job = record.job
    record.run = Run(record.run.number + 1)
    job.run, record.is_set_back = record.run.number, record.kind == "task"
    record.stop, record.runs_again, record.was_preempted, record.self_suspended = None, False, False, 0.0
    job.pid = job.cgroup = job.started_at = job.dropped_output_bytes = None
    job.usage, job.gpu_devices, job.suspended_seconds, job.killed_leftovers = Usage(), [], 0.0, 0
