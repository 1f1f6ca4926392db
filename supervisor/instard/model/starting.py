"""From the queue to a process."""

from collections.abc import Collection

from instard.keeper.child import CANNOT_RUN
from instard.model import ending, events, hooks, placeholders, stopping
from instard.model.effects import Adopt, CountLaunch, Launch
from instard.model.job import Exit, Failure, Record
from instard.model.outcome import was_halted
from instard.model.transition import Transition

_NEVER_RELEASED = events.AskStop("cancelled", "it was never released; its other nodes did not start", 0)
_NEWER_KEEPER = "a newer keeper; if that lasts, see the daemon's log and reconfigure"


def cancel(transition: Transition, event: events.AskStop) -> None:
    transition.record.stop = stopping.stop_from(event, transition.now)
    ending.finish(transition)


def refuse(transition: Transition, event: events.Refuse) -> None:
    transition.record.run.failure = Failure(event.problem, CANNOT_RUN)
    ending.finish(transition)


def start(transition: Transition, event: events.Start) -> None:
    record = transition.record
    job, run = record.job, record.run
    transition.move("starting", None)
    run.boot, run.tree, job.cgroup = transition.now.boot, event.tree, event.cgroup
    run.gpu_keys, run.gpu_env, job.gpu_devices = event.gpu_keys, event.gpu_env, event.gpu_devices
    run.oom_before, run.overtook, record.is_set_back = event.oom_before, event.overtook, False
    job.limits.denied_devices = event.denied_devices
    job.rlimits = event.rlimits
    if run.number == 1 or record.kind == "step":  # A later run finds them filled in.
        job.output = job.output and placeholders.fill_path(job.output, record)
        job.error = job.error and placeholders.fill_path(job.error, record)
    if hooks.begin(transition, "prolog"):
        job.reason = "runs its prolog"


def after_prolog(transition: Transition, veto: str | None) -> None:
    if transition.predates_boot:
        _never_ran(transition)
    elif veto or transition.record.stop:
        _never_ran(transition, veto)


def release(transition: Transition, event: events.Release) -> None:
    transition.record.job.rank = event.rank
    transition.record.run.hold_until = None


def launch_when_free(transition: Transition, event: events.Tick) -> None:
    record = transition.record
    hold_until = record.run.hold_until
    if record.stop or transition.predates_boot or (hold_until and transition.now.mono >= hold_until):
        if hold_until:
            stopping.ask(transition, _NEVER_RELEASED)
        _never_ran(transition)
    elif hold_until:
        record.job.reason = "waits for its other nodes"
        transition.wake_by(hold_until)
    else:
        _launch(transition)


def _launch(transition: Transition) -> None:
    record = transition.record
    record.run.launched, record.run.started = True, transition.now.mono
    record.job.reason = why_keeper_is_too_old(record, transition.surroundings.keeper_abilities)
    transition.do(Launch())


def why_keeper_is_too_old(record: Record, abilities: Collection[str] | None) -> str | None:
    """Such a keeper would ignore a field of the launch."""
    if abilities is None:
        return None
    if record.job.rlimits and "rlimits" not in abilities:
        return f"its rlimits need {_NEWER_KEEPER}"
    if (record.run.number > 1 or record.job.append) and "append" not in abilities:
        return f"appending, as a later run does, needs {_NEWER_KEEPER}"
    if record.makes_folders and "folders" not in abilities:
        return f"making the folders of its output needs {_NEWER_KEEPER}"
    return None


def launch_failed(transition: Transition, event: events.LaunchFailed) -> None:
    if transition.record.job.pid is None:
        transition.do(CountLaunch("failed"))
        _never_ran(transition, event.problem)


def _never_ran(transition: Transition, problem: str | None = None) -> None:
    run, now = transition.record.run, transition.now
    run.failure = Failure(problem, CANNOT_RUN) if problem else None
    run.exit = Exit(None, now.wall, now.mono)
    run.output_is_stored = True


def missing(transition: Transition, event: events.Missing) -> None:
    record = transition.record
    if record.job.pid:
        transition.do(Adopt())
    elif record.stop or transition.predates_boot or not event.group_is_empty:
        _never_ran(transition)
    else:  # The keeper records a child before it lets it run, so this one never ran.
        _launch(transition)


def report(transition: Transition, event: events.Report) -> None:
    """A report on a run whose end is not on record yet."""
    job, run = transition.record.job, transition.record.run
    job.pid, run.ticks = event.pid, event.ticks
    job.started_at, run.started = event.at, event.mono
    if event.log_start is not None:
        run.log_start = event.log_start
    run.probe = event.probe or run.probe
    if event.started and job.state == "starting":
        transition.move("running", job.reason)
        transition.do(CountLaunch("ok"))
    if event.exit:
        run.exit, run.failure = event.exit, event.failure
        if transition.predates_boot and was_halted(event.exit, event.halt):
            run.exit.status = None
        if event.failure:
            transition.do(CountLaunch("failed"))
    ending.note_output(transition, event)
