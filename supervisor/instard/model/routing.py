"""Which instances get requests, and what the proxies' counts decide: the end of a drain, and a canary's verdict."""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct

from instar._units import format_duration
from instard.config.services import Canary
from instard.model import proxies
from instard.model.effects import Say
from instard.model.service import Count, Service, Trial
from instard.model.slots import Review

FULL_WEIGHT = 256  # HAProxy's highest.


class Traffic(Struct, frozen=True):
    """Between a proxy and an address. Its count may go back to earlier instances."""

    weight: int  # 0 if it gets no requests.
    open: int
    count: Count


class Reading(Struct, frozen=True):
    """What a proxy says once it has been steered."""

    is_withdrawn: bool
    connections: int
    requests: int
    traffic: Mapping[str, Traffic]  # By address.


def is_on_trial(service: Service) -> bool:
    if not service.wants_canary or service.failure:
        return False
    return service.next is not None and service.has_instances(service.next)


def routes(service: Service) -> dict[str, int]:
    """The weight of each address. Until its verdict, a new release gets only a canary's share, unless it is alone."""
    old = [slot.address for slot in service.serving(service.live) if slot.address]
    new = [slot.address for slot in service.serving(service.next) if slot.address]
    if old and new and service.next and service.next.settings.canary and is_on_trial(service):
        old_weight, new_weights = weights(service.next.settings.canary.share, len(old), len(new))
        return dict.fromkeys(old, old_weight) | {
            each: weight for each, weight in zip(new, new_weights, strict=True) if weight
        }
    return dict.fromkeys(old or new or _to_the_last(service), FULL_WEIGHT)


def _to_the_last(service: Service) -> list[str]:
    """When no proxy stays, the instances outlast those that leave, which must still see their clients off."""
    shapes = [target.shape for target in (service.live, service.next) if target]
    if any(proxy.shape in shapes and not proxy.retiring for proxy in service.proxies):
        return []
    up = [slot for slot in service.slots if slot.settled and slot.is_up and not slot.is_suspended]
    return [slot.address for slot in up if slot.address and slot.withdrawn is None]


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
    is_draining = any(slot.retiring and slot.address and not slot.is_drained for slot in service.slots)
    return is_draining or is_on_trial(service) or any(each.retiring or not each.is_up for each in service.proxies)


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
    if service.next and service.next.settings.canary and is_on_trial(service):
        _judge(review, service.next.settings.canary, readings)


def _judge(review: Review, canary: Canary, readings: Mapping[str, Reading]) -> None:
    service = review.service
    new = {slot.address for slot in service.serving(service.next)} & routes(service).keys()
    counts = {
        f"{job} {address}": traffic.count
        for job, reading in readings.items()
        for address, traffic in reading.traffic.items()
        if address in new and traffic.weight
    }
    trial = service.trial
    if not counts or (trial and trial.outcome and trial.baseline.keys() != counts.keys()):
        return
    if trial is None or trial.baseline.keys() != counts.keys():  # A proxy that was killed took its counts along.
        service.trial = Trial(review.now, counts)
        terms = f"{canary.share:.0%} of the requests for {format_duration(canary.time)}"
        review.effects.append(Say("info", f"service {service.name}: the new release gets {terms}", "canary"))
        return
    seen = _since(trial.baseline.values(), counts.values())
    is_over = review.now >= trial.began + canary.time and not trial.outcome
    if failure := why_it_fails(canary, seen, is_over=is_over):
        service.failure = failure
    elif is_over:
        trial.outcome = f"its canary failed {seen.errors} of {seen.answers} requests"
        if not seen.requests:
            trial.outcome = "its canary got no request, so that proves nothing"


def _since(before: Iterable[Count], after: Iterable[Count]) -> Count:
    signed = [(-1, count) for count in before] + [(1, count) for count in after]
    return Count(*(sum(sign * getattr(count, field) for sign, count in signed) for field in Count.__struct_fields__))


def why_it_fails(canary: Canary, seen: Count, *, is_over: bool) -> str | None:
    """Before its time is over, it fails only if chance is no explanation: by three standard deviations, and two."""
    allowed = canary.max_errors * seen.answers
    margin = 0 if is_over else 3 * math.sqrt(allowed) + 2
    if seen.errors > allowed + margin:
        return f"its canary failed {seen.errors} of {seen.answers} requests, and max_errors is {canary.max_errors:g}"
    if is_over and seen.answers < seen.requests / 2 and seen.requests - seen.answers > 2:
        return f"its canary answered only {seen.answers} of {seen.requests} requests"
    return None
