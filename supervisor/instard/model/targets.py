"""Moves a service's slots towards its targets, and says what each command makes of a target."""

import msgspec

from instard.config.services import why_not_several
from instard.errors import refusal
from instard.model import proxies
from instard.model.effects import Say
from instard.model.service import Service, Slot, Target
from instard.model.slot_events import Ended, Runs, Spawn, Surroundings, Unwanted
from instard.model.slots import Review

_Wanted = dict[tuple[int, int], Target]  # By release and index.


def review(service: Service, now: float, surroundings: Surroundings) -> Review:
    """Changes `service`."""
    this = Review(service, now, surroundings)
    service.waits_for = None
    if service.next and not service.cleared:
        service.cleared = _may_begin(this, service.next)
    wanted = _wanted(this)
    for slot in list(service.slots):
        _review_slot(this, slot, wanted.get((slot.release, slot.index)))
    taken = {(slot.release, slot.index) for slot in service.slots}
    for (release, index), target in wanted.items():
        if (release, index) not in taken:
            service.slots.append(Slot(release, index, deploy=service.deploy if target is service.next else None))
    if surroundings.may_start and surroundings.halt_grace is None:
        _start_due(this, wanted)
    proxies.review(this)
    _tell_readiness(this)
    return this


def _tell_readiness(review: Review) -> None:
    service = review.service
    if service.deploy:
        return
    is_wanted = bool(service.live and service.live.wanted) and review.surroundings.halt_grace is None
    is_ready = is_wanted and service.is_ready
    if is_ready == service.was_ready or (not is_wanted and not service.is_empty):
        return
    service.was_ready = is_ready
    what = "ready" if is_ready else "not_ready" if is_wanted else "stopped"
    review.effects.append(Say("debug", f"service {service.name} is {what.replace('_', ' ')}", what))


def _wanted(review: Review) -> _Wanted:
    service, surroundings = review.service, review.surroundings
    if surroundings.halt_grace is not None:
        if surroundings.needed_by is None:
            return {}
        service.waits_for = surroundings.needed_by
    live, next = service.live, service.next
    if live and next and next.release != live.release and service.cleared and not next.settings.overlaps:
        live = None  # It makes way first.
    targets = [target for target in (live, next) if target]
    return {(target.release, index): target for target in targets for index in range(target.wanted)}


def _review_slot(review: Review, slot: Slot, target: Target | None) -> None:
    service = review.service
    record = review.surroundings.jobs.get(slot.job) if slot.job else None
    if target is None and slot.status is not None and service.deploy and service.target_of(slot):
        return  # It has ended for good, so a rollback must not run it again.
    if target is None or slot.retiring:
        review.fire(slot, target, Unwanted(record))
    elif record and not record.is_finished:
        review.fire(slot, target, Runs(record))
    elif slot.job:
        review.fire(slot, target, Ended(record))


def _may_begin(review: Review, target: Target) -> bool:
    for name in target.settings.after:
        if name in review.surroundings.unready:
            review.service.waits_for = review.service.waits_for or name  # What `next` waits for is asked first.
            return False
    return True


def _start_due(review: Review, wanted: _Wanted) -> None:
    service = review.service
    running = {slot.release for slot in service.slots if slot.job}
    for slot in service.slots:
        target = wanted.get((slot.release, slot.index))
        if slot.job or slot.status is not None or target is None:
            continue
        if review.now < slot.retry_at:
            review.wake_by(slot.retry_at)
            continue
        is_turn = service.cleared if slot.deploy else bool(slot.last) or _may_begin(review, target)
        if is_turn and (target.settings.overlaps or running <= {slot.release}):
            review.effects.append(Spawn(slot, target))
            running.add(slot.release)


def stop(service: Service, user: str) -> None:
    is_deploying = service.next is not None and service.next.wanted > 0
    for target in (service.live, service.next):
        if target:
            target.stopped_by = target.stopped_by or user
    if is_deploying:  # Or a release that was never proved would become live.
        service.failure = f"{user} has stopped it"


def restart(live: Target, release: int, cwd: str | None) -> Target:
    """It has the settings of the config, also after a rollback."""
    return Target(release, live.as_configured, cwd, live.count)


def start(service: Service, live: Target, release: int, cwd: str | None) -> Target:
    """A service that is not stopped keeps its release, and each instance that is not ready gets another try."""
    if live.stopped_by and live.holds_against(cwd):
        return Target(release, live.settings, live.cwd, live.count, configured=live.configured, left=live.left)
    if live.stopped_by:
        return restart(live, release, cwd)
    failed = [slot for slot in service.slots if slot.status is not None and not slot.is_ready]
    is_down = bool(failed) and all(slot in failed or slot.retiring for slot in service.slots)
    service.slots = [slot for slot in service.slots if slot.job or slot.is_ready]
    if is_down:  # A rollback returns to a service that is stopped.
        service.live = msgspec.structs.replace(live, stopped_by="a start that failed")
    else:
        service.slots += (Slot(slot.release, slot.index, revived=True) for slot in failed)
    for slot in service.slots:
        slot.deploy = None if slot.is_ready or slot.retiring else release
    return live


def scale(service: Service, live: Target, count: int) -> Target:
    why = why_not_several(live.settings) if count > 1 else None
    if why:
        raise refusal("InvalidRequest", f"cannot scale {service.name}: {why}")
    return msgspec.structs.replace(live, count=count)


def begin_afresh(service: Service, boot: str) -> None:
    """At a start of instard, all gets another try but a one-off that has succeeded in this boot."""
    has_rebooted = service.boot != boot
    keeps_success = not has_rebooted and not (service.live and service.live.settings.essential)
    service.slots = [slot for slot in service.slots if slot.job or (keeps_success and slot.status == 0)]
    service.proxies = [proxy for proxy in service.proxies if proxy.job]
    if has_rebooted:
        for slot in service.slots:
            slot.retiring = True  # Its job is lost, which is no failure of the service's.
        for proxy in service.proxies:
            proxy.retiring = True
        if service.live:
            service.live.watched_until = None
    service.boot = boot
