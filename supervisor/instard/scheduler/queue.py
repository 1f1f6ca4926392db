"""The queue: how much room there is, who gets it, and why the others wait."""

import functools
import os
from collections.abc import Callable, Iterator

from instar.messages import Job, Usage
from instard.cgroups.capacity import Capacity
from instard.config import model
from instard.errors import refusal
from instard.model import arrays
from instard.model.amounts import Amounts, describe, lane, needs
from instard.model.job import Record
from instard.runner import limits
from instard.scheduler import planner
from instard.scheduler.planner import Plan
from instard.scheduler.reservations import Reservations
from instard.store import Store
from instard.store.queue import Entry

_CAP_KEYS = {"slots": "running", "millicpus": "cpus", "memory": "memory", "gpus": "gpus"}
_NO_CAP = 2**62
_MISFITS_PER_PLAN = 500
_NAMED = 5


class Queue:
    def __init__(
        self,
        store: Store,
        config: model.Queue,
        reservations: Reservations,
        fd_slots: Callable[[], int],
        capacity: Callable[[], Capacity],
    ) -> None:
        self._store = store
        self._config = config
        self.reservations = reservations
        self._gpus = reservations.pool
        self._fd_slots = fd_slots
        self._capacity = capacity
        self.paused: str | None = None  # Why this generation starts no job for now.

    def pause(self, why: str | None) -> None:
        self.paused = why
        self._store.queue.alarm.ring()

    def total(self) -> Amounts:
        slots = min(self._config.max_running, self._fd_slots())
        node = self._capacity()
        cpus, memory = self._config.cpus or node.cpus, self._config.memory or node.memory_bytes
        return {"millicpus": round(cpus * 1000), "memory": memory, "gpus": len(self._gpus), "slots": slots}

    def free(self) -> Amounts:
        booked = self._store.bookings.booked()
        free = {resource: max(amount - booked[resource], 0) for resource, amount in self.total().items()}
        if self._gpus:  # A running job may have one that the config no longer has.
            free["gpus"] = len(self.reservations.free_for_jobs())
        return free

    def _caps(self, uid: int) -> Amounts:
        per_user = self._config.per_user
        slots = per_user.running
        if slots is None and uid not in (0, os.geteuid()):  # So that no one user can take them all.
            slots = max(self.total()["slots"] * 3 // 4, 1)
        cpus = None if per_user.cpus is None else round(per_user.cpus * 1000)
        caps = {"millicpus": cpus, "memory": per_user.memory, "gpus": per_user.gpus, "slots": slots}
        return {resource: cap for resource, cap in caps.items() if cap is not None}

    def _free_for(self, uid: int) -> Amounts:
        caps = self._caps(uid)
        booked = self._store.bookings.booked(uid) if caps else {}
        return {resource: max(cap - booked[resource], 0) for resource, cap in caps.items()}

    def drained(self) -> str | None:
        """Who has drained the node, and why."""
        return self._store.facts.get("drained", str, "") or None

    def set_drained(self, why: str | None) -> None:
        self._store.facts.put("drained", why or "")
        self._store.queue.alarm.ring()

    def why_closed(self) -> str | None:
        return self.paused or self.drained()

    def plan(self, limit: int, misfits: list[Entry] | None = None) -> Plan:
        """It leaves out those that the end of no job would make room for, and adds them to `misfits`."""
        lanes, misfits = self._store.queue.lanes(), [] if misfits is None else misfits
        if not lanes or self.why_closed():
            return Plan()
        return planner.plan((self._fitting(lane, misfits) for lane in lanes), self.free(), self._free_for, limit)

    def _fitting(self, lane: str, misfits: list[Entry]) -> Iterator[Entry]:
        most = self.most_for(lane)
        for entry in self._store.queue.entries(lane):
            if entry.fits(most):
                yield entry
                continue
            misfits.append(entry)
            if len(misfits) >= _MISFITS_PER_PLAN:  # The scheduler parks them, and plans again.
                return

    def most_for(self, lane: str) -> Amounts:
        """The most that a job in this lane can ever get."""
        uid, *resources = lane.split()
        total, caps = self.total(), self._caps(int(uid))
        if "gpus" in resources:
            total["gpus"] -= sum(self.reservations.counts().values())
        return {resource: min(amount, caps.get(resource, _NO_CAP)) for resource, amount in total.items()}

    def why_never(self, job: Job) -> str | None:
        total, caps = self.total(), self._caps(job.uid)
        for resource, amount in needs(job).items():
            if amount > total[resource]:
                return f"needs {describe(resource, amount)}, and this node has {describe(resource, total[resource])}"
            if amount > caps.get(resource, _NO_CAP):
                key = f"queue.per_user.{_CAP_KEYS[resource]}"
                return f"needs {describe(resource, amount)}, and {key} allows {describe(resource, caps[resource])}"
        return None

    def _why_services_keep_out(self, job: Job, reserved: dict[str, int]) -> str | None:
        count, total = sum(reserved.values()), len(self._gpus)
        if job.gpus <= total - count:
            return None
        names = _some(sorted(reserved))
        holders = f"service {names} holds" if len(reserved) == 1 else f"services {names} hold"
        return f"cannot start while {holders} {count} of this node's {describe('gpus', total)}; it needs {job.gpus}"

    def require_room(self, uid: int, extra: Amounts) -> None:
        """For what does not queue: a step, or a running job that grows."""
        for whose, free in (("on this node", self.free()), ("under queue.per_user", self._free_for(uid))):
            for resource, amount in extra.items():
                if amount > free.get(resource, _NO_CAP):
                    left = describe(resource, free[resource])
                    raise refusal(
                        "CannotStart", f"that needs {describe(resource, amount)} more, with {left} free {whose}"
                    )

    def require_no_claim(self, extra: Amounts) -> None:
        for blocked in self.plan(self.total()["slots"] + 1).blocked.values():
            for resource, amount in extra.items():
                if amount > 0 and blocked.entry.needs[resource] and not blocked.by_cap:
                    more = describe(resource, amount)
                    raise refusal("CannotStart", f"that needs {more} more, which job {blocked.entry.number} waits for")

    def why_defaults_never_fit(self, config: model.Jobs) -> str | None:
        why = self.why_never(Job("", "", "", os.geteuid(), "", [], {}, 0, limits.initial(config)[0], Usage()))
        return why and f"with the defaults and maxima in [jobs], a job that asks for nothing {why}"

    def explainer(self) -> Callable[[Record], str | None]:
        """Says why a job waits, or None if it is about to start. It plans once, for any number of jobs."""
        reserved = functools.cache(self.reservations.counts)
        plan = functools.cache(lambda: self.plan(self.total()["slots"] + 1))

        def explain(record: Record) -> str | None:
            job = record.job
            if record.is_waiting:
                unmet = self._store.waits.unmet(job.id, _NAMED + 1)
                return f"waits for job {_some(unmet)}" if unmet else None
            if why := self.why_closed() or self.why_never(job):
                return why
            if job.gpus and (why := self._why_services_keep_out(job, reserved())):
                return why
            if job.array and arrays.quota(record) <= 0:
                return "its array is suspended" if record.suspension else f"its array runs {job.array.limit} at once"
            blocked = plan().blocked.get(lane(job))
            if blocked is None or int(job.id) in plan().starts:
                return None
            behind = "" if blocked.entry.number == int(job.id) else f"behind job {blocked.entry.number}, which "
            return behind + self._why_blocked(blocked)

        return explain

    def is_about_to_run(self, record: Record) -> bool:
        """So that a call right after a submit can wait for the job's process."""
        if record.kind == "job" and record.job.state == "queued":
            return not record.is_waiting and not self.explainer()(record)
        return record.job.state == "starting"

    def _why_blocked(self, blocked: planner.Blocked) -> str:
        resource, amount = blocked.resource, blocked.entry.needs[blocked.resource]
        if blocked.by_cap:
            cap = describe(resource, self._caps(blocked.entry.uid)[resource])
            return f"waits for its user's other jobs: queue.per_user.{_CAP_KEYS[resource]} allows {cap}"
        if resource == "slots" and self._fd_slots() < self._config.max_running:
            return f"waits for a slot: there are file descriptors for {self._fd_slots()} jobs; raise ulimit -Hn"
        if resource == "slots":
            return f"waits for a slot: queue.max_running is {self._config.max_running}"
        promised = "; what is free is kept for an earlier job" if amount <= self.free()[resource] else ""
        return f"waits for {describe(resource, amount)}{promised}"


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMED])
    return f"{shown}, ..." if len(names) > _NAMED else shown
