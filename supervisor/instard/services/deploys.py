"""Begins deploys and records what the model makes of them, also the one of a start or a reconfigure."""

import functools
import logging
import os
import time
from collections.abc import Callable

import msgspec
import trio

from instar.errors import CallError
from instar.messages import ServiceEvent
from instar.text import from_wire
from instard.model import deploys, effects, releases, targets
from instard.model.plan import Plan
from instard.model.releases import Cause
from instard.model.service import Deploy, Service, Target
from instard.runner import clock
from instard.runner.actions import say
from instard.scheduler.reservations import Reservations
from instard.services.plan import resolve_cwd
from instard.services.releases import Releases
from instard.store import Store, topics

log = logging.getLogger(__name__)
_KEPT = 1000
_RETRY_SECONDS = 0.1


def key_result(id: int) -> str:
    return f"deploy {id}"


class Deploys:
    def __init__(self, store: Store, reservations: Reservations, hook_seconds: float) -> None:
        self._store = store
        self._table = store.services
        self._reservations = reservations
        self._hook_seconds = hook_seconds
        self.releases = Releases(store)
        self._ours: int | None = None  # The deploy of this generation's probation.

    def _next_id(self) -> int:
        """For a deploy, and for the releases that it makes."""
        self._store.tallies.add("ids", "rolls")
        return int(self._store.tallies.get("ids", "rolls"))

    def is_free(self, names: list[str]) -> bool:
        return not any(service.deploy for service in self._table.named(names))

    def begin(self, names: list[str], aim: Callable[[Service, int], Target | None], cause: Cause) -> Deploy:
        """`aim` gives the next target of a service, from it and the number for a new release."""
        id, now = self._next_id(), clock.now()
        services = [self._table.get(name) or Service(name, now.boot) for name in names]
        aims = {service.name: aim(service, id) for service in services}
        for service in services:
            self.releases.begin(service, id, cause, aims[service.name])
        deploy = deploys.begin(id, services, aims, now, self._hook_seconds)
        deploy.of_reconfigure = cause.action == "reconfigure"
        for service in services:
            self._table.save(service, wake=True)
        self._table.save_deploy(deploy)
        self._table.forget_deploy(id - _KEPT)
        self._store.keys.forget(key_result(id - _KEPT))
        return deploy

    def _apply(self, deploy: Deploy, event: object) -> None:
        before, services = msgspec.structs.replace(deploy), self._table.named(deploy.names)
        undecided = [msgspec.structs.replace(service) for service in services]
        for effect in deploys.handle(deploy, services, event, clock.now(), self._hook_seconds):
            if isinstance(effect, effects.Say):
                self._store.after_commit(functools.partial(say, effect))
                continue
            for service in services:
                self._table.save(service, wake=True)
                self._table.wake_waiting_for(service.name)
            for service in undecided:
                self.releases.decide(service, deploy)
            self._store.tallies.add("deploys", deploy.verdict or "")
        if deploy != before:
            self._table.save_deploy(deploy)

    def take_back(self, name: str) -> None:
        """For a service whose watched release has gone bad. Its deploy was all or nothing, and so is this."""
        service = self._table.get(name)
        assert service and service.live
        release, why = service.live.release, service.live.relapse
        deploy = self._table.deploy(release)
        together = [
            each
            for each in self._table.named(deploy.names if deploy else [name])
            if each.live and each.live.release == release and each.live.wanted and each.live.settings.ready != "exit"
        ]
        if not self.is_free([each.name for each in together]) or self.is_promised([each.name for each in together]):
            self._table.sleep_at_most(name, time.monotonic() + _RETRY_SECONDS)
            return
        earlier = {each.name: target for each in together if (target := self._before(each))}
        for each in self._table.named(list({name, *earlier})):  # It is tried once.
            assert each.live
            each.live.watched_until = each.live.relapse = None
            self._table.save(each)
        if name not in earlier:
            message = f"service {name} has gone bad, but no earlier release can take its place: {why}"
            self._store.events.append(ServiceEvent(name, "warning", message, release))
            self._store.after_commit(functools.partial(log.warning, "%s", message))
            return
        self._store.after_commit(functools.partial(log.warning, "release %d is taken back: %s", release, why))

        def aim(each: Service, id: int) -> Target:
            assert each.live
            return releases.go_back(each.live, earlier[each.name], id)

        self.begin(sorted(earlier), aim, Cause("watch", why=f"after {why}"))

    def _before(self, service: Service) -> Target | None:
        """The target that its live one replaced, if a rollback can go there and that changes anything."""
        live = service.live
        assert live
        history = self.releases.history(service)
        applied = [each for each in history if each.number < live.release and each.verdict == "applied"]
        if not applied or not (target := applied[-1].target) or releases.has_same_processes(target, live):
            return None
        try:
            return releases.choose(service.name, history, live, applied[-1].number).target
        except CallError:
            return None

    def judge(self) -> None:
        for deploy in self._table.open_deploys():
            self._apply(deploy, deploys.Judge(is_ours=deploy.id == self._ours))

    def excuse_absence(self) -> None:
        for deploy in self._table.open_deploys():
            self._apply(deploy, deploys.WasAway())

    def adopt(self, plan: Plan) -> None:
        """At a fresh start, which has no earlier config to go back to."""
        for deploy in self._table.open_deploys():
            if deploy.of_reconfigure or {*deploy.names} & {*plan.names}:
                self._apply(deploy, deploys.Decide("instard was started with another config"))
        release = self._next_id()
        for name in {*plan.names, *plan.config}:
            service = self._table.get(name) or Service(name, clock.boot())
            if name in plan.names and (problem := plan.why_not(name)):
                log.warning("service %s stays as it was: %s", name, problem)
            elif name in plan.names:
                target = plan.target(name, service.live, release)
                if target:
                    self.releases.adopt(service, release, target)
                service.live = target
            live = service.live
            if live and live.cwd and not os.path.isdir(from_wire(live.cwd)):
                live.cwd = resolve_cwd(live.settings.cwd)
            targets.begin_afresh(service, clock.boot())
            self._table.save(service, wake=True)

    @property
    def is_planned(self) -> bool:
        return self._reservations.plan is not None

    def is_promised(self, names: list[str]) -> bool:
        """Whether this generation's deploy waits for one of them. Calls come first in a turn, and would starve it."""
        plan = self._reservations.plan
        return plan is not None and not set(plan.names).isdisjoint(names)

    def plan(self, plan: Plan) -> None:
        """This generation's deploy begins as soon as no other has its services."""
        self._reservations.plan = plan if plan.names else None

    def begin_planned(self) -> bool:
        plan = self._reservations.plan
        if plan is None or not self.is_free(plan.names):
            return False
        cause = Cause("reconfigure", next((attempt.user for attempt in self._store.history.pending()), "-"))
        deploy = self.begin(plan.names, lambda each, id: plan.target(each.name, each.live, id), cause)
        self._store.after_commit(functools.partial(self._on_begun, deploy.id))
        return True

    def _on_begun(self, id: int) -> None:
        self._reservations.plan, self._ours = None, id

    def _our_deploy(self) -> Deploy | None:
        return self._table.deploy(self._ours or 0)

    def is_deploying(self) -> bool:
        deploy = self._our_deploy()
        if deploy is None:
            return self.is_planned
        if deploy.verdict or {*self._table.due(0)} & {*deploy.names}:
            return True
        return not deploys.is_ready(deploy, self._table.named(deploy.names))

    def failure_so_far(self) -> str | None:
        deploy = self._our_deploy()
        return deploy.message if deploy and deploy.verdict == "rolled_back" else None

    async def failure(self) -> str:
        while not (message := self.failure_so_far()):
            await self._store.notifier.wait(topics.SERVICES)
        return message

    async def deployed(self) -> None:
        while self.is_deploying():
            await self._store.notifier.wait(topics.SERVICES)

    def commit(self) -> None:
        """Inside the transaction of the reconfigure's verdict."""
        if deploy := self._our_deploy():
            self._apply(deploy, deploys.Decide(None))
        self._ours = None

    async def calm(self) -> None:
        """After a reconfigure's verdict, this returns once the right instances serve."""
        while deadlines := [deploy.deadline for deploy in self._table.open_deploys() if deploy.of_reconfigure]:
            with trio.move_on_after(max(deadlines) - time.monotonic() + 1) as waiting:
                await self._store.notifier.wait(topics.SERVICES)
            if waiting.cancelled_caught:
                return
