"""Why jobs wait, where in the queue, and until when. It plans once, for any number of jobs."""

import functools
import math
import time
from collections.abc import Iterator

from instar._units import format_duration
from instard.model import arrays
from instard.model.amounts import describe, lane
from instard.model.job import Record
from instard.model.line import Entry
from instard.rpc.calls import Steps
from instard.runner import clock
from instard.scheduler import forecast
from instard.scheduler.order import Ranks
from instard.scheduler.planner import Blocked, Plan
from instard.scheduler.queue import CAP_KEYS, Queue, uid_of
from instard.store import Store

_NAMED = 5


class Outlook:
    def __init__(self, store: Store, queue: Queue) -> None:
        self._store = store
        self._queue = queue
        self._starts: dict[int, float] = {}
        self._counted: dict[tuple[int, float], tuple[float, int]] = {}  # For a priority and a rank: a turn's position.

    @functools.cached_property
    def plan(self) -> Plan:
        return self._queue.plan(self._queue.total()["slots"] + 1)

    def is_about_to_run(self, record: Record) -> bool:
        """So that a call right after a submit can wait for the job's process."""
        if record.kind == "job" and record.job.state == "queued":
            return not record.is_deferred and not self.reason(record)
        return record.job.state == "starting"

    def reason(self, record: Record) -> str | None:
        """For a job or an array that is queued. None if it is about to start."""
        job, queue = record.job, self._queue
        if record.is_deferred:
            return self._why_deferred(record)
        if why := queue.why_closed() or queue.why_never(job) or self._why_services_keep_out(job.gpus):
            return why
        if job.array and arrays.quota(record) <= 0:
            if record.suspension:
                return "its array is suspended"
            if record.deferred_tasks == job.array.counts.get("queued"):
                return "its other tasks are held, or wait for a retry"
            return f"its array runs {job.array.limit} at once"
        blocked = self.plan.blocked.get(lane(job))
        if blocked is None or int(job.id) in self.plan.starts:
            return None
        behind = "" if blocked.entry.number == int(job.id) else f"behind job {blocked.entry.number}, which "
        return behind + self._why_blocked(blocked)

    def _why_deferred(self, record: Record) -> str | None:
        job, whys = record.job, []
        if job.held_by is not None:
            whys.append(f"held by {job.held_by}")
        if unmet := self._store.waits.unmet(job.id, _NAMED + 1) if record.is_waiting else []:
            whys.append(f"waits for job {_some(unmet)}")
        if record.awaits_begin:
            whys.append(f"begins at {time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(job.begin_at))}")
        if record.retry_at:
            delay = format_duration(job.retry_delay_seconds)
            whys.append(f"waits {delay} before retry {record.retries_used} of {job.retries}")
        return "; ".join(whys) or None

    @functools.cached_property
    def _reserved(self) -> dict[str, int]:
        return self._queue.reservations.counts()

    def _why_services_keep_out(self, gpus: int) -> str | None:
        total = len(self._queue.reservations.pool)
        if not gpus or gpus <= total - sum(self._reserved.values()):
            return None
        names, count = _some(sorted(self._reserved)), sum(self._reserved.values())
        holders = f"service {names} holds" if len(self._reserved) == 1 else f"services {names} hold"
        return f"cannot start while {holders} {count} of this node's {describe('gpus', total)}; it needs {gpus}"

    def _why_blocked(self, blocked: Blocked) -> str:
        queue, resource, amount = self._queue, blocked.resource, blocked.entry.needs[blocked.resource]
        if blocked.by_cap:
            cap = describe(resource, queue.caps(blocked.entry.uid)[resource])
            return f"waits for its user's other jobs: queue.per_user.{CAP_KEYS[resource]} allows {cap}"
        if resource == "slots":
            return f"waits for a slot: {queue.what_limits_slots()}"
        promised = "; what is free is kept for an earlier job" if amount <= self._free[resource] else ""
        return f"waits for {describe(resource, amount)}{promised}"

    @functools.cached_property
    def _free(self) -> dict[str, int]:
        return self._queue.free()

    @functools.cached_property
    def _ranks(self) -> Ranks:
        return self._queue.ranks()

    @functools.cached_property
    def _lanes(self) -> dict[str, float]:
        return {name: self._ranks.of(uid_of(name)) for name in self._store.queue.lanes()}

    def position(self, record: Record) -> int | None:
        """A list comes mostly in the queue's order, so each count goes on from the last."""
        table = self._store.queue
        if (entry := self._entry(record)) is None:
            return None
        rank = self._ranks.of(entry.uid)
        if (entry.priority, rank) not in self._counted:
            favoured = [name for name, other in self._lanes.items() if other < rank]
            ahead = table.count_above(entry.priority) + table.count_between(favoured, entry.priority, 0, math.inf)
            self._counted[entry.priority, rank] = 0, ahead + 1
        turn, position = self._counted[entry.priority, rank]
        equals = [name for name, other in self._lanes.items() if other == rank]
        between = table.count_between(equals, entry.priority, min(turn, entry.turn), max(turn, entry.turn))
        position += between if entry.turn > turn else -between
        self._counted[entry.priority, rank] = entry.turn, position
        return position

    def _entry(self, record: Record) -> Entry | None:
        return self._store.queue.get(int(record.job.id)) if record.job.id.isdecimal() else None

    def expected_start(self, record: Record) -> Steps[float | None]:
        """Unix time. For a job that waits for nothing but a time, it is that time."""
        job, now = record.job, clock.now()
        if job.held_by is not None or record.is_waiting or self._queue.why_closed():
            return None
        if record.awaits_begin:
            return job.begin_at
        if record.retry_at:
            return now.wall + max(record.retry_at[1] - now.mono, 0)
        if (entry := self._entry(record)) is None:
            return None
        if entry.number in self.plan.starts:
            return now.wall
        while entry.number not in self._starts and (found := next(self._forecast, None)):
            self._starts.setdefault(*found)
            yield
        start = self._starts.get(entry.number, math.inf)
        return None if start == math.inf else round(now.wall + max(start - now.mono, 0), 3)

    @functools.cached_property
    def _forecast(self) -> Iterator[tuple[int, float]]:
        queue = self._queue
        return forecast.starts(queue.line(), queue.node(), queue.ranks(), self._whole, backfill=queue.config.backfill)

    def _whole(self, entry: Entry) -> tuple[int, int]:
        record = self._store.jobs.get(str(entry.number))
        if record is None or record.job.array is None:
            return 1, 1
        return record.job.array.counts.get("queued", 0) - record.deferred_tasks, record.job.array.limit


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMED])
    return f"{shown}, ..." if len(names) > _NAMED else shown
