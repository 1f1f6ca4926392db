"""The trio tasks that follow a service: they probe each instance, steer its proxy and forward its log.

They only write what they find to the store, so a handoff just cancels them.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable

import msgspec
import trio
from msgspec import Struct

from instard.config.services import Probe
from instard.model.job import Record
from instard.model.service import Service, Slot, Target
from instard.model.slot_events import Probed, Surroundings
from instard.model.slots import Review, probe_for, ready_deadline
from instard.services.forwarder import Forwarder
from instard.services.probes import Inconclusive, Probes
from instard.services.steering import Steering
from instard.services.unused import UnusedSockets
from instard.store import Store, StoreError

log = logging.getLogger(__name__)
_READY_EVERY_SECONDS = 0.1
_HEALTH_EVERY_SECONDS = 10.0


class _Probeable(Struct):
    service: Service
    slot: Slot
    target: Target
    record: Record
    probe: Probe


class Watchers:
    def __init__(
        self, store: Store, probes: Probes, forwarder: Forwarder, steering: Steering, unused: UnusedSockets
    ) -> None:
        self._store = store
        self._probes = probes
        self.forwarder = forwarder
        self._steering = steering
        self._unused = unused
        self._following: set[str] = set()

    def run_in(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery

    def follow(self, service: Service) -> None:
        """Start the tasks that it lacks. Each ends by itself once it has nothing to do."""
        if service.forwarded:
            self._start(service.name, functools.partial(self.forwarder.follow, service.name))
        if any(proxy.job for proxy in service.proxies):
            self._start(f"{service.name}:proxy", functools.partial(self._steering.follow, service.name))
            self._steering.poke(service.name)
        for job in self._unused.suspects(service):
            self._start(f"{job}:sockets", functools.partial(self._unused.follow, service.name, job))
        for slot in service.slots:
            if slot.job and probe_for(slot, service.target_of(slot)):
                self._start(slot.job, functools.partial(self._keep_probing, service.name, slot.job))

    def _start(self, key: str, watch: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await trio.lowlevel.checkpoint()
                await watch()
            finally:
                self._following.discard(key)

        if key not in self._following:
            self._following.add(key)
            self._nursery.start_soon(run)

    def _look_up(self, name: str, id: str) -> _Probeable | None:
        service, record = self._store.services.peek(name), self._store.jobs.get(id)
        if service is None or record is None or record.job.state != "running" or record.suspension or record.run.exit:
            return None
        for slot in service.slots:
            if slot.job == id:
                target = service.target_of(slot)
                probe = probe_for(slot, target)
                return _Probeable(service, slot, target, record, probe) if target and probe else None
        return None

    async def _keep_probing(self, name: str, id: str) -> None:
        excuse = ""
        while before := self._look_up(name, id):
            probe, record = before.probe, before.record
            seconds, every = probe.timeout, probe.interval or _HEALTH_EVERY_SECONDS
            if not before.slot.settled:
                seconds = min(seconds, max(ready_deadline(record, before.target.settings) - time.monotonic(), 1))
                every = probe.interval or _READY_EVERY_SECONDS
            try:
                probed = await self._probes.run(probe, before.slot, record, before.target, seconds)
            except Inconclusive as error:
                if str(error) != excuse:
                    excuse = str(error)
                    log.warning("a probe of instance %s does not count: %s", record.job.name, excuse)
                await trio.sleep(max(every, 1))
                continue
            await trio.lowlevel.checkpoint_if_cancelled()
            after = self._look_up(name, id)
            if after and after.record.suspensions == record.suspensions:
                with contextlib.suppress(StoreError):
                    self._record(after, probed)
            await trio.sleep(every)

    def _record(self, found: _Probeable, probed: Probed) -> None:
        slot = msgspec.structs.replace(found.slot)  # What `peek` gave must not be changed.
        Review(found.service, time.monotonic(), Surroundings()).fire(slot, found.target, probed)
        if slot != found.slot:
            slots = [slot if each is found.slot else each for each in found.service.slots]
            with self._store.transaction():
                self._store.services.save(msgspec.structs.replace(found.service, slots=slots), wake=True)
