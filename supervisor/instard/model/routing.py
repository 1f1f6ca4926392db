"""Which instances get requests, and when a drain has ended."""

import math
from collections.abc import Mapping

from instard.model import canaries, proxies
from instard.model.service import Reading, Service
from instard.model.slots import Review

FULL_WEIGHT = 256  # HAProxy's highest.


def is_on_trial(service: Service) -> bool:
    if not service.wants_canary or service.failure:
        return False
    return service.next is not None and service.has_instances(service.next)


def routes(service: Service) -> dict[str, int]:
    """The weight of each address. Until its verdict, a new release gets only a canary's share, unless it is alone.

    Before and after that share its weight is 0, so that its counts stand still when they are read.
    """
    old = [slot.address for slot in service.serving(service.live) if slot.address]
    new = [slot.address for slot in service.serving(service.next) if slot.address]
    if old and new and service.next and service.next.settings.canary and is_on_trial(service):
        old_weight, new_weights = weights(service.next.settings.canary.share, len(old), len(new))
        if service.trial is None or service.trial.closed is not None:
            old_weight, new_weights = FULL_WEIGHT, [0] * len(new)
        return dict.fromkeys(old, old_weight) | dict(zip(new, new_weights, strict=True))
    return dict.fromkeys(old or new or _to_the_last(service), FULL_WEIGHT)


def _to_the_last(service: Service) -> list[str]:
    """When no proxy stays, the instances outlast those that leave, which must still see their clients off."""
    shapes = [target.shape for target in (service.live, service.next) if target]
    if any(proxy.shape in shapes and not proxy.retiring for proxy in service.proxies):
        return []
    up = [slot for slot in service.slots if slot.settled and slot.is_up and not slot.is_suspended]
    proven = [slot for slot in up if not slot.deploy] or up
    return [slot.address for slot in proven if slot.address and slot.withdrawn is None]


def weights(share: float, old: int, new: int) -> tuple[int, list[int]]:
    """The weight of each old instance, and those of the new ones, which together get no more than `share`."""
    odds = share / (1 - share)
    budget = math.floor(FULL_WEIGHT * old * odds)
    if budget > FULL_WEIGHT * new:
        return math.ceil(FULL_WEIGHT * new / odds / old), [FULL_WEIGHT] * new
    each, rest = divmod(budget, new)
    return FULL_WEIGHT, [each + (index < rest) for index in range(new)]


def is_in_motion(service: Service) -> bool:
    """Whether something waits for the next reading."""
    return is_on_trial(service) or is_urgent(service)


def is_urgent(service: Service) -> bool:
    is_draining = any(slot.retiring and slot.address and not slot.is_drained for slot in service.slots)
    return is_draining or any(each.retiring or not each.is_up for each in service.proxies)


def observe(review: Review, readings: Mapping[str, Reading]) -> None:
    """`readings` are by the proxy's job. They may be older than the service, so each says what it has been told."""
    service = review.service
    running = [proxy for proxy in service.proxies if proxy.job]
    for proxy in running:
        if reading := readings.get(proxy.job or ""):
            proxies.fire(review, proxy, proxies.Answered(reading.is_withdrawn, reading.connections, reading.requests))
    # One that has never been steered knows no instance. One that hangs is being killed.
    if any(proxy.is_up and proxy.job not in readings for proxy in running):
        return
    for slot in service.slots:
        if slot.retiring and slot.address:
            traffic = [each.traffic[slot.address] for each in readings.values() if slot.address in each.traffic]
            if not any(each.weight for each in traffic):
                slot.withdrawn = slot.withdrawn or review.now
                slot.is_drained = not any(each.open for each in traffic)
    if is_on_trial(service):
        canaries.judge(review, readings)
