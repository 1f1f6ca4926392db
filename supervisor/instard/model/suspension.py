"""Suspending and resuming.

asked -> frozen -> postsuspend hooks -> (a ballot: preresume hooks -> a vote or a rejection) -> thawing -> lifted
"""

import math

import msgspec

from instard.errors import refusal
from instard.model import events, hooks
from instard.model.effects import Freeze, TellMembers, Thaw
from instard.model.job import Ballot, Record, Suspension
from instard.model.transition import Transition

FREEZE_SECONDS = 10.0
_BALLOTS_KEPT = 8
_VOTES_KEPT = 64
_MAX_CALLERS = 64  # Of one ballot.


def suspend(transition: Transition, event: events.Suspend) -> None:
    record, now = transition.record, transition.now.mono
    suspension = record.suspension
    if record.stop:
        return
    if suspension is None:
        left = max(transition.surroundings.config.max_suspend - record.self_suspended, 0)
        allowance = None if event.by_admin or left == math.inf else left
        record.suspension, record.freeze_failure = Suspension(event.user, event.by_admin, allowance, now), None
        return
    if event.by_admin:  # Nobody can undo it by a vote that is already cast or under way.
        _credit(record, now)
        suspension.user, suspension.by_admin, suspension.allowance, suspension.votes = event.user, True, None, {}
        if suspension.ballot:
            suspension.ballot.rejection = f"{event.user} has suspended it meanwhile"
        if suspension.frozen is not None:
            _show(transition, suspension)
    elif not suspension.by_admin:
        suspension.votes = {}
    if suspension.thawing:  # It may be running already, so it must be frozen anew.
        _credit(record, now)
        suspension.thawing, suspension.frozen, suspension.asked = False, None, now
        suspension.announced = False


def resume(transition: Transition, event: events.Resume) -> None:
    record = transition.record
    suspension, id = record.suspension, record.job.id
    if suspension is None or suspension.thawing or closed_ballot(record, event.key, thaw=event.thaw):
        return  # It runs, or this is a retry.
    if event.vote is not None and suspension.votes.get(event.vote, 0) < transition.now.mono:
        raise refusal("VoteExpired", f"that vote for job {id} has expired or is void; vote again", id=id)
    if event.force or event.vote is not None:
        suspension.thawing = True
        return
    ballot = suspension.ballot = suspension.ballot or Ballot([])
    if len(ballot.keys) >= _MAX_CALLERS:
        raise refusal("LimitExceeded", f"{_MAX_CALLERS} calls already wait to resume job {id}")
    if event.key not in ballot.keys:
        ballot.keys = [*ballot.keys, event.key]
    ballot.thaw |= event.thaw


def closed_ballot(record: Record, key: str, *, thaw: bool) -> Ballot | None:
    """The latest that has answered the call with this key."""
    for ballot in reversed(record.ballots):
        if key in ballot.keys and (ballot.thaw or not thaw):
            return ballot
    return None


def advance(transition: Transition) -> None:
    record = transition.record
    suspension = record.suspension
    if suspension is None or record.kind == "step":
        return
    if not suspension.thawing and suspension.frozen is None:
        _freeze(transition, suspension)
    elif not suspension.thawing:
        _run_hooks(transition, suspension)
    if suspension.thawing:
        transition.ask(Thaw())


def _freeze(transition: Transition, suspension: Suspension) -> None:
    record = transition.record
    suspension.asked = max(suspension.asked, record.run.started or 0)  # A prolog may have come between.
    if any(each.job.state == "starting" for each in (record, *transition.surroundings.steps)):
        _try_later(transition, suspension, "a process of it did not start")
    else:
        transition.ask(Freeze())


def _try_later(transition: Transition, suspension: Suspension, problem: str) -> None:
    now = transition.now.mono
    waited = now - suspension.asked
    if waited < FREEZE_SECONDS:
        transition.back_off(now + max(waited / 4, 0.001))
    else:
        give_up(transition, f"{problem} in {FREEZE_SECONDS:g}s, so it runs on")


def give_up(transition: Transition, why: str) -> None:
    record = transition.record
    assert record.suspension
    record.freeze_failure, record.suspension.thawing = why, True


def freeze_tried(transition: Transition, event: events.FreezeTried) -> None:
    record = transition.record
    suspension = record.suspension
    if suspension is None or suspension.thawing or suspension.frozen is not None:
        return
    if not event.is_frozen:
        _try_later(transition, suspension, "some of its processes did not freeze")
        return
    suspension.frozen = transition.now.mono
    record.suspensions += 1
    record.job.processes = event.processes
    _show(transition, suspension)


def _show(transition: Transition, suspension: Suspension) -> None:
    reason = f"suspended by {suspension.user}"
    if not transition.record.job.cgroup:
        reason += ", with SIGSTOP, as there is no cgroup to freeze"
    transition.move("suspended", reason)
    if transition.surroundings.steps:
        transition.do(TellMembers(events.JobFrozen(msgspec.structs.replace(suspension), reason)))


def job_frozen(transition: Transition, event: events.JobFrozen) -> None:
    """A step's clock stops with its job's."""
    record, now, jobs = transition.record, transition.now.mono, event.suspension
    if record.job.state in ("running", "suspended"):
        _credit(record, now)
        record.suspension = Suspension(jobs.user, jobs.by_admin, jobs.allowance, now, now)
        transition.move("suspended", event.reason)


def _run_hooks(transition: Transition, suspension: Suspension) -> None:
    run = transition.record.run
    if run.chain is None and not suspension.announced:
        suspension.announced = True
        hooks.begin(transition, "postsuspend")
    if run.chain is None and suspension.ballot:
        suspension.ballot.is_open = True
        if not hooks.begin(transition, "preresume"):
            close_ballot(transition, None)


def has_open_ballot(record: Record) -> bool:
    return bool(record.suspension and record.suspension.ballot and record.suspension.ballot.is_open)


def close_ballot(transition: Transition, rejection: str | None) -> None:
    record, now = transition.record, transition.now.mono
    suspension = record.suspension
    if suspension is None or suspension.ballot is None or not suspension.ballot.is_open:
        return  # These hooks were asked about a suspension that has ended since.
    ballot, suspension.ballot = suspension.ballot, None
    ballot.rejection = ballot.rejection or rejection
    record.ballots = [*record.ballots, ballot][-_BALLOTS_KEPT:]
    if ballot.rejection:
        suspension.votes = {}  # A rejection voids the votes before it.
    elif ballot.thaw:
        suspension.thawing = True
    else:
        valid = [(key, end) for key, end in suspension.votes.items() if end > now][-_VOTES_KEPT:]
        suspension.votes = dict(valid) | dict.fromkeys(ballot.keys, now + transition.surroundings.config.vote_ttl)


def thawed(transition: Transition, event: events.Thawed) -> None:
    suspension = transition.record.suspension
    if suspension and suspension.thawing:
        end(transition, "it was resumed by force")


def job_thawed(transition: Transition, event: events.JobThawed) -> None:
    end(transition, "its job was resumed")


def end(transition: Transition, why: str) -> None:
    lift(transition, why)
    if transition.record.job.state == "suspended":
        transition.move("running", None)


def lift(transition: Transition, why: str) -> None:
    """Drop the suspension, and leave the state to the caller. `why` is for those whose ballot is cut short."""
    record = transition.record
    suspension = record.suspension
    if suspension is None:
        return
    if ballot := suspension.ballot:
        ballot.rejection = None if suspension.thawing and ballot.thaw else why
        record.ballots = [*record.ballots, ballot][-_BALLOTS_KEPT:]
    _credit(record, transition.now.mono)
    record.suspension = record.job.processes = None
    if transition.surroundings.steps:
        transition.do(TellMembers(events.JobThawed()))


def _credit(record: Record, now: float) -> None:
    """Add the time spent frozen so far to the job's time limit."""
    suspension = record.suspension
    if suspension is None or suspension.frozen is None:
        return
    spent = max(now - suspension.frozen, 0)
    if suspension.allowance is not None:
        spent = min(spent, suspension.allowance)
    record.job.suspended_seconds += spent
    if not suspension.by_admin:
        record.self_suspended += spent
    suspension.frozen = now
