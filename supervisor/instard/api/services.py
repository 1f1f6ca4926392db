"""The methods about services."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import trio
from msgspec import Struct

from instar import messages as m
from instar.text import from_wire, printable
from instard.api.intake import Intake
from instard.errors import refusal
from instard.model import releases, targets
from instard.model.canaries import NO_REQUEST
from instard.model.releases import Cause, Release
from instard.model.service import Deploy, Service, Target
from instard.rpc.calls import Call, Wait
from instard.services.deploys import Deploys, key_result
from instard.services.plan import resolve_cwd
from instard.services.view import View
from instard.store import Store, topics

_DEPLOY = "roll"  # The key in a call's progress, as the first release spells it.
_Aim = Callable[[Service, Target, int], Target]  # From a service, its live target and a number for a new release.
_DeployRequest = m.ServicesRequest | m.RestartRequest | m.ScaleRequest


def _configured_cwd(service: Service, live: Target) -> str | None:
    return live.as_configured.cwd


class _Wish(Struct):
    method: str
    action: str
    names: list[str]
    aim: _Aim
    link: Callable[[Service, Target], str | None] = _configured_cwd  # The path to resolve before `aim` is asked.
    may_wait: bool = True


class ServiceMethods:
    def __init__(self, store: Store, deploys: Deploys, intake: Intake, view: View) -> None:
        self._store = store
        self._deploys = deploys
        self._intake = intake
        self._view = view

    def _find(self, name: str) -> Service:
        if service := self._store.services.get(name):
            return service
        hint = "`instar services` and `instar schedules` list them"
        if name[0].isdigit():
            hint = f"to end a job, use `instar cancel {name}`"
        elif self._store.schedules.get(name):
            hint = f"that is a schedule, which takes `instar start`, and `instar cancel {name}` for its job"
        elif ":" in name:
            hint = f"name the whole service, {name.partition(':')[0]}"
        raise refusal("NoSuchService", f"there is no service {name}; {hint}", name=name)

    def _describe(self, services: list[Service]) -> m.Services:
        return m.Services(list(map(self._view.describe, services)), time.monotonic())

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
            if not service.is_empty:
                return Wait(topics.SERVICES)
        return self._describe(services)

    def restart(self, call: Call, request: m.RestartRequest) -> m.Services | Wait:
        def aim(service: Service, live: Target, release: int) -> Target:
            return targets.restart(live, release, call.progress["cwds"][service.name])

        if request.all == bool(request.names):
            raise refusal("InvalidRequest", "give either the names of services, or all")
        names = request.names
        if request.all:
            names = [each.name for each in self._store.services.all() if each.live and not each.live.stopped_by]
            if not names and _DEPLOY not in call.progress:
                raise refusal("InvalidRequest", "no service is started; see `instar services`")
        return self._deploy(call, request, _Wish("RestartServices", "restart", names, aim))

    def start(self, call: Call, request: m.ServicesRequest) -> m.Services | Wait:
        def aim(service: Service, live: Target, release: int) -> Target:
            return targets.start(service, live, release, call.progress["cwds"][service.name])

        return self._deploy(call, request, _Wish("StartServices", "start", request.names, aim))

    def scale(self, call: Call, request: m.ScaleRequest) -> m.Services | Wait:
        def aim(service: Service, live: Target, release: int) -> Target:
            return targets.scale(service, live, request.instances)

        return self._deploy(call, request, _Wish("ScaleService", "scale", [request.name], aim))

    def rollback(self, call: Call, request: m.RollbackRequest) -> m.Services | Wait:
        def earlier(service: Service, live: Target) -> Target:
            target = releases.choose(service.name, self._deploys.releases.history(service), live, request.to).target
            assert target
            return target

        def aim(service: Service, live: Target, release: int) -> Target:
            target = earlier(service, live)
            if service.name in call.progress["absent"]:
                folder = printable(target.cwd or "")
                fix = "choose another release with --to"
                raise refusal("InvalidRequest", f"cannot roll {service.name} back: {folder} is gone; {fix}")
            return releases.go_back(live, target, release)

        wish = _Wish("RollbackServices", "rollback", request.names, aim, lambda each, live: earlier(each, live).cwd)
        wish.may_wait = request.to is not None  # After the deploy in progress, "previous" may be one further back.
        return self._deploy(call, request, wish)

    def abort(self, call: Call, request: m.AbortRequest) -> m.Services | Wait:
        progress, keys, caller = call.progress, self._store.keys, call.caller
        if _DEPLOY not in progress and (known := keys.find(caller.uid, "AbortDeploy", request.key, request)):
            progress[_DEPLOY] = int(known.split()[-1])
        if _DEPLOY not in progress:
            service = self._find(request.name)
            if not service.deploy:
                fix = f"to go back from the live release, use `instar rollback {service.name}`"
                raise refusal("WrongState", f"service {service.name} is not being deployed; {fix}", id=service.name)
            service.failure = service.failure or f"{caller.name} has aborted the deploy"
            self._store.services.save(service, wake=True)
            progress[_DEPLOY] = service.deploy
            keys.record(caller.uid, "AbortDeploy", request.key, request, key_result(service.deploy))
        deploy = self._known(progress[_DEPLOY])
        return self._describe(self._store.services.named(deploy.names)) if deploy.closed else Wait(topics.SERVICES)

    def list_releases(self, call: Call, request: m.ServiceRequest) -> m.Releases:
        service = self._find(request.name)
        history = self._deploys.releases.history(service)
        live = max((each.number for each in history if service.live and _is_in_force(each, service.live)), default=None)
        return m.Releases([_shown(each, is_live=each.number == live) for each in history])

    def _known(self, id: int) -> Deploy:
        if (deploy := self._store.services.deploy(id)) is None:
            raise refusal("Interrupted", "its outcome is no longer known; see `instar services`")
        return deploy

    def _deploy(self, call: Call, request: _DeployRequest, wish: _Wish) -> m.Services | Wait:
        progress, keys = call.progress, self._store.keys
        if _DEPLOY not in progress and (known := keys.find(call.caller.uid, wish.method, request.key, request)):
            progress[_DEPLOY] = int(known.split()[-1])
        if _DEPLOY not in progress:
            if waiting := self._begin(call, wish):
                return waiting
            keys.record(call.caller.uid, wish.method, request.key, request, key_result(progress[_DEPLOY]))
        deploy = self._known(progress[_DEPLOY])
        if not deploy.closed:
            return Wait(topics.SERVICES)
        if deploy.verdict != "applied":
            raise refusal("NotReady", f"rolled back: {deploy.message}")
        reply = self._describe(self._store.services.named(deploy.names))
        for service in reply.services:
            if any(
                each.number == deploy.id and each.message == NO_REQUEST
                for each in self._store.releases.of(service.name)
            ):
                service.warnings.append(NO_REQUEST)
        return reply

    def _begin(self, call: Call, wish: _Wish) -> Wait | None:
        self._intake.require_open()
        names, progress = sorted(set(wish.names)), call.progress
        services = list(map(self._find, names))
        if not self._deploys.is_free(names) or self._deploys.is_promised(names):
            if not wish.may_wait:
                name = next((each.name for each in services if each.deploy), names[0])
                fix = f"`instar abort {name}` goes back to the live release; or wait for the verdict"
                raise refusal("WrongState", f"service {name} is being deployed; {fix}", id=name)
            return Wait(topics.SERVICES)
        live = {service.name: service.live for service in services if service.live}
        for name in names:
            if name not in live:
                raise refusal("NoSuchService", f"service {name} is no longer in the config", name=name)
        links = {service.name: wish.link(service, live[service.name]) for service in services}
        if progress.get("links") != links or "absent" not in progress:
            return self._resolve(progress, links)
        cause = Cause(wish.action, call.caller.name)
        progress[_DEPLOY] = self._deploys.begin(names, lambda each, id: wish.aim(each, live[each.name], id), cause).id
        return None

    def _resolve(self, progress: dict[str, Any], links: Mapping[str, str | None]) -> Wait:
        """In a thread, as a path may be on a mount that hangs."""

        def look() -> dict[str, object]:
            cwds = {name: resolve_cwd(link) for name, link in links.items()}
            absent = [name for name, link in links.items() if link and not os.path.isdir(from_wire(link))]
            return {"cwds": cwds, "absent": absent, "links": links}

        async def resolve() -> None:
            progress.update(await trio.to_thread.run_sync(look))
            self._store.notifier.notify(id(progress))

        self._store.after_commit(lambda: trio.lowlevel.spawn_system_task(resolve))
        return Wait(id(progress))


def _is_in_force(release: Release, live: Target) -> bool:
    return release.verdict == "applied" and release.target is not None and release.target.release == live.release


def _shown(release: Release, *, is_live: bool) -> m.ServiceRelease:
    shown = m.ServiceRelease(release.number, release.user, release.action, release.changes, release.verdict, is_live)
    shown.at, shown.cwd, shown.message = release.at, release.cwd, release.message
    return shown
