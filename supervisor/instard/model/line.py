"""What the scheduler knows of a job that waits for room, and of one that has some."""

import math

from msgspec import Struct

from instard.model.amounts import Amounts, lane, needs
from instard.model.job import Record


class Entry(Struct):
    number: int
    lane: str
    priority: int
    uid: int
    quota: int  # How many may start: more than 1 for an array.
    needs: Amounts
    seconds: float  # Its time limit, which may be infinite.
    turn: float  # Its place among equals: its number, unless `requeue` has sent it to the back.

    def fits(self, most: Amounts) -> bool:
        return all(amount <= most[resource] for resource, amount in self.needs.items())


def entry_of(record: Record, quota: int) -> Entry:
    job, number = record.job, int(record.job.id)
    seconds = job.time_seconds or math.inf
    return Entry(number, lane(job), job.priority, job.uid, quota, needs(job), seconds, record.turn or number)


class Occupant(Struct):
    id: str
    uid: int
    needs: Amounts
    deadline: float = math.inf  # Infinite while no clock runs for it.
    left: float = 0.0  # How long it can run once its clock does. One with no limit may end at any moment.
    priority: int = 0
    started: float = math.inf
    is_preemptible: bool = False
    is_leaving: bool = False
    comes_back: bool = False  # It is leaving for its old place in the line.

    def soonest(self, now: float) -> float:
        return now + self.left if self.deadline == math.inf else self.deadline


def occupant_of(record: Record) -> Occupant:
    job, run, suspension = record.job, record.run, record.suspension
    occupant = Occupant(job.id, job.uid, needs(job), priority=job.priority, started=run.started or math.inf)
    if record.is_ending:
        if not record.is_stuck:
            occupant.deadline, occupant.is_leaving = 0.0, True
            occupant.comes_back = record.runs_again and record.was_preempted
        return occupant
    # Preempting a job that an admin has suspended would let it run again.
    occupant.is_preemptible = job.preemptible and not (suspension and suspension.by_admin)
    if job.time_seconds is None:
        return occupant
    if run.started is None:
        occupant.left = job.time_seconds
    elif suspension and suspension.frozen is not None:
        occupant.left = max(run.started + job.time_seconds + job.suspended_seconds - suspension.frozen, 0)
    else:
        occupant.deadline = record.deadline or math.inf
    return occupant
