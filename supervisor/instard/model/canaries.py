"""A canary's trial: it is counted from rest, gets its share for a time, answers what is open, and is judged."""

import math
from collections.abc import Mapping

from instar._units import format_duration
from instard.config.services import Canary
from instard.model.effects import Say
from instard.model.service import Count, Reading, Traffic, Trial
from instard.model.slots import Review

NO_REQUEST = "its canary got no request, so that proves nothing"
_LEAST_PATIENCE_SECONDS = 1.0


def judge(review: Review, readings: Mapping[str, Reading]) -> None:
    """`readings` are by the proxy's job."""
    service, trial = review.service, review.service.trial
    assert service.next and service.next.settings.canary
    canary, slots = service.next.settings.canary, service.serving(service.next)
    addresses = {slot.address for slot in slots}
    traffic = {
        f"{job} {address}": each
        for job, reading in readings.items()
        for address, each in reading.traffic.items()
        if address in addresses
    }
    if not traffic or (trial and trial.outcome):
        return
    if trial is None or traffic.keys() - trial.baseline.keys():
        _begin(review, canary, traffic)
        return
    seen, open = _since(trial, traffic), sum(each.open for each in traffic.values())
    patience = max(service.next.settings.drain_seconds, _LEAST_PATIENCE_SECONDS)
    if trial.closed is not None and (not open or not _unanswered(seen) or review.now >= trial.closed + patience):
        service.failure = why_it_fails(canary, seen, open=None)
        if service.failure:
            for slot in slots:
                slot.withdrawn = trial.closed  # It has had its drain.
        else:
            trial.outcome = _summary(*_tally(seen, 0)) if seen.requests else NO_REQUEST
        return
    service.failure = why_it_fails(canary, seen, open=open)
    if service.failure or trial.closed is not None or review.now < trial.began + canary.time:
        return
    if not any(each.is_down for each in traffic.values()):
        trial.closed = review.now
    elif review.now >= trial.began + canary.time + patience:  # The proxy has passed it over, so it has few errors.
        service.failure = "its canary takes no connection"


def _begin(review: Review, canary: Canary, traffic: Mapping[str, Traffic]) -> None:
    """Or begins again, as a proxy that was killed has taken its counts along, and the next counts from nothing."""
    service, trial = review.service, review.service.trial
    baseline = {key: trial.baseline.get(key, Count()) if trial else each.count for key, each in traffic.items()}
    service.trial = Trial(review.now, baseline)
    terms = f"{canary.share:.0%} of the requests for {format_duration(canary.time)}"
    review.effects.append(Say("info", f"service {service.name}: the new release gets {terms}", "canary"))


def _since(trial: Trial, traffic: Mapping[str, Traffic]) -> Count:
    def growth(field: str) -> int:
        return sum(getattr(each.count, field) - getattr(trial.baseline[key], field) for key, each in traffic.items())

    return Count(*map(growth, Count.__struct_fields__))


def _unanswered(seen: Count) -> int:
    """HAProxy counts a switch to a WebSocket with the interim answers."""
    return max(seen.requests - seen.answers - seen.interim, 0)


def _tally(seen: Count, open: int) -> tuple[int, int]:
    """The failed requests, and all that are decided. HAProxy's own count of broken answers misses some."""
    return seen.errors + max(seen.broken, _unanswered(seen) - open), max(seen.requests - open, seen.answers)


def _summary(failed: int, decided: int) -> str:
    return f"its canary failed {failed} of {decided} requests"


def why_it_fails(canary: Canary, seen: Count, *, open: int | None) -> str | None:
    """`open` requests may yet be answered. It is None in the end.

    Before that, it fails only if chance is no explanation: by three standard deviations, and two.
    """
    failed, decided = _tally(seen, open or 0)
    allowed = canary.max_errors * decided
    margin = 0 if open is None else 3 * math.sqrt(allowed) + 2
    if failed > allowed + margin:
        return f"{_summary(failed, decided)}, and max_errors is {canary.max_errors:g}"
    return None
