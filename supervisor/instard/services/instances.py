"""Reviews one service: gathers what the model must know, and carries out what it asks for."""

import functools
import re

from instar.errors import CallError
from instar.messages import ServiceEvent
from instard.jobs.changes import Jobs
from instard.logs.log import Log
from instard.model import effects, proxies, targets
from instard.model import slot_events as on
from instard.model.events import Amend
from instard.model.service import A_GPU, Service
from instard.model.slots import Review
from instard.runner.actions import Runner, say
from instard.services.spawner import Spawner
from instard.services.unused import FIX
from instard.store import Store

_SPAWNS_PER_REVIEW = 16
_SALVAGE_SECONDS = 0.1
_QUOTED_BYTES = 4000
_ADDRESS_IN_USE = re.compile(r"address (already )?in use|EADDRINUSE|connection in use", re.IGNORECASE)


class Instances:
    def __init__(self, store: Store, jobs: Jobs, spawner: Spawner, runner: Runner) -> None:
        self._store = store
        self._jobs = jobs
        self._spawner = spawner
        self._runner = runner
        self.halt_grace: float | None = None  # Once this is set, no instance is wanted.

    def has_keeper(self) -> bool:
        return self._runner.keeper.is_attached

    def review(self, service: Service, now: float) -> None:
        """Saves it, with the time of its next review."""
        table, name = self._store.services, service.name
        table.sleep(name)  # This comes first, so that a job which changes below can wake it again.
        jobs, gpus = {slot.job for slot in service.slots if slot.job}, set(service.reserved_gpus)
        used_proxy, awaits_salvage = service.uses_proxy, self._spawner.awaits_salvage()
        review = targets.review(service, now, self._surroundings(service, may_start=not awaits_salvage))
        if awaits_salvage:
            review.wake_by(now + _SALVAGE_SECONDS)
        self.carry_out(review)
        self._spawner.reservations.remember(service)
        table.save(service)
        table.sleep_at_most(name, review.wake)
        if used_proxy:
            self._spawner.tidy()
        if jobs - {slot.job for slot in service.slots} or gpus - set(service.reserved_gpus):
            table.wake_waiting_for(A_GPU)
        is_there = service.is_ready if self.halt_grace is None else not service.has_processes
        if is_there:
            table.wake_waiting_for(name)

    def _surroundings(self, service: Service, *, may_start: bool) -> on.Surroundings:
        store = self._store
        ids = [slot.job for slot in service.slots] + [proxy.job for proxy in service.proxies]
        records = [store.jobs.get(id) for id in ids if id]
        jobs = {record.job.id: record for record in records if record}
        # An instance that no slot has is from before the store was lost, and is being stopped.
        has_strays = any(id not in jobs for id in store.jobs.member_ids(service.name))
        after = {name for target in (service.live, service.next) if target for name in target.settings.after}
        return on.Surroundings(
            jobs=jobs,
            notified=self._runner.keeper.ready,
            unready={other.name for other in map(store.services.peek, after) if other and not other.is_ready},
            halt_grace=self.halt_grace,
            needed_by=None if self.halt_grace is None else self._needed_by(service),
            may_start=may_start and not has_strays and not self._spawner.is_paused(),
        )

    def _needed_by(self, service: Service) -> str | None:
        for other in self._store.services.all():
            if other.live and service.name in other.live.settings.after and other.has_processes:
                return other.name
        return None

    def carry_out(self, review: Review) -> None:
        service, spawns = review.service, 0
        for effect in review.effects:  # An answer may add to the list.
            match effect:
                case on.Spawn() if spawns == _SPAWNS_PER_REVIEW:
                    review.wake_by(review.now)
                case on.Spawn(slot, target):
                    answer = self._spawner.spawn(service, slot, target)
                    spawns += isinstance(answer, on.Spawned)
                    review.fire(slot, target, answer)
                case on.SpawnProxy(proxy, target):
                    proxies.fire(review, proxy, self._spawner.spawn_proxy(service, proxy, target))
                case on.Relimit():
                    self._relimit(review, effect)
                case on.QuoteOutput(job):
                    service.failure = f"{service.failure}; {self._quote(service, job)}"
                case on.CountRestart():
                    self._store.tallies.add("service restarts", service.name)
                case effects.Tell(id, event):
                    self._jobs.tell(id, event, ticks=False)
                case effects.Say(_, message, event):
                    self._store.after_commit(functools.partial(say, effect))
                    if event:
                        self._store.events.append(ServiceEvent(service.name, event, message))

    def _relimit(self, review: Review, wish: on.Relimit) -> None:
        record = self._store.jobs.get(wish.slot.job or "")
        assert record
        try:
            with self._store.transaction():
                self._runner.groups.limit(record, wish.limits)
                self._jobs.apply(record, Amend(wish.limits, record.job.time_seconds, record.job.priority))
        except CallError as error:
            review.fire(wish.slot, wish.target, on.LimitRefused(str(error)))

    def _quote(self, service: Service, job: str) -> str:
        log = Log(self._store.state_dir, service.name)
        said = log.last_words(_QUOTED_BYTES, lambda entry: entry.number == int(job))
        if service.next and service.next.settings.listen and _ADDRESS_IN_USE.search(said):
            if service.next.settings.proxy:
                said += "\n(it seems to bind a fixed port; have it use $PORT or {port})"
            else:
                said += f"\n(it seems to bind a port itself, and not to use the socket that it was given; {FIX})"
        return f"the end of its output:\n{said}" if said else "it wrote nothing"
