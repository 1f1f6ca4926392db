"""Moves a suspension one step on.

asked -> frozen -> postsuspend hooks -> (a ballot: preresume hooks -> a vote or a rejection) -> thawing
"""

from instard.jobs.hooks import Hooks
from instard.jobs.processes import Processes
from instard.jobs.record import NOW, Record, Suspension
from instard.jobs.table import JobTable

FREEZE_SECONDS = 10.0
_BALLOTS_KEPT = 8
_VOTES_KEPT = 64


class Freezer:
    def __init__(self, table: JobTable, processes: Processes, hooks: Hooks, vote_ttl: float) -> None:
        self._table = table
        self._processes = processes
        self._hooks = hooks
        self._vote_ttl = vote_ttl

    def drive(self, record: Record, now: float) -> float | None:
        """Returns when to look again."""
        held = record.suspension
        if held is None or record.kind == "step":
            return None
        if held.thawing:
            self._processes.thaw(record)
            self.lift(record, now, "it was resumed by force")
            return None
        if held.frozen is None and (again := self._freeze(record, held, now)) != NOW:
            return again
        if record.chain is None and not held.announced:
            held.announced = True
            self._hooks.begin(record, "postsuspend")
        if record.chain is None and held.ballot:
            held.ballot.is_open = True
            if not self._hooks.begin(record, "preresume"):
                self.close_ballot(record, None, now)
        return NOW if held.thawing else None

    def _freeze(self, record: Record, held: Suspension, now: float) -> float | None:
        job = record.job
        is_starting = any(each.job.state == "starting" for each in (record, *self._processes.steps(record)))
        held.asked = max(held.asked, record.started or 0)  # A prolog may have come between.
        if is_starting or not self._processes.freeze(record):
            if now - held.asked < FREEZE_SECONDS:
                return now + max((now - held.asked) / 4, 0.001)
            self._processes.thaw(record)
            record.suspension = None
            what = "a process of it did not start" if is_starting else "some of its processes did not freeze"
            record.freeze_failure = f"{what} in {FREEZE_SECONDS:g}s, so it runs on"
            return None
        held.frozen, record.suspensions, job.processes = now, record.suspensions + 1, len(self._processes.pids(record))
        self.show(record, now)
        return NOW

    def show(self, record: Record, now: float) -> None:
        """Its steps are frozen with it, and their clocks stop too."""
        held = record.suspension
        assert held
        how = "" if record.job.cgroup else ", with SIGSTOP, as there is no cgroup to freeze"
        record.job.state, record.job.reason = "suspended", f"suspended by {held.user}{how}"
        for step in self._processes.steps(record):
            if step.job.state in ("running", "suspended"):
                credit(step, now)
                step.suspension = Suspension(held.user, held.by_admin, held.allowance, now, now)
                step.job.state, step.job.reason, step.wake = "suspended", record.job.reason, NOW
                self._table.save(step)

    def close_ballot(self, record: Record, rejection: str | None, now: float) -> None:
        held = record.suspension
        if held is None or held.ballot is None or not held.ballot.is_open:
            return  # These hooks were asked about a suspension that has ended since.
        ballot, held.ballot = held.ballot, None
        ballot.rejection = ballot.rejection or rejection
        record.ballots = [*record.ballots, ballot][-_BALLOTS_KEPT:]
        if ballot.rejection:
            held.votes = {}  # The latest word counts.
        elif ballot.thaw:
            held.thawing = True
        else:
            valid = [(key, end) for key, end in held.votes.items() if end > now][-_VOTES_KEPT:]
            held.votes = dict(valid) | dict.fromkeys(ballot.keys, now + self._vote_ttl)

    def lift(self, record: Record, now: float, why: str) -> None:
        """The job is thawed, or about to be stopped. `why` is for the callers of a ballot that is cut short."""
        if (held := record.suspension) is None:
            return
        if held.ballot:
            held.ballot.rejection = None if held.thawing and held.ballot.thaw else why
            record.ballots = [*record.ballots, held.ballot][-_BALLOTS_KEPT:]
        credit(record, now)
        record.suspension = record.job.processes = None
        if record.job.state == "suspended":
            record.job.state, record.job.reason = "running", None
        for step in self._processes.steps(record):
            self.lift(step, now, why)
            step.wake = NOW
            self._table.save(step)


def credit(record: Record, now: float) -> None:
    """Add the time spent frozen so far to the job's time limit."""
    if (held := record.suspension) and held.frozen is not None:
        spent = max(now - held.frozen, 0)
        spent = spent if held.allowance is None else min(spent, held.allowance)
        record.job.suspended_seconds += spent
        record.self_suspended += 0 if held.by_admin else spent
        held.frozen = now
