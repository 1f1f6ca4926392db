"""Reviews the services that are due, and then judges the deploys."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable

import trio

from instard.jobs.retention import prune_instances
from instard.model.service import Service
from instard.runner.messages import KeeperState, Listener
from instard.services.deploys import Deploys
from instard.services.instances import Instances
from instard.services.sockets import Sockets
from instard.services.watchers import Watchers
from instard.store import Store, StoreError, topics
from instard.worker import Worker

log = logging.getLogger(__name__)
_BATCH = 8


class ServiceLoop(Worker, Listener):
    def __init__(
        self, store: Store, instances: Instances, deploys: Deploys, watchers: Watchers, sockets: Sockets
    ) -> None:
        self._store = store
        self._table = store.services
        self._instances = instances
        self.deploys = deploys
        self.watchers = watchers
        self._sockets = sockets
        self.alarm = store.services.alarm
        self._reviews_all = False
        self.on_essential_end: Callable[[int], None] = lambda status: None

    def resume(self, nursery: trio.Nursery) -> None:
        self.watchers.run_in(nursery)
        self.alarm.ring()

    def review_all(self) -> None:
        """In the next turn. This needs no transaction, so no refusal can undo it."""
        self._reviews_all = True
        self.alarm.ring()

    def on_attached(self, state: KeeperState) -> None:
        with self._store.transaction():
            self.deploys.excuse_absence()
            self._table.wake_all()
        self.alarm.ring()

    def on_failure(self, error: Exception) -> None:
        log.error("cannot record what services do: %s; trying again", error)

    def work(self) -> None:
        self.alarm.clear()
        if not self._instances.has_keeper():
            return  # `on_attached` rings again.
        if self._reviews_all:
            self._reviews_all = False
            self._store.on_rollback(self.review_all)
            self._table.wake_all()
        if self.deploys.begin_planned():
            return
        now = time.monotonic()
        due = self._table.due(now, _BATCH)
        for service in map(self._table.get, due):
            if service:
                self._review(service, now)
                if service.live and service.live.relapse and self._instances.halt_grace is None:
                    self.deploys.take_back(service.name)
        if due:  # The GPUs that they reserve may have changed.
            self._store.queue.alarm.ring()
        if not self._table.due(now, 1):  # No verdict may rest on a slot that is out of date.
            self.deploys.judge()
            self._store.after_commit(self._close_unused_sockets)
        self.alarm.set(self._table.next_wake())
        for deploy in self._table.open_deploys():
            if deploy.deadline > now:  # Past that, ours waits only for the verdict on the reconfigure.
                self.alarm.set(deploy.deadline)

    def _review(self, service: Service, now: float) -> None:
        self.watchers.forwarder.mark(service)
        self._instances.review(service, now)
        self._store.after_commit(functools.partial(self.watchers.follow, service))
        live = service.live
        if not service.deploy:
            is_gone = not service.newest and service.is_empty
            prune_instances(self._store, service.name, None if is_gone else len(service.slots))
        if live and not service.deploy:
            self._store.after_commit(functools.partial(self._sockets.set_mode, live.settings))
        for slot in service.slots:
            if slot.status is not None and live and live.settings.essential and slot.release == live.release:
                self._store.after_commit(functools.partial(self._end, f"{service.name}:{slot.index}", slot.status))

    def _end(self, instance: str, status: int) -> None:
        log.info("the essential instance %s has ended, so instard stops", instance)
        self.on_essential_end(status)

    def _close_unused_sockets(self) -> None:
        if self._sockets.fds and not self.deploys.is_planned:
            with contextlib.suppress(StoreError):  # The next review tries again.
                self._sockets.keep_only([address for each in self._table.all() for address in self._addresses(each)])

    def _addresses(self, service: Service) -> list[str]:
        targets = (service.live, service.next) if self._instances.halt_grace is None else ()
        wanted = [address for target in targets if target and target.wanted for address in target.settings.listen]
        wanted += (address for proxy in service.proxies if proxy.job for address in proxy.shape.listen)
        return wanted + [address for slot in service.slots if slot.job for address in slot.listen]

    def halt(self, most_grace: float) -> None:
        """Stop every instance, each after those that come after it. The next start brings them back."""
        self._instances.halt_grace = most_grace
        with self._store.transaction():
            self._table.wake_all()

    async def halted(self) -> None:
        while not all(service.is_empty for service in self._table.all()):
            await self._store.notifier.wait(topics.SERVICES)
        self._sockets.keep_only(())
