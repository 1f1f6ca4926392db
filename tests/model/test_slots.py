"""Every cell of the table of a service's slots, and every arrow, in virtual time."""

import copy

import pytest
from msgspec.structs import replace

from instar.messages import Job, Limits, Usage
from instard.config.services import Probe
from instard.config.services import Service as Settings
from instard.model import slot_events as on
from instard.model import targets
from instard.model.effects import Say, Tell
from instard.model.job import Exit, Record, Run
from instard.model.service import Service, Slot, Target
from instard.model.slots import TABLE, Review, SlotTransition, phase_of
from instard.model.slots import Phase as P

BEGAN = 100.0
SLOTS = {
    P.WAITING: {},
    P.STARTING: {"job": "1"},
    P.SETTLED: {"job": "1", "settled": True, "is_up": True},
    P.BACKOFF: {"last": "1"},
    P.DONE: {"last": "1", "status": 0},
    P.RETIRING: {"job": "1", "retiring": True},
}
PROBE = Probe(command=["true"], failures=2)


def job(state="running", ran=None, code=None):
    made = Job("1", "web:0", "ann", 1, state, [], {}, 0, Limits(), Usage(), reason="why", exit_code=code)
    made.finished_at = None if ran is None else 1
    return Record(made, Run(launched=True, started=BEGAN, exit=None if ran is None else Exit(0, 1, BEGAN + ran)))


RUNS, CRASHED = on.Runs(job()), on.Ended(job("failed", 0.5, 3))
CASES = []


def case(phase, event, leads_to=None, asks=(), *, at=0, wake=None, given=None, settings=None, failure=None, **fields):
    """`given` are fields of the slot before, and `fields` after."""
    slot, target = Slot(1, 0, **SLOTS[phase] | (given or {})), Target(1, Settings(["a"], **settings or {}), None, 1)
    deploying = {"next": target, "deploy": slot.deploy} if slot.deploy else {"live": target}
    review = Review(Service("web", "boot", slots=[slot], **deploying), BEGAN + at, on.Surroundings())
    expected = (leads_to or phase, list(asks), wake, failure, fields)
    CASES.append(
        pytest.param(SlotTransition(review, slot, target), event, expected, id=f"{phase}-{type(event).__name__}")
    )


case(P.WAITING, on.Spawned("2"), P.STARTING, given={"lacks": "a GPU"}, job="2", restarts=0, lacks=None)
case(P.BACKOFF, on.Spawned("2"), P.STARTING, [on.CountRestart], given={"settled": True}, restarts=1, settled=False)
for phase in (P.WAITING, P.BACKOFF):
    case(phase, on.Lacks("a GPU"), asks=[Say], wake=BEGAN + 1, lacks="a GPU")
    case(phase, on.Lacks("a GPU"), wake=BEGAN + 1, given={"lacks": "a GPU"})
for phase in SLOTS:
    case(phase, on.Unwanted(job("cancelled", 1) if "job" in SLOTS[phase] else None), P.GONE)
for phase in (P.STARTING, P.SETTLED, P.RETIRING):
    case(phase, on.Unwanted(job()), P.RETIRING, [Tell])
for phase in (P.STARTING, P.SETTLED):
    case(phase, RUNS, asks=[on.Relimit], at=0.5, wake=BEGAN + 1 if phase is P.STARTING else None, settings={"cpus": 1})
    case(phase, on.LimitRefused("no"), asks=[Say], problem="no")
    case(phase, on.LimitRefused("no"), given={"deploy": 5}, failure="instance web:0: no")
    case(phase, CRASHED, P.BACKOFF, [Say], given={"failures": 2}, job=None, last="1", failures=3, retry_at=BEGAN + 0.4)
    case(phase, CRASHED, P.DONE, [Say], settings={"restart": "never"}, status=3)
    case(phase, CRASHED, P.DONE, [Say], settings={"max_restarts": 0}, status=3)
    case(phase, on.Ended(None), P.BACKOFF, failures=0)
case(P.SETTLED, on.Ended(job("failed", 10, 3)), P.BACKOFF, [Say], given={"failures": 9}, failures=1)
case(P.STARTING, on.Ended(job("succeeded", 0, 0)), P.DONE, [Say], settings={"ready": "exit"}, is_ready=True)
EARLY = "instance web:0 (job 1) ended before it had settled: why"
case(P.STARTING, CRASHED, P.BACKOFF, [on.QuoteOutput], given={"deploy": 5}, failure=EARLY, retry_at=BEGAN + 30)
case(P.STARTING, RUNS, at=0.9, wake=BEGAN + 1, is_up=True)
case(P.STARTING, RUNS, P.SETTLED, at=1, is_ready=True)
case(P.STARTING, RUNS, at=29, wake=BEGAN + 30, settings={"ready": "notify"})
SILENT = "instance web:0 (job 1) was not ready within 30s: it never sent READY=1"
GIVES_UP = [on.QuoteOutput, Say, Tell]
case(P.STARTING, RUNS, asks=GIVES_UP, at=30, given={"deploy": 5}, settings={"ready": "notify"}, failure=SILENT)
case(P.STARTING, RUNS, at=99, settings={"ready": PROBE}, is_up=True)
case(P.STARTING, RUNS, asks=[Say, Tell], given={"is_late": True}, settings={"ready": PROBE}, is_up=False)
case(P.STARTING, on.Probed(job(), None), at=5, ready_since=BEGAN + 5)
case(P.STARTING, on.Probed(job(), None), P.SETTLED, at=6, given={"ready_since": BEGAN + 5})
case(P.STARTING, on.Probed(job(), "bad\nsecret"), at=30, problem="bad", probe_said=" (secret)", is_late=True)
case(P.SETTLED, on.Probed(job(), "bad"), given={"strikes": 1}, strikes=2)
case(P.SETTLED, on.Probed(job(), None), given={"strikes": 1}, strikes=0)
case(P.SETTLED, RUNS, given={"strikes": 1}, settings={"health": PROBE}, is_ready=True)
case(P.SETTLED, RUNS, asks=[Say, Tell], given={"strikes": 2}, settings={"health": PROBE}, is_ready=False)


@pytest.mark.parametrize(("transition", "event", "expected"), CASES)
def test_a_cell(transition, event, expected):
    transition, (leads_to, asks, wake, failure, fields) = copy.deepcopy(transition), expected
    assert TABLE.fire(transition, event, transition)
    review = transition.review
    assert (phase_of(transition), list(map(type, review.effects)), review.wake) == (leads_to, asks, wake)
    assert (review.service.failure, bool(review.service.slots)) == (failure, leads_to is not P.GONE)
    assert {name: getattr(transition.slot, name) for name in fields} == fields


def test_every_cell_and_every_arrow_has_a_case():
    tried = {(phase_of(each.values[0]), type(each.values[1]), each.values[2][0]) for each in CASES}
    cells = {(phase, event): cell for phase, row in TABLE.rows.items() for event, cell in row.items()}
    assert {(phase, event) for phase, event, _ in tried} == set(cells)
    arrows = {(phase, event, after) for (phase, event), cell in cells.items() for after in cell.leads_to}
    assert {each for each in tried if each[0] is not each[2]} == arrows


@pytest.mark.parametrize("phase", SLOTS)
def test_an_event_without_a_cell_changes_nothing(phase):
    samples = {type(each.values[1]): each.values[1] for each in CASES}
    slot = Slot(1, 0, **SLOTS[phase])
    review = Review(Service("web", "boot", slots=[slot]), BEGAN, on.Surroundings())
    for kind in set(samples) - set(TABLE.rows[phase]):
        assert not review.fire(slot, None, samples[kind])
    assert (review.service.slots, review.effects) == ([Slot(1, 0, **SLOTS[phase])], [])


def reviewed(overlap, **surroundings):
    """A review of one settled instance, whose service is being deployed."""
    live = Target(1, Settings(["a"], overlap=overlap, after=["db"]), None, 1)
    service = Service("web", "boot", live, replace(live, release=2), 2, slots=[Slot(1, 0, **SLOTS[P.SETTLED])])
    review = targets.review(service, BEGAN, on.Surroundings(**{"jobs": {"1": job()}, **surroundings}))
    return list(map(type, review.effects)), service.waits_for


def test_a_new_release_starts_beside_the_old_one_only_with_overlap():
    assert reviewed(True) == ([on.Spawn], None)
    assert reviewed(False) == ([Tell], None)
    assert reviewed(False, jobs={"1": job("cancelled", 1)}) == ([on.Spawn], None)


def test_the_old_release_serves_on_while_what_comes_before_is_not_ready():
    assert reviewed(False, unready={"db"}) == ([], "db")


def test_a_halt_waits_for_those_that_come_after():
    assert reviewed(True, halt_grace=1, needed_by="proxy") == ([], "proxy")
    assert reviewed(True, halt_grace=1) == ([Tell], None)
