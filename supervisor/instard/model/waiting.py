"""What a job or an array can wait for beside room: other jobs, a time, and the end of a hold."""

from instard.model import events
from instard.model.transition import Transition


def review(transition: Transition) -> events.AskStop | None:
    """Ends each wait that is over. Returns the stop for a job whose wait is in vain."""
    _review_times(transition)
    return _review_dependencies(transition) if transition.record.is_waiting else None


def _review_times(transition: Transition) -> None:
    record, now = transition.record, transition.now
    if record.awaits_begin:
        left = (record.job.begin_at or 0) - now.wall
        record.awaits_begin = left > 0
        transition.wake_by(now.mono + left if left > 0 else None)
    if record.retry_at:
        boot, when = record.retry_at
        if boot == now.boot and when > now.mono:
            transition.wake_by(when)
        else:
            record.retry_at = None


def _review_dependencies(transition: Transition) -> events.AskStop | None:
    record, waits = transition.record, transition.surroundings.waits
    for id in record.job.after_ok:
        if waits.get(id) not in (None, "succeeded"):
            return events.AskStop("cancelled", f"cancelled, as job {id} ended as {waits[id]}", 0)
    for id in record.job.after_fail:
        if waits.get(id) == "succeeded":
            return events.AskStop("cancelled", f"cancelled, as job {id} succeeded", 0)
    if waits and all(waits.values()):
        record.is_waiting = False
    return None


def hold(transition: Transition, event: events.Hold) -> None:
    record = transition.record
    if record.job.held_by is None or (event.by_admin and not record.held_by_admin):
        record.job.held_by, record.held_by_admin, record.bars_downgrade = event.user, event.by_admin, True
        record.is_set_back = record.kind == "task" and record.job.state == "queued"
        transition.announce()


def unhold(transition: Transition, event: events.Unhold) -> None:
    record = transition.record
    if record.job.held_by is not None:
        record.job.held_by, record.held_by_admin = None, False
        transition.announce()
