"""The methods about services."""

import time
from collections.abc import Callable
from typing import Any

import trio

from instar import messages as m
from instard.api.intake import Intake
from instard.errors import refusal
from instard.model import targets
from instard.model.service import Service, Target
from instard.rpc.calls import Call, Wait
from instard.services.deploys import Deploys, key_result
from instard.services.plan import resolve_cwd
from instard.services.view import describe
from instard.store import Store, topics

_DEPLOY = "roll"  # The key in a call's progress, as the first release spells it.
_Aim = Callable[[Service, Target, int], Target]  # From a service, its live target and a number for a new release.


class ServiceMethods:
    def __init__(self, store: Store, deploys: Deploys, intake: Intake) -> None:
        self._store = store
        self._deploys = deploys
        self._intake = intake

    def _find(self, name: str) -> Service:
        if service := self._store.services.get(name):
            return service
        hint = "`instar services` lists them"
        if name[0].isdigit():
            hint = f"to end a job, use `instar cancel {name}`"
        elif ":" in name:
            hint = f"name the whole service, {name.partition(':')[0]}"
        raise refusal("NoSuchService", f"there is no service {name}; {hint}", name=name)

    def _describe(self, services: list[Service]) -> m.Services:
        return m.Services([describe(service, self._store.jobs) for service in services], time.monotonic())

    def list_services(self, call: Call, request: m.ListServicesRequest) -> m.Services:
        return self._describe(list(map(self._find, request.names)) or self._store.services.all())

    def stop(self, call: Call, request: m.ServicesRequest) -> m.Services | Wait:
        if not call.progress:
            for service in map(self._find, request.names):
                targets.stop(service, call.caller.name)
                self._store.services.save(service, wake=True)
            call.progress["recorded"] = True
        services = self._store.services.named(request.names)
        for service in services:
            if service.newest and not service.newest.stopped_by:
                raise refusal("Interrupted", f"service {service.name} was started again meanwhile")
            if service.slots:
                return Wait(topics.SERVICES)
        return self._describe(services)

    def restart(self, call: Call, request: m.ServicesRequest) -> m.Services | Wait:
        def aim(service: Service, live: Target, release: int) -> Target:
            return targets.restart(live, release, call.progress["cwds"][service.name])

        return self._deploy(call, "RestartServices", request, aim)

    def start(self, call: Call, request: m.ServicesRequest) -> m.Services | Wait:
        def aim(service: Service, live: Target, release: int) -> Target:
            return targets.start(service, live, release, call.progress["cwds"][service.name])

        return self._deploy(call, "StartServices", request, aim)

    def scale(self, call: Call, request: m.ScaleRequest) -> m.Services | Wait:
        def aim(service: Service, live: Target, release: int) -> Target:
            return targets.scale(service, live, request.instances)

        return self._deploy(call, "ScaleService", request, aim)

    def _deploy(
        self, call: Call, method: str, request: m.ServicesRequest | m.ScaleRequest, aim: _Aim
    ) -> m.Services | Wait:
        progress, keys = call.progress, self._store.keys
        names = [request.name] if isinstance(request, m.ScaleRequest) else sorted(set(request.names))
        if _DEPLOY not in progress and (known := keys.find(call.caller.uid, method, request.key, request)):
            progress[_DEPLOY] = int(known.split()[-1])
        if _DEPLOY not in progress:
            if waiting := self._begin(progress, names, aim):
                return waiting
            keys.record(call.caller.uid, method, request.key, request, key_result(progress[_DEPLOY]))
        deploy = self._store.services.deploy(progress[_DEPLOY])
        if deploy is None:
            raise refusal("Interrupted", "its outcome is no longer known; see `instar services`")
        if not deploy.closed:
            return Wait(topics.SERVICES)
        if deploy.verdict != "applied":
            raise refusal("NotReady", f"rolled back: {deploy.message}")
        return self._describe(self._store.services.named(names))

    def _begin(self, progress: dict[str, Any], names: list[str], aim: _Aim) -> Wait | None:
        self._intake.require_open()
        services = list(map(self._find, names))
        if not self._deploys.is_free(names) or self._deploys.is_promised(names):
            return Wait(topics.SERVICES)
        live = {service.name: service.live for service in services if service.live}
        for name in names:
            if name not in live:
                raise refusal("NoSuchService", f"service {name} is no longer in the config", name=name)
        if progress.get("links") != {name: target.settings.cwd for name, target in live.items()}:
            return self._resolve(progress, live)
        deploy = self._deploys.begin(names, lambda each, id: aim(each, live[each.name], id), of_reconfigure=False)
        progress[_DEPLOY] = deploy.id
        return None

    def _resolve(self, progress: dict[str, Any], live: dict[str, Target]) -> Wait:
        """In a thread, as a path may be on a mount that hangs."""

        def cwds() -> dict[str, str | None]:
            return {name: resolve_cwd(target.settings) for name, target in live.items()}

        async def resolve() -> None:
            found = await trio.to_thread.run_sync(cwds)
            progress.update(cwds=found, links={name: target.settings.cwd for name, target in live.items()})
            self._store.notifier.notify(id(progress))

        self._store.after_commit(lambda: trio.lowlevel.spawn_system_task(resolve))
        return Wait(id(progress))
