"""Every cell of the table of a service's proxies, every arrow, and which proxies a review wants, in virtual time."""

import copy

import pytest
from msgspec.structs import replace

from instar.messages import Job, Limits, Usage
from instard.config.services import Canary
from instard.config.services import Service as Settings
from instard.model import proxies
from instard.model import slot_events as on
from instard.model.effects import Say, Tell
from instard.model.events import AskStop
from instard.model.job import Exit, Record, Run, Stop
from instard.model.proxies import TABLE, Answered, Hung, Transition, phase_of
from instard.model.proxies import Phase as P
from instard.model.service import Proxy, Service, Slot, Target, Trial
from instard.model.slots import Review

NOW = 100.0
LIVE = Target(1, Settings(["a"], listen=[":80"], proxy="http", drain=7), None, 1)
SAME_SHAPE = replace(LIVE, release=2)
NEW_SHAPE = Target(2, Settings(["a"], listen=[":81"], proxy="http"), None, 1)
PROXIES = {
    P.WAITING: {},
    P.STARTING: {"job": "1"},
    P.SERVING: {"job": "1", "is_up": True},
    P.RETIRING: {"job": "1", "is_up": True, "retiring": True},
}


def job(state="running", ran=None):
    made = Job("1", "web:proxy", "ann", 1, state, [], {}, 0, Limits(), Usage(), reason="why")
    made.finished_at = None if ran is None else 1
    return Record(made, Run(launched=True, started=50.0, exit=None if ran is None else Exit(0, 1, 50.0 + ran)))


def serving(release):
    return Slot(release, 0, job="9", is_up=True, settled=True, address=f"127.0.0.1:6100{release}")


def proxy_in(phase, target=LIVE, **fields):
    return Proxy(target.shape, 30, **PROXIES[phase] | fields)


UNWANTED, CRASHED = on.Unwanted(job()), on.Ended(job("failed", 0.5))
PROBLEM = "its proxy (job 1) failed: why"
CASES = []


def case(phase, event, leads_to=None, asks=(), *, wake=None, given=None, of=None, halt=None, failure=None, **fields):
    """`given` are fields of the proxy before, and `fields` after. `of` are fields of its service."""
    proxy = proxy_in(phase, **given or {})
    service = Service("web", "boot", **{"live": LIVE, "slots": [serving(1)], "proxies": [proxy]} | (of or {}))
    transition = Transition(Review(service, NOW, on.Surroundings(halt_grace=halt)), proxy)
    expected = (leads_to or phase, list(asks), wake, failure, fields)
    CASES.append(pytest.param(transition, event, expected, id=f"{phase}-{type(event).__name__}"))


case(P.WAITING, on.Spawned("2"), P.STARTING, job="2", is_up=False)
case(P.WAITING, on.Lacks("an address"), wake=NOW + 1, problem="an address")
case(P.STARTING, Answered(False, 0, 0), P.SERVING, given={"problem": "an address"}, problem=None)
case(P.STARTING, Hung("silent"), asks=[Tell])
case(P.SERVING, Hung("silent"), P.STARTING, [Tell])
case(P.RETIRING, Hung("silent"), asks=[Tell], is_up=False)
for phase in PROXIES:
    case(phase, on.Unwanted(job("cancelled", 1) if "job" in PROXIES[phase] else None), P.GONE)

for phase in (P.STARTING, P.SERVING):
    case(phase, on.Ended(None), P.WAITING, failures=0, problem=None)
    case(phase, CRASHED, P.WAITING, [Say], job=None, is_up=False, failures=1, problem=PROBLEM)
for before, retry_at in ((1, 0), (2, NOW + 0.2), (3, NOW + 0.4), (9999, NOW + 5)):
    case(P.STARTING, CRASHED, P.WAITING, [Say], given={"failures": before}, failures=before + 1, retry_at=retry_at)
case(P.SERVING, on.Ended(job("failed", 1)), P.WAITING, [Say], given={"failures": 9}, failures=1, retry_at=0)

# Only a proxy that the deploy has brought can fail it, and only with its third try.
THIRD_TRY, QUOTES = {"target": NEW_SHAPE, "failures": 2}, [on.QuoteOutput, Say]
case(P.STARTING, CRASHED, P.WAITING, QUOTES, given=THIRD_TRY, of={"next": NEW_SHAPE}, failure=PROBLEM)
case(P.STARTING, CRASHED, P.WAITING, QUOTES, given=THIRD_TRY, of={"next": NEW_SHAPE, "live": None}, failure=PROBLEM)
case(P.STARTING, CRASHED, P.WAITING, [Say], given=THIRD_TRY, of={"next": NEW_SHAPE, "failure": "no"}, failure="no")
case(P.STARTING, CRASHED, P.WAITING, [Say], given=THIRD_TRY | {"failures": 1}, of={"next": NEW_SHAPE})
case(P.STARTING, CRASHED, P.WAITING, [Say], given={"failures": 2}, of={"next": NEW_SHAPE})
case(P.STARTING, CRASHED, P.WAITING, [Say], given={"failures": 2}, of={"next": SAME_SHAPE})

for phase in (P.STARTING, P.SERVING, P.RETIRING):
    case(phase, UNWANTED, P.RETIRING)
    case(phase, UNWANTED, P.RETIRING, [Tell], of={"slots": [Slot(1, 0, job="9")]})
case(P.STARTING, on.Unwanted(job("starting")), P.RETIRING, [Tell])
case(P.RETIRING, on.Unwanted(replace(job("stopping"), stop=Stop("cancelled", "why", 1, NOW))))
case(P.RETIRING, UNWANTED, asks=[Tell], given={"withdrawn": NOW, "is_drained": True})
case(P.RETIRING, UNWANTED, wake=NOW + 1, given={"withdrawn": NOW - 29})
case(P.RETIRING, UNWANTED, asks=[Tell], given={"withdrawn": NOW - 30})
case(P.RETIRING, UNWANTED, wake=NOW + 1, given={"withdrawn": NOW - 4}, halt=5)
case(P.RETIRING, UNWANTED, asks=[Tell], given={"withdrawn": NOW - 5}, halt=5)

case(P.RETIRING, Answered(False, 0, 0), withdrawn=None, is_drained=False)
case(P.RETIRING, Answered(True, 0, 0), withdrawn=NOW, is_drained=True)
case(P.RETIRING, Answered(True, 1, 0), given={"withdrawn": NOW - 0.9}, withdrawn=NOW - 0.9, is_drained=False)
case(P.RETIRING, Answered(True, 1, 0), given={"withdrawn": NOW - 1}, is_drained=True)
case(P.RETIRING, Answered(True, 1, 1), given={"withdrawn": NOW - 9, "is_drained": True}, is_drained=False)


@pytest.mark.parametrize(("transition", "event", "expected"), CASES)
def test_a_cell(transition, event, expected):
    transition, (leads_to, asks, wake, failure, fields) = copy.deepcopy(transition), expected
    review = transition.review
    assert proxies.fire(review, transition.proxy, event)
    assert (phase_of(transition), list(map(type, review.effects)), review.wake) == (leads_to, asks, wake)
    assert review.service.failure == failure
    assert {name: getattr(transition.proxy, name) for name in fields} == fields


def test_every_cell_and_every_arrow_has_a_case():
    tried = {(phase_of(each.values[0]), type(each.values[1]), each.values[2][0]) for each in CASES}
    cells = {(phase, event): cell for phase, row in TABLE.rows.items() for event, cell in row.items()}
    assert {(phase, event) for phase, event, _ in tried} == set(cells)
    arrows = {(phase, event, after) for (phase, event), cell in cells.items() for after in cell.leads_to}
    assert {each for each in tried if each[0] is not each[2]} == arrows


@pytest.mark.parametrize("phase", P)
def test_an_event_without_a_cell_changes_nothing(phase):
    samples = {type(each.values[1]): each.values[1] for each in CASES}
    proxy = proxy_in(P.SERVING if phase is P.GONE else phase)
    service = Service("web", "boot", LIVE, proxies=[] if phase is P.GONE else [proxy])
    review, before = Review(service, NOW, on.Surroundings()), copy.deepcopy((service, proxy))
    for kind in set(samples) - set(TABLE.rows[phase]):
        assert not proxies.fire(review, proxy, samples[kind])
    assert ((service, proxy), review.effects) == (before, [])


def test_a_hung_proxy_gets_no_grace_and_does_not_end_as_cancelled():
    proxy = proxy_in(P.SERVING)
    review = Review(Service("web", "boot", LIVE, proxies=[proxy]), NOW, on.Surroundings())
    proxies.fire(review, proxy, Hung("silent"))
    assert review.effects == [Tell("1", AskStop("failed", "it cannot be steered: silent", 0))]


def reviewed(*running, live=LIVE, next=None, ready=(1,), trial=None, **surroundings):
    """The phase of each proxy that is left, and the releases for which one is started."""
    slots = list(map(serving, ready))
    service = Service("web", "boot", live, next, slots=slots, proxies=list(running), trial=trial)
    review = Review(service, NOW, on.Surroundings(**{"jobs": {"1": job()}, **surroundings}))
    proxies.review(review)
    started = [effect.target.release for effect in review.effects if isinstance(effect, on.SpawnProxy)]
    return [phase_of(Transition(review, proxy)) for proxy in service.proxies], started


def test_the_live_proxy_starts_before_its_instances_and_again_at_once():
    assert reviewed(ready=()) == ([P.WAITING], [1])
    assert reviewed(ready=(), may_start=False) == ([P.WAITING], [])
    assert reviewed(proxy_in(P.SERVING), jobs={"1": job("failed", 9)}) == ([P.WAITING], [1])
    assert reviewed(proxy_in(P.SERVING), jobs={}) == ([P.WAITING], [1])


def test_a_proxy_in_backoff_wakes_the_service_and_takes_the_drain_of_its_target():
    proxy = proxy_in(P.WAITING, retry_at=NOW + 2)
    review = Review(Service("web", "boot", LIVE, proxies=[proxy]), NOW, on.Surroundings())
    proxies.review(review)
    assert (review.effects, review.wake, proxy.drain) == ([], NOW + 2, 7)


def test_releases_with_the_same_shape_share_a_proxy():
    assert reviewed(proxy_in(P.SERVING), next=SAME_SHAPE, ready=(1, 2)) == ([P.SERVING], [])


def test_a_new_shape_waits_for_its_instances_and_its_canary():
    waits, starts = ([P.SERVING, P.WAITING], []), ([P.SERVING, P.WAITING], [2])
    assert reviewed(proxy_in(P.SERVING), next=NEW_SHAPE) == waits
    assert reviewed(proxy_in(P.SERVING), next=NEW_SHAPE, ready=(1, 2)) == starts
    canary = {"next": replace(NEW_SHAPE, settings=replace(NEW_SHAPE.settings, canary=Canary())), "ready": (1, 2)}
    assert reviewed(proxy_in(P.SERVING), trial=Trial(NOW, {}), **canary) == waits
    assert reviewed(proxy_in(P.SERVING), trial=Trial(NOW, {}, outcome="passed"), **canary) == starts


def test_a_verdict_retires_the_other_shape():
    for live, phases in ((LIVE, [P.SERVING, P.RETIRING]), (NEW_SHAPE, [P.RETIRING, P.SERVING])):
        assert reviewed(proxy_in(P.SERVING), proxy_in(P.SERVING, NEW_SHAPE), live=live) == (phases, [])


def test_a_retiring_proxy_never_comes_back():
    assert reviewed(proxy_in(P.RETIRING)) == ([P.RETIRING, P.WAITING], [1])


@pytest.mark.parametrize("live", [None, replace(LIVE, stopped_by="ann"), replace(LIVE, count=0)])
def test_a_service_that_wants_no_instance_wants_no_proxy(live):
    assert reviewed(proxy_in(P.SERVING), live=live) == ([P.RETIRING], [])
    assert reviewed(proxy_in(P.WAITING), live=live) == ([], [])


def test_a_halt_waits_for_those_that_come_after_and_starts_nothing():
    assert reviewed(proxy_in(P.SERVING), halt_grace=1, needed_by="worker") == ([P.SERVING], [])
    assert reviewed(proxy_in(P.WAITING), halt_grace=1, needed_by="worker") == ([P.WAITING], [])
    assert reviewed(proxy_in(P.SERVING), halt_grace=1) == ([P.RETIRING], [])
