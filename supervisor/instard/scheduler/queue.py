"""The queue: how much room there is, and all else that the planner is told."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

from instar.messages import Job, Usage
from instard.cgroups.capacity import Capacity
from instard.config import model
from instard.errors import refusal
from instard.model.amounts import Amounts, describe, needs
from instard.model.job import Record
from instard.model.line import Entry, occupant_of
from instard.model.use import worth
from instard.rpc.access import uid_named
from instard.runner import clock, limits
from instard.scheduler import planner
from instard.scheduler.occupants import Occupants
from instard.scheduler.order import HEAD_START_SECONDS, FairRanks, Ranks
from instard.scheduler.planner import Plan, Rules
from instard.scheduler.reservations import Reservations
from instard.scheduler.supply import Node, lacking
from instard.store import Store

CAP_KEYS = {"slots": "running", "millicpus": "cpus", "memory": "memory", "gpus": "gpus"}
_NO_CAP = 2**62
_MISFITS_PER_PLAN = 500


def uid_of(lane: str) -> int:
    return int(lane.partition(" ")[0])


def total_of(config: model.Queue, node: Capacity, gpus: int, fd_slots: int = _NO_CAP) -> Amounts:
    cpus, memory = config.cpus or node.cpus, config.memory or node.memory_bytes
    return {"millicpus": round(cpus * 1000), "memory": memory, "gpus": gpus, "slots": min(config.max_running, fd_slots)}


def why_too_big(total: Amounts, caps: Amounts, job: Job) -> str | None:
    for resource, amount in needs(job).items():
        if amount > total[resource]:
            return f"needs {describe(resource, amount)}, and this node has {describe(resource, total[resource])}"
        if amount > caps.get(resource, _NO_CAP):
            key = f"queue.per_user.{CAP_KEYS[resource]}"
            return f"needs {describe(resource, amount)}, and {key} allows {describe(resource, caps[resource])}"
    return None


class _Fitting:
    """The line without the jobs that the end of no other would make room for. Those are added to `misfits`."""

    def __init__(self, store: Store, most_for: Callable[[str], Amounts], misfits: list[Entry]) -> None:
        self._table = store.queue
        self._most_for = most_for
        self._misfits = misfits
        self._lanes = self._table.lanes()

    def lanes(self) -> list[str]:
        return self._lanes

    def in_order(self, lane: str) -> Iterator[Entry]:
        most = self._most_for(lane)
        for entry in self._table.in_order(lane):
            if entry.fits(most):
                yield entry
                continue
            self._misfits.append(entry)
            if len(self._misfits) >= _MISFITS_PER_PLAN:  # The scheduler parks them, and plans again.
                return

    def by_shape(self, lane: str, most: Amounts, depth: int) -> Iterable[Iterator[Entry]]:
        return self._table.by_shape(lane, most, depth)


class Queue:
    def __init__(
        self,
        store: Store,
        config: model.Queue,
        reservations: Reservations,
        fd_slots: Callable[[], int],
        capacity: Callable[[], Capacity],
        prolog_seconds: float = 0.0,
    ) -> None:
        self._store = store
        self.config = config
        self.reservations = reservations
        self._gpus = reservations.pool
        self._fd_slots = fd_slots
        self._capacity = capacity
        self._prolog_seconds = prolog_seconds
        self._shares: dict[int, float] = {}
        for user, share in config.shares.items():
            with contextlib.suppress(ValueError):  # The load refuses that, but a restart must not.
                self._shares[uid_named(user)] = share
        self.occupants = Occupants(store)
        self.paused: str | None = None  # Why this generation starts no job for now.

    def pause(self, why: str | None) -> None:
        self.paused = why
        self._store.queue.alarm.ring()

    def total(self) -> Amounts:
        return total_of(self.config, self._capacity(), len(self._gpus), self._fd_slots())

    def what_limits_slots(self) -> str:
        if self._fd_slots() < self.config.max_running:
            return f"there are file descriptors for {self._fd_slots()} jobs; raise ulimit -Hn"
        return f"queue.max_running is {self.config.max_running}"

    def free(self) -> Amounts:
        return self._free_of(self.total())

    def _free_of(self, total: Amounts) -> Amounts:
        booked = self._store.bookings.booked()
        free = {resource: max(amount - booked[resource], 0) for resource, amount in total.items()}
        if self._gpus:  # A running job may have one that the config no longer has.
            free["gpus"] = len(self.reservations.free_for_jobs())
        return free

    def caps(self, uid: int) -> Amounts:
        per_user = self.config.per_user
        slots = per_user.running
        if slots is None and uid not in (0, os.geteuid()):  # So that no one user can take them all.
            slots = max(self.total()["slots"] * 3 // 4, 1)
        cpus = None if per_user.cpus is None else round(per_user.cpus * 1000)
        caps = {"millicpus": cpus, "memory": per_user.memory, "gpus": per_user.gpus, "slots": slots}
        return {resource: cap for resource, cap in caps.items() if cap is not None}

    def _caps_and_rest(self, uid: int) -> tuple[Amounts, Amounts]:
        caps = self.caps(uid)
        booked = self._store.bookings.booked(uid) if caps else {}
        return caps, {resource: max(cap - booked[resource], 0) for resource, cap in caps.items()}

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
        line = self.line(misfits)
        if not line.lanes() or self.why_closed():
            return Plan()
        has_rivals = len(set(map(uid_of, line.lanes()))) > 1
        may_preempt = self._store.bookings.any_preemptible
        rules = Rules(self.config.backfill, may_preempt, self._prolog_seconds, self.ranks if has_rivals else Ranks)
        return planner.plan(line, self.node(), rules, limit)

    def line(self, misfits: list[Entry] | None = None) -> _Fitting:
        return _Fitting(self._store, self.most_for, [] if misfits is None else misfits)

    def node(self) -> Node:
        total = self.total()
        free = self._free_of(total)
        if self._gpus:
            total["gpus"] -= sum(self.reservations.counts().values())
        return Node(total, free, self._caps_and_rest, self.occupants.all, clock.now().mono)

    def ranks(self) -> Ranks:
        return FairRanks(self._use_of, self._shares, self.total()) if self.config.order == "fair" else Ranks()

    def _use_of(self, uid: int) -> dict[str, float]:
        now, half_life = clock.now(), self.config.half_life
        use = self._store.past_use.of(uid, now.wall, half_life)
        for occupant in self.occupants.all():
            if occupant.uid == uid and "." not in occupant.id:  # A step lives on its job's booking.
                seconds = worth(now.mono - occupant.started, half_life) + HEAD_START_SECONDS
                for resource, amount in occupant.needs.items():
                    use[resource] += amount * seconds
        return use

    def last_turn(self) -> float:
        """A place behind every job that there is, and before the next."""
        facts = self._store.facts
        turn = max(facts.get("last turn", float, 0.0), self._store.jobs.last_number()) + 2**-20
        facts.put("last turn", turn)
        return turn

    def whom_it_would_delay(self, records: list[Record], extra_seconds: float) -> int | None:
        """A job that these were backfilled past, and would keep waiting by outliving their limits."""
        records = [record for record in records if record.run.overtook]
        if not records:
            return None
        line, youngest = self.line(), max(int(record.job.parent or record.job.id) for record in records)
        claimants = map(self._store.queue.get, sorted({number for record in records for number in record.run.overtook}))
        heads = (next(line.in_order(lane), None) for lane in line.lanes())
        waiting = [*filter(None, claimants), *(head for head in heads if head and head.turn < youngest)]
        longer = {record.job.id: occupant_of(record) for record in records}
        for each in longer.values():
            each.deadline, each.left = each.deadline + extra_seconds, each.left + extra_seconds
        delayed = planner.would_delay(waiting, self.node(), longer)
        return delayed.number if delayed else None

    def most_for(self, lane: str) -> Amounts:
        """The most that a job in this lane can ever get."""
        uid, *resources = lane.split()
        total, caps = self.total(), self.caps(int(uid))
        if "gpus" in resources:
            total["gpus"] -= sum(self.reservations.counts().values())
        return {resource: min(amount, caps.get(resource, _NO_CAP)) for resource, amount in total.items()}

    def why_never(self, job: Job) -> str | None:
        return why_too_big(self.total(), self.caps(job.uid), job)

    def has_room_for(self, job: Job) -> bool:
        return not any(lacking(needs(job), free) for free in (self.free(), self._caps_and_rest(job.uid)[1]))

    def require_room(self, uid: int, extra: Amounts) -> None:
        """For what does not queue: a step, or a running job that grows."""
        for whose, free in (("on this node", self.free()), ("under queue.per_user", self._caps_and_rest(uid)[1])):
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
