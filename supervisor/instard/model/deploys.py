"""The table that moves a deploy. Its verdict keeps or drops each `next` target, and the slots then follow."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from instard.model.clock import Now
from instard.model.effects import Change, Effect, Say
from instard.model.service import Deploy, Service, Target
from instard.model.table import Cell, Table

_SLACK_SECONDS = 15.0
_RETIRE_SECONDS = 10.0  # The caller does not wait out a long grace of the instances that were replaced.


class Judge(Struct, frozen=True):
    """No slot is waiting for a review. `is_ours` says that this generation's probation began the deploy."""

    is_ours: bool = False


class Decide(Struct, frozen=True):
    """A verdict from outside: a reconfigure's, or a fresh start's."""

    failure: str | None


class WasAway(Struct, frozen=True):
    """A deadline that passed while the daemon or the keeper was away says nothing about the instances."""


class Decided(Change, frozen=True):
    """The services have changed, and the verdict counts."""


class Phase(StrEnum):
    OPEN = "open"
    APPLIED = "applied"
    ROLLED_BACK = "rolled_back"
    CLOSED = "closed"  # The right instances serve, so the caller can be told.


def phase_of(deploy: Deploy) -> Phase:
    if deploy.closed:
        return Phase.CLOSED
    return Phase(deploy.verdict) if deploy.verdict else Phase.OPEN


class _Transition(Struct):
    deploy: Deploy
    services: Sequence[Service]
    now: Now
    hook_seconds: float
    effects: list[Effect] = []


def handle(deploy: Deploy, services: Sequence[Service], event: object, now: Now, hook_seconds: float) -> list[Effect]:
    """Changes `deploy`, and with `Decided` its `services`."""
    transition = _Transition(deploy, services, now, hook_seconds)
    TABLE.fire(deploy, event, transition)
    return transition.effects


def begin(id: int, services: Sequence[Service], aims: Mapping[str, Target | None], now: Now, hooks: float) -> Deploy:
    """`hooks` is how many seconds the hooks of one instance may take."""
    for service in services:
        service.next, service.deploy = aims[service.name], id
        service.cleared, service.failure, service.trial = False, None, None
    return Deploy(id, [service.name for service in services], now.boot, now.mono + _patience(services, hooks))


def _patience(services: Sequence[Service], hook_seconds: float) -> float:
    seconds = _SLACK_SECONDS
    for service in services:
        for target in (service.live, service.next):
            if target:
                seconds += target.settings.grace + target.settings.ready_timeout + target.settings.settle + hook_seconds
                seconds += target.settings.drain_seconds if target.settings.proxy else 0
                seconds += 2 * target.settings.canary.time if target.settings.canary else 0  # It may begin anew.
    return seconds


def is_ready(deploy: Deploy, services: Sequence[Service]) -> bool:
    for service in services:
        if service.failure or service.awaits_canary:
            return False
        if service.next and not (service.has_proxy(service.next) and service.has_deployed(service.next)):
            return False
    return True


def _judge(transition: _Transition, event: Judge) -> None:
    deploy, services = transition.deploy, transition.services
    failed = [service for service in services if service.failure]
    if deploy.of_reconfigure and not event.is_ours:
        _decide(transition, Decide("its reconfigure was rolled back"))
    elif deploy.boot != transition.now.boot:
        _decide(transition, Decide("the machine restarted"))
    elif failed:
        _decide(transition, Decide(f"service {failed[0].name}: {failed[0].failure}"))
    elif is_ready(deploy, services):
        if not deploy.of_reconfigure:  # That one waits for the verdict on its reconfigure.
            _decide(transition, Decide(None))
    elif transition.now.mono >= deploy.deadline:
        late = " and ".join(_named(service) for service in services if service.next and not service.is_ready)
        _decide(transition, Decide(f"service {late} did not get ready in time"))


def _named(service: Service) -> str:
    return f"{service.name}, which waits for {service.waits_for}," if service.waits_for else service.name


def _decide(transition: _Transition, event: Decide) -> None:
    deploy, services = transition.deploy, transition.services
    deploy.verdict = "rolled_back" if event.failure else "applied"
    deploy.message = event.failure or ""
    patience = _patience(services, transition.hook_seconds) if event.failure else _RETIRE_SECONDS
    deploy.deadline = transition.now.mono + patience
    for service in services:
        if not event.failure:
            _keep_next(service, transition.now.mono)
        for slot in service.slots:  # A slot that keeps the mark is one that the rollback stops.
            if service.live and slot.release == service.live.release and slot.index < service.live.wanted:
                slot.deploy = None
        service.next = service.deploy = service.failure = service.trial = None
    transition.effects.append(Decided())
    transition.effects.append(Say("info", f"services {', '.join(deploy.names)}: {deploy.verdict.replace('_', ' ')}"))


def _keep_next(service: Service, now: float) -> None:
    live, next = service.live, service.next
    if live and next and next.settings.watch:
        if live.release == next.release:
            next.watched_until, next.relapse = live.watched_until, live.relapse
        elif next.wanted and not next.is_proven:
            next.watched_until = now + next.settings.watch
    elif next:
        next.watched_until = next.relapse = None
    service.live = next


def _extend(transition: _Transition, event: WasAway) -> None:
    deploy, now = transition.deploy, transition.now.mono
    if deploy.deadline <= now:
        deploy.deadline = now + _patience(transition.services, transition.hook_seconds)


def _close(transition: _Transition, event: Judge) -> None:
    deploy, services, now = transition.deploy, transition.services, transition.now
    is_calm = all(_is_calm(service, deploy) for service in services)
    deploy.closed = is_calm or deploy.boot != now.boot or now.mono >= deploy.deadline
    down = ", ".join(service.name for service in services if not service.deploy and not service.is_ready)
    if deploy.closed and deploy.verdict != "applied" and down:
        deploy.message += f"\nnot ready on the earlier release either: {down}"
        transition.effects.append(Say("error", f"after a rollback, these services are not ready: {down}"))


def _is_calm(service: Service, deploy: Deploy) -> bool:
    if service.deploy:  # A later deploy has it now.
        return True
    live, slots = service.live, service.slots
    wanted = {(live.release, index) for index in range(live.wanted)} if live else set()
    if {(slot.release, slot.index) for slot in slots} != wanted or any(slot.retiring for slot in slots):
        return False
    if any(proxy.retiring or proxy.shape != (live and live.shape) for proxy in service.proxies):
        return False
    return deploy.verdict == "applied" or all(slot.settled or slot.last or slot.lacks for slot in slots)


TABLE = Table(
    phase_of,
    {
        Phase.OPEN: {
            Judge: Cell(_judge, Phase.APPLIED, Phase.ROLLED_BACK),
            Decide: Cell(_decide, Phase.APPLIED, Phase.ROLLED_BACK),
            WasAway: Cell(_extend),
        },
        Phase.APPLIED: {Judge: Cell(_close, Phase.CLOSED)},
        Phase.ROLLED_BACK: {Judge: Cell(_close, Phase.CLOSED)},
        Phase.CLOSED: {},
    },
)
