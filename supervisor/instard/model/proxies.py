"""The table that moves a service's proxy. There are two only while a deploy changes its shape.

A proxy starts with no instance to give requests to, and holds those that come until it has been steered.
"""

from enum import StrEnum

from msgspec import Struct

from instard.model.effects import Say, Tell
from instard.model.events import AskStop
from instard.model.job import Record
from instard.model.service import Proxy, Target
from instard.model.slot_events import Ended, Lacks, QuoteOutput, Spawned, SpawnProxy, Unwanted
from instard.model.slots import Review
from instard.model.table import Cell, Row, Table

_LASTS_SECONDS = 1.0
_FREE_TRIES = 2  # So many in a row that do not last are started again at once.
_MAX_BACKOFF_SECONDS = 5.0
_GRACE_SECONDS = 1.0
_IDLE_SECONDS = 1.0  # How long the last proxy waits for kept-alive clients. One that has an heir waits its drain.


class Answered(Struct, frozen=True):
    """It has been steered."""

    is_withdrawn: bool  # It has been told to accept no more.
    connections: int
    requests: int


class Hung(Struct, frozen=True):
    """It cannot be steered."""

    why: str


class Phase(StrEnum):
    WAITING = "waiting"  # For the instances of a new release, an address, or its next try.
    STARTING = "starting"
    SERVING = "serving"
    RETIRING = "retiring"
    GONE = "gone"


class Transition(Struct):
    review: Review
    proxy: Proxy


def phase_of(transition: Transition) -> Phase:
    proxy = transition.proxy
    if not any(each is proxy for each in transition.review.service.proxies):
        return Phase.GONE
    if proxy.retiring:
        return Phase.RETIRING
    if proxy.job:
        return Phase.SERVING if proxy.is_up else Phase.STARTING
    return Phase.WAITING


def fire(review: Review, proxy: Proxy, event: object) -> bool:
    transition = Transition(review, proxy)
    return TABLE.fire(transition, event, transition)


def review(this: Review) -> None:
    """Moves the proxies towards the targets. The slots have been reviewed."""
    service, surroundings = this.service, this.surroundings
    is_halting = surroundings.halt_grace is not None and surroundings.needed_by is None
    targets = [] if is_halting else [target for target in (service.live, service.next) if target and target.shape]
    for shape in (target.shape for target in targets):
        if shape and not any(each.shape == shape and not each.retiring for each in service.proxies):
            service.proxies.append(Proxy(shape))
    for proxy in list(service.proxies):
        record = surroundings.jobs.get(proxy.job) if proxy.job else None
        target = next((target for target in targets if target.shape == proxy.shape), None)
        if target is None or proxy.retiring:
            fire(this, proxy, Unwanted(record))
            continue
        proxy.drain = target.settings.drain_seconds
        if proxy.job and (record is None or record.is_finished):
            fire(this, proxy, Ended(record))
        if not proxy.job and surroundings.may_start and surroundings.halt_grace is None:
            _start_if_due(this, proxy, target)


def _start_if_due(review: Review, proxy: Proxy, target: Target) -> None:
    """A new shape waits for its instances, as it would take connections from whoever serves that socket now."""
    service = review.service
    if review.now < proxy.retry_at:
        review.wake_by(proxy.retry_at)
    elif target is service.live or (service.has_deployed(target) and not service.awaits_canary):
        review.effects.append(SpawnProxy(proxy, target))


def _spawned(transition: Transition, event: Spawned) -> None:
    transition.proxy.job = event.job


def _lacks(transition: Transition, event: Lacks) -> None:
    transition.proxy.problem = event.what
    transition.review.wake_by(transition.review.now + 1)


def _answered(transition: Transition, event: Answered) -> None:
    transition.proxy.is_up, transition.proxy.problem = True, None


def _hung(transition: Transition, event: Hung) -> None:
    proxy, review = transition.proxy, transition.review
    proxy.is_up = False
    review.effects.append(Tell(proxy.job or "", AskStop("failed", f"it cannot be steered: {event.why}", 0)))


def _ended(transition: Transition, event: Ended) -> None:
    proxy, review, service = transition.proxy, transition.review, transition.review.service
    proxy.job, proxy.is_up = None, False
    if event.record is None:
        return
    job, run = event.record.job, event.record.run
    has_lasted = run.exit and run.started and not run.failure and run.exit.mono - run.started >= _LASTS_SECONDS
    proxy.failures = 1 if has_lasted else proxy.failures + 1
    if proxy.failures > _FREE_TRIES:
        proxy.retry_at = review.now + min(0.1 * 2 ** min(proxy.failures - _FREE_TRIES, 10), _MAX_BACKOFF_SECONDS)
    proxy.problem = f"its proxy (job {job.id}) {job.state}: {job.reason}"
    is_new = service.next and service.next.shape == proxy.shape != (service.live and service.live.shape)
    if is_new and proxy.failures > _FREE_TRIES and service.failure is None:
        service.failure = proxy.problem
        review.effects.append(QuoteOutput(job.id))
    review.effects.append(Say("warning", f"service {service.name}: {proxy.problem}; starting it again", "proxy_ended"))


def _retire(transition: Transition, event: Unwanted) -> None:
    proxy, review, record = transition.proxy, transition.review, event.record
    if record is None or record.is_finished:
        review.service.proxies = [each for each in review.service.proxies if each is not proxy]
        return
    proxy.retiring = True
    if not record.is_ending and not _is_draining(review, proxy, record):
        review.effects.append(Tell(record.job.id, AskStop("cancelled", "no longer needed", _GRACE_SECONDS)))


def _has_heir(review: Review) -> bool:
    return any(not each.retiring for each in review.service.proxies)


def _is_draining(review: Review, proxy: Proxy, record: Record) -> bool:
    can_be_answered = _has_heir(review) or any(slot.address for slot in review.service.slots)
    if proxy.is_drained or record.job.state != "running" or not can_be_answered:
        return False
    return review.has_time_to_drain(proxy.withdrawn, proxy.drain)


def _answered_on_its_way_out(transition: Transition, event: Answered) -> None:
    proxy, now = transition.proxy, transition.review.now
    if event.is_withdrawn:
        proxy.withdrawn = proxy.withdrawn or now
        is_idle = not event.requests and now >= proxy.withdrawn + _IDLE_SECONDS
        proxy.is_drained = not event.connections or (is_idle and not _has_heir(transition.review))


_WITH_A_JOB: Row = {
    Ended: Cell(_ended, Phase.WAITING),
    Unwanted: Cell(_retire, Phase.RETIRING, Phase.GONE),
}

TABLE = Table(
    phase_of,
    {
        Phase.WAITING: {
            Spawned: Cell(_spawned, Phase.STARTING),
            Lacks: Cell(_lacks),
            Unwanted: Cell(_retire, Phase.GONE),
        },
        Phase.STARTING: {**_WITH_A_JOB, Answered: Cell(_answered, Phase.SERVING), Hung: Cell(_hung)},
        Phase.SERVING: {**_WITH_A_JOB, Hung: Cell(_hung, Phase.STARTING)},
        Phase.RETIRING: {
            Answered: Cell(_answered_on_its_way_out),
            Hung: Cell(_hung),
            Unwanted: Cell(_retire, Phase.GONE),
        },
        Phase.GONE: {},
    },
)
