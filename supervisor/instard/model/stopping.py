"""Time limits and stops: the stop signal once, then the grace, then SIGKILL until nothing is left."""

from instar._units import format_duration
from instard.model import events, suspension, waiting
from instard.model.clock import Now
from instard.model.effects import AskReport, Kill, Look, TellMembers, Terminate, Warn
from instard.model.ids import child_of
from instard.model.job import Record, Stop
from instard.model.transition import Transition

STUCK_SECONDS = 10.0
_ASK_AGAIN_SECONDS = 0.5


def patience(waited: float) -> float:
    """v1 has no event for an empty group, so an ending job is polled, less and less often."""
    return min(max(waited / 4, 0.002), 5.0 if waited > 60 else 0.5)


def stop_from(event: events.AskStop, now: Now) -> Stop:
    stop = Stop(event.final_state, event.reason, event.grace, now.wall)
    stop.signal, stop.children_too, stop.hangs_up = event.signal, event.children_too, event.hangs_up
    return stop


def is_overdue(record: Record, now: Now, grace: float) -> bool:
    """Whether it should have been killed by now."""
    if record.stop and record.stop.signalled is not None:
        return now.mono >= record.stop.signalled + record.stop.grace
    return record.deadline is not None and now.mono >= record.deadline + grace


def ask(transition: Transition, event: events.AskStop) -> None:
    record, now = transition.record, transition.now
    record.is_cancelled |= event.final_state == "cancelled"
    if record.stop:
        spent = 0 if record.stop.signalled is None else now.mono - record.stop.signalled
        record.stop.grace = min(record.stop.grace, spent + event.grace)
        if record.runs_again:  # The job itself is no longer wanted.
            record.runs_again = False
            record.stop.final_state, record.stop.reason = event.final_state, event.reason
    elif record.run.exit is None:
        suspension.lift(transition, f"it was {event.reason}")
        record.stop = stop_from(event, now)
        transition.move("stopping", event.reason)
    else:
        record.run.lingers = False  # Only its leftovers remain, and they are not wanted either.
    stop_steps(transition, event.grace)


def requeue(transition: Transition, event: events.Requeue) -> None:
    """A run that is ending already goes on as it is."""
    record = transition.record
    if is_cancelled(record):
        return
    if not record.is_ending:
        ask(transition, events.AskStop("cancelled", event.reason, event.grace))
    record.is_cancelled, record.runs_again, record.bars_downgrade = False, True, True
    record.was_preempted, record.turn = event.is_preemption, event.turn or record.turn
    if event.hold:
        waiting.hold(transition, event.hold)


def is_cancelled(record: Record) -> bool:
    """The first release records only the stop."""
    has_such_stop = record.stop is not None and record.stop.final_state == "cancelled" and not record.runs_again
    return record.is_cancelled or has_such_stop


def stop_steps(transition: Transition, grace: float) -> None:
    """This runs again whenever a step has finished, so it leaves out those for which the stop is no news."""
    ids = [step.job.id for step in transition.surroundings.steps if would_hasten(step, grace)]
    if ids:
        reason = f"ended with job {transition.record.job.id}"
        transition.do(TellMembers(events.AskStop("cancelled", reason, grace), ids))


def would_hasten(record: Record, grace: float) -> bool:
    """After an exit, a stop only ends the time of the leftovers."""
    return record.stop.grace > grace if record.stop else record.run.lingers


def keep_time(transition: Transition) -> None:
    record, now = transition.record, transition.now.mono
    job, deadline = record.job, record.deadline
    if deadline is None:
        return
    # The keeper may be held up, so that the job's time has not begun, or ended within the limit.
    if now >= deadline and (job.pid is None or transition.surroundings.has_exited):
        transition.do(AskReport(child_of(record)))
        transition.wake_by(now + _ASK_AGAIN_SECONDS)
        return
    if now >= deadline:
        reason = f"reached its time limit of {format_duration(job.time_seconds or 0)}"
        ask(transition, events.AskStop("timeout", reason, transition.surroundings.config.grace))
        return
    transition.wake_by(deadline)
    if job.warn_signal is None or job.state != "running":
        return
    warning = deadline - (job.warn_seconds or 0)
    if now >= warning and not record.run.warned:
        transition.do(Warn(job.warn_signal))
    record.run.warned = now >= warning  # So a job that is given more time is warned again.
    if not record.run.warned:
        transition.wake_by(warning)


def press(transition: Transition, event: events.Tick) -> None:
    record, now = transition.record, transition.now.mono
    stop = record.stop
    assert stop
    if transition.predates_boot:
        return  # The keeper is about to report it lost.
    if record.leader is None:
        transition.do(AskReport(child_of(record)))
    elif stop.signalled is None:
        stop.signalled = now
        transition.do(Terminate())
        transition.wake_by(now + stop.grace)
    elif now < stop.signalled + stop.grace:
        transition.wake_by(stop.signalled + stop.grace)
    elif not transition.is_backing_off:
        kill(transition)
        if _is_stuck(transition):
            transition.ask(Look())


def kill(transition: Transition) -> None:
    run, now = transition.record.run, transition.now.mono
    if not run.sweeping or transition.predates_boot:
        run.sweeping = now
    transition.do(Kill())
    transition.wake_by(next_poll(transition))


def next_poll(transition: Transition) -> float:
    now = transition.now.mono
    return now + patience(now - (transition.record.run.sweeping or now))


def _is_stuck(transition: Transition) -> bool:
    sweeping = transition.record.run.sweeping
    return bool(sweeping and transition.now.mono - sweeping > STUCK_SECONDS)


def name_survivors(transition: Transition, event: events.Seen) -> None:
    if not event.is_empty and _is_stuck(transition):
        pids = ", ".join(map(str, event.pids[:10]))
        stuck = f"stuck: SIGKILL does not end process {pids}"
        transition.move("stopping", "it ends when its job is resumed" if event.job_is_suspended else stuck)
    transition.back_off(next_poll(transition))
