"""Who gets requests, the canary's rule and the end of a drain, with exact values and seeded services."""

import itertools
import math
import random

import pytest
from msgspec.structs import replace

from instar.messages import Job, Limits, Usage
from instard.config.services import Canary
from instard.config.services import Service as Settings
from instard.model import canaries, routing
from instard.model.effects import Say, Tell
from instard.model.job import Record, Run
from instard.model.routing import FULL_WEIGHT
from instard.model.service import Count, Proxy, Reading, Service, Slot, Target, Traffic, Trial
from instard.model.slot_events import Surroundings, Unwanted
from instard.model.slots import Review

BEGAN = 100.0
CANARY = Canary(share=0.1, time=30, max_errors=0.01)
PLAIN = Settings(["a"], listen=[":80"], proxy="http")
OLD, NEW = "127.0.0.1:61100", "127.0.0.1:61200"
ROUNDING = 1e-12


def slot(release, index=0, **fields):
    usual = {"job": "9", "is_up": True, "settled": True, "address": f"127.0.0.1:61{release}{index:02}"}
    return Slot(release, index, **usual | fields)


def deploying(old=1, new=1, canary=CANARY):
    """Release 2 is ready beside release 1, behind the proxy with job 1."""
    live, next = Target(1, PLAIN, None, old), Target(2, replace(PLAIN, canary=canary), None, new)
    slots = [slot(target.release, index) for target in (live, next) for index in range(target.count)]
    return Service("web", "boot", live, next, 2, slots=slots, proxies=[Proxy(live.shape, job="1", is_up=True)])


@pytest.mark.parametrize(
    ("share", "old", "new", "expected"),
    [
        (0.1, 1, 1, (256, [28])),
        (0.1, 2, 3, (256, [19, 19, 18])),
        (0.01, 1, 4, (256, [1, 1, 0, 0])),
        (0.5, 1, 1, (256, [256])),
        (0.5, 4, 1, (64, [256])),
        (0.9, 1, 1, (29, [256])),
        (0.9, 1000, 1, (1, [256])),
    ],
)
def test_exact_weights(share, old, new, expected):
    assert routing.weights(share, old, new) == expected


def test_weights_suit_haproxy_and_stay_within_the_share():
    chance = random.Random(1)
    shares = [0.01, 0.1, 0.2, 0.25, 0.5, 0.75, 0.9, *(chance.uniform(0.01, 0.9) for _ in range(30))]
    counts = (1, 2, 3, 7, 16, 257, 1000)
    for share, old, new in itertools.product(shares, counts, counts):
        old_weight, new_weights = routing.weights(share, old, new)
        assert {type(each) for each in (old_weight, *new_weights)} == {int}
        assert 1 <= old_weight <= FULL_WEIGHT and 1 <= max(new_weights) <= FULL_WEIGHT and min(new_weights) >= 0
        assert len(new_weights) == new and max(new_weights) - min(new_weights) <= 1
        given = sum(new_weights) / (sum(new_weights) + old_weight * old)
        assert given <= share + ROUNDING
        assert given > share * 2 / 3 or old > 16  # No weight is below 1, so hundreds of old instances take more.


def random_service(chance):
    service = deploying(chance.randint(1, 3), chance.randint(1, 3), Canary(chance.uniform(0.01, 0.9)))
    service.slots.append(slot(0, retiring=True))
    faults = {
        "settled": False,
        "is_up": False,
        "retiring": True,
        "is_suspended": True,
        "is_displaced": True,
        "address": None,
    }
    for each, (name, value) in itertools.product(service.slots, faults.items()):
        if chance.random() < 0.07:
            setattr(each, name, value)
    if chance.random() < 0.2:
        service.next.settings = PLAIN
    service.next.is_proven = chance.random() < 0.1
    service.trial = Trial(BEGAN, {}) if chance.random() < 0.8 else None
    service.failure = "no" if chance.random() < 0.1 else None
    return service


def test_routes_hold_only_instances_that_can_serve_and_keep_a_new_release_to_its_share():
    chance, kinds = random.Random(2), set()
    for _ in range(2000):
        service = random_service(chance)
        fit = [each for each in service.slots if each.settled and each.is_up and each.address]
        fit = [each for each in fit if not each.retiring and not each.is_suspended and not each.is_displaced]
        old, new = ({each.address for each in fit if each.release == release} for release in (1, 2))
        routes, canary = routing.routes(service), service.next.settings.canary
        assert old <= routes.keys() <= old | new
        assert all(0 <= weight <= FULL_WEIGHT for weight in routes.values()) and all(map(routes.get, old))
        given = sum(routes.get(address, 0) for address in new)
        if not old:
            assert routes == dict.fromkeys(new, FULL_WEIGHT)
        elif canary and not service.failure and not service.next.is_proven:
            assert given / sum(routes.values()) <= canary.share + ROUNDING
        else:
            assert routes == dict.fromkeys(old, FULL_WEIGHT)
        kinds.add((bool(old), bool(given)))
    assert len(kinds) == 4


def test_a_canary_gets_nothing_until_all_its_instances_are_ready():
    service = deploying(new=2)
    service.trial = Trial(BEGAN, {})
    assert routing.routes(service) == {OLD: 256, NEW: 14, "127.0.0.1:61201": 14}
    service.slots[-1].settled = False
    assert routing.routes(service) == {OLD: 256}


def test_retiring_instances_serve_on_only_while_no_proxy_stays():
    slots = [slot(1, index, retiring=True) for index in range(4)]
    slots[1].is_up, slots[2].is_suspended, slots[3].withdrawn = False, True, BEGAN
    live = Target(1, PLAIN, None, 4)
    service = Service("web", "boot", live, slots=slots, proxies=[Proxy(live.shape, job="1", is_up=True)])
    assert routing.routes(service) == {}
    live.stopped_by = "ann"
    slots.append(slot(2, retiring=True, deploy=2))  # A canary's, which has proved nothing.
    assert routing.routes(service) == {OLD: 256}


@pytest.mark.parametrize(
    ("max_errors", "answers", "is_over", "most"),
    [
        (0.01, 3, False, 2),
        (0.01, 100, False, 6),
        (0.01, 10_000, False, 132),
        (0.25, 100, False, 42),
        (0, 1000, False, 2),
        (0.01, 99, True, 0),
        (0.01, 100, True, 1),
        (0.01, 10_000, True, 100),
        (0, 1000, True, 0),
    ],
)
def test_the_most_errors_that_a_canary_may_have(max_errors, answers, is_over, most):
    def verdict(errors):
        seen = Count(answers, answers, errors)
        return canaries.why_it_fails(Canary(max_errors=max_errors), seen, open=None if is_over else 0)

    assert verdict(most) is None
    assert verdict(most + 1) == f"its canary failed {most + 1} of {answers} requests, and max_errors is {max_errors}"


@pytest.mark.parametrize(
    ("seen", "open", "failed"),
    [
        (Count(100, 70), 30, None),
        (Count(100, 70), 10, "20 of 90"),
        (Count(100, 70), None, "30 of 100"),
        (Count(100, 70, interim=30), None, None),  # WebSockets.
        (Count(100, 100, 100, interim=100), None, "100 of 100"),
        (Count(100, 100, broken=20), None, "20 of 100"),
        (Count(100, 80, 5, broken=20), None, "25 of 100"),
        (Count(100, 100), 100, None),  # Streams.
    ],
)
def test_a_request_with_no_answer_is_an_error_unless_it_may_yet_get_one(seen, open, failed):
    expected = failed and f"its canary failed {failed} requests, and max_errors is 0.01"
    assert canaries.why_it_fails(CANARY, seen, open=open) == expected


def share_failed_early(error_rate, answers):
    """Of 1,000 canaries. Each is judged right after every error, which is the worst that a reading can do."""
    chance, failed = random.Random(3), 0
    for _ in range(1000):
        count = 0
        for errors in itertools.count(1):
            count += 1 + int(math.log(1 - chance.random()) / math.log(1 - error_rate))  # Up to the next error.
            if count > answers:
                break
            if canaries.why_it_fails(CANARY, Count(count, count, errors), open=0):
                failed += 1
                break
    return failed / 1000


def test_chance_seldom_ends_a_canary_early_and_a_bad_release_is_soon_caught():
    assert share_failed_early(CANARY.max_errors, 10_000) <= 0.03
    assert share_failed_early(CANARY.max_errors / 2, 10_000) <= 0.002
    assert share_failed_early(0.1, 200) >= 0.99
    assert share_failed_early(0.5, 20) >= 0.99


def reading(address, weight=28, open=0, count=(0, 0, 0)):
    return Reading(False, open, open, {address: Traffic(weight, open, Count(*count))})


def observe(service, readings, at=0):
    """Returns the events that it leads to."""
    review = Review(service, BEGAN + at, Surroundings())
    routing.observe(review, readings)
    return [effect.event for effect in review.effects]


def test_a_trial_is_counted_from_rest_and_judged_at_rest():
    service = deploying()
    assert routing.routes(service) == {OLD: 256, NEW: 0}
    assert observe(service, {"1": reading(NEW, weight=0, count=(500, 500, 500))}) == [
        "canary"
    ]  # An earlier instance's.
    observe(service, {"1": reading(NEW, count=(590, 590, 501))}, at=29.9)
    assert routing.routes(service) == {OLD: 256, NEW: 28}
    observe(service, {"1": reading(NEW, open=5, count=(600, 595, 501))}, at=30)
    observe(service, {"1": reading(NEW, weight=0, open=1, count=(600, 599, 501))}, at=59)
    assert (service.awaits_canary, service.failure, routing.routes(service)) == (True, None, {OLD: 256, NEW: 0})
    observe(service, {"1": reading(NEW, weight=0, open=1, count=(600, 600, 501))}, at=59.5)  # That one streams.
    assert (service.awaits_canary, service.failure, routing.routes(service)) == (False, None, {OLD: 256, NEW: 0})
    assert service.trial.outcome == "its canary failed 1 of 100 requests"


def test_requests_that_hang_fail_a_canary_after_one_drain_and_not_two():
    service = deploying()
    for at, count in ((0, (0, 0, 0)), (30, (100, 98, 0)), (59.9, (100, 98, 0))):
        observe(service, {"1": reading(NEW, open=count[0] - count[1], count=count)}, at=at)
    assert service.failure is None
    observe(service, {"1": reading(NEW, weight=0, open=2, count=(100, 98, 0))}, at=60)
    assert service.failure == "its canary failed 2 of 100 requests, and max_errors is 0.01"
    assert (service.slots[1].withdrawn, routing.routes(service)) == (BEGAN + 30, {OLD: 256})


def test_a_canary_that_the_proxy_passes_over_does_not_pass():
    service = deploying()
    observe(service, {"1": reading(NEW)})
    down = {"1": Reading(False, 0, 0, {NEW: Traffic(28, 0, Count(1000, 999), is_down=True)})}
    observe(service, down, at=30)
    assert (service.awaits_canary, service.trial.closed, service.failure) == (True, None, None)
    observe(service, down, at=60)
    assert service.failure == "its canary takes no connection"


def test_a_trial_adds_up_the_new_instances_and_leaves_out_the_old():
    def readings(errors):
        traffic = {each.address: Traffic(14, 0, Count(errors, errors, errors)) for each in service.slots}
        return {"1": Reading(False, 0, 0, traffic)}

    service = deploying(new=2)
    observe(service, readings(0))
    observe(service, readings(1), at=1)
    assert service.failure is None
    observe(service, readings(2), at=2)
    assert service.failure == "its canary failed 4 of 4 requests, and max_errors is 0.01"


def test_a_trial_begins_again_with_another_proxy_unless_it_has_passed():
    service = deploying()
    observe(service, {"1": reading(NEW)})
    assert (observe(service, {}, at=40), service.awaits_canary) == ([], True)
    service.proxies[0].job = "2"
    assert observe(service, {"2": reading(NEW)}, at=40) == ["canary"]
    observe(service, {"2": reading(NEW)}, at=69)
    assert service.awaits_canary
    observe(service, {"2": reading(NEW)}, at=70)
    observe(service, {"2": reading(NEW, weight=0)}, at=70)
    assert service.trial.outcome == "its canary got no request, so that proves nothing"
    service.proxies[0].job = "3"
    assert (observe(service, {"3": reading(NEW)}, at=71), service.awaits_canary) == ([], False)


def draining():
    """The verdict has come, and the first slot is the old instance's."""
    service = deploying(canary=None)
    service.live, service.next, service.deploy = service.next, None, None
    service.slots[0].retiring, service.slots[0].drain = True, 30
    return service


def stop_of(service, at, halt_grace=None):
    """What a review does about the old instance, and when it looks again."""
    record = Record(Job("1", "web:0", "ann", 1, "running", [], {}, 0, Limits(), Usage()), Run(launched=True))
    review = Review(service, BEGAN + at, Surroundings({"1": record}, halt_grace=halt_grace))
    review.fire(service.slots[0], None, Unwanted(record))
    return list(map(type, review.effects)), review.wake


def test_a_drain_ends_with_the_last_open_request():
    service = draining()
    observe(service, {"1": reading(OLD, weight=256)}, at=-99)
    assert stop_of(service, at=0) == ([], None)  # Its time has not begun, as the proxy still gives it requests.
    observe(service, {"1": reading(OLD, weight=0, open=2)})
    observe(service, {"1": reading(OLD, weight=0, open=1)}, at=5)
    assert (stop_of(service, at=5), routing.is_in_motion(service)) == (([], BEGAN + 30), True)
    observe(service, {"1": reading(OLD, weight=0)}, at=6)
    assert (stop_of(service, at=6), routing.is_in_motion(service)) == (([Tell], None), False)


def test_a_drain_ends_with_its_time_or_that_of_a_halt():
    service = draining()
    observe(service, {"1": reading(OLD, weight=0, open=1)})
    assert stop_of(service, at=30) == ([Say, Tell], None)
    assert stop_of(service, at=4, halt_grace=5) == ([], BEGAN + 5)
    assert stop_of(service, at=5, halt_grace=5) == ([Say, Tell], None)


def test_a_drain_needs_the_word_of_every_proxy_that_has_been_steered():
    answers = {
        "silent": None,
        "routes": reading(OLD, weight=256),
        "busy": reading(OLD, weight=0, open=1),
        "idle": reading(OLD, weight=0),
        "unaware": reading(NEW),
    }
    for first, second, is_steered in itertools.product(answers, answers, (True, False)):
        service = draining()
        service.proxies.append(Proxy(service.live.shape, job="2", is_up=is_steered))
        observe(service, {job: answers[word] for job, word in (("1", first), ("2", second)) if answers[word]})
        words = {first} if second == "silent" and not is_steered else {first, second}
        expected = (None if words & {"silent", "routes"} else BEGAN, words <= {"idle", "unaware"})
        assert (service.slots[0].withdrawn, service.slots[0].is_drained) == expected
