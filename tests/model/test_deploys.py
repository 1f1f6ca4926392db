"""Every cell of the table of deploys, and every arrow, in virtual time."""

import copy

import pytest

from instard.config.services import Service as Settings
from instard.model import deploys
from instard.model.clock import Now
from instard.model.deploys import TABLE, Decide, Judge, WasAway, phase_of
from instard.model.deploys import Phase as P
from instard.model.service import Service, Slot, Target

OLD, NEW = (Target(release, Settings(["a"]), None, 1) for release in (1, 2))
PATIENCE = 15 + 2 * (10 + 30 + 1)
READY = {"job": "9", "is_up": True, "settled": True}
CASES = []


def case(phase, event, leads_to, *, slots=(), at=0, boot="boot", of_reconfigure=False, failure=None, **fields):
    service, began = Service("web", "boot", OLD), Now(0, 0, "boot")
    deploy = deploys.begin(2, [service], {"web": NEW}, began, 0)
    deploy.of_reconfigure = of_reconfigure
    if phase is not P.OPEN:
        deploys.handle(deploy, [service], Decide(None if phase is P.APPLIED else "bad"), began, 0)
    service.slots, service.failure = list(slots), failure
    name = f"{phase}-{type(event).__name__}"
    CASES.append(pytest.param(deploy, service, event, Now(at, 0, boot), leads_to, fields, id=name))


STARTING, SERVING = Slot(2, 0, deploy=2, job="9"), Slot(2, 0, deploy=2, **READY)
case(P.OPEN, Judge(), P.OPEN)
case(P.OPEN, Judge(), P.OPEN, slots=[STARTING], at=PATIENCE - 1)
case(P.OPEN, Judge(), P.ROLLED_BACK, slots=[STARTING], at=PATIENCE, message="service web did not get ready in time")
case(P.OPEN, Judge(), P.APPLIED, slots=[SERVING], at=PATIENCE + 5, deadline=PATIENCE + 15)
case(P.OPEN, Judge(), P.ROLLED_BACK, slots=[SERVING], failure="it fell", message="service web: it fell")
case(P.OPEN, Judge(), P.ROLLED_BACK, slots=[SERVING], boot="next", message="the machine restarted")
case(P.OPEN, Judge(is_ours=True), P.OPEN, slots=[SERVING], at=PATIENCE, of_reconfigure=True)
case(P.OPEN, Judge(), P.ROLLED_BACK, slots=[SERVING], of_reconfigure=True, message="its reconfigure was rolled back")
case(P.OPEN, Decide(None), P.APPLIED, message="")
case(P.OPEN, Decide("no"), P.ROLLED_BACK, message="no", deadline=PATIENCE)
case(P.OPEN, WasAway(), P.OPEN, at=5, deadline=PATIENCE)
case(P.OPEN, WasAway(), P.OPEN, at=500, deadline=500 + PATIENCE)
LEAVING = Slot(1, 0, job="8", retiring=True)
case(P.APPLIED, Judge(), P.APPLIED, slots=[LEAVING, SERVING], at=9)
case(P.APPLIED, Judge(), P.CLOSED, slots=[LEAVING, SERVING], at=10)
case(P.APPLIED, Judge(), P.CLOSED, slots=[SERVING], message="")
case(P.ROLLED_BACK, Judge(), P.ROLLED_BACK, slots=[Slot(1, 0, job="8")])
case(P.ROLLED_BACK, Judge(), P.CLOSED, slots=[Slot(1, 0, **READY)], message="bad")
BOTH_BAD = "bad\nnot ready on the earlier release either: web"
case(P.ROLLED_BACK, Judge(), P.CLOSED, slots=[Slot(1, 0, last="8")], message=BOTH_BAD)


@pytest.mark.parametrize(("deploy", "service", "event", "now", "leads_to", "fields"), CASES)
def test_a_cell(deploy, service, event, now, leads_to, fields):
    deploy, service = copy.deepcopy((deploy, service))
    was_open = phase_of(deploy) is P.OPEN
    asked = deploys.handle(deploy, [service], event, now, 0)
    assert phase_of(deploy) is leads_to and {name: getattr(deploy, name) for name in fields} == fields
    assert (deploys.Decided() in asked) == (was_open and leads_to is not P.OPEN)
    targets = {None: (OLD, NEW), "applied": (NEW, None), "rolled_back": (OLD, None)}
    assert (service.live, service.next) == targets[deploy.verdict]


def test_every_cell_and_every_arrow_has_a_case():
    tried = {(phase_of(each.values[0]), type(each.values[2]), each.values[4]) for each in CASES}
    cells = {(phase, event): cell for phase, row in TABLE.rows.items() for event, cell in row.items()}
    assert {(phase, event) for phase, event, _ in tried} == set(cells)
    arrows = {(phase, event, after) for (phase, event), cell in cells.items() for after in cell.leads_to}
    assert {each for each in tried if each[0] is not each[2]} == arrows


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("failure", [None, "bad"])
def test_nothing_changes_a_verdict(failure, closed):
    service, now = Service("web", "boot", OLD), Now(0, 0, "boot")
    deploy = deploys.begin(2, [service], {"web": NEW}, now, 0)
    deploys.handle(deploy, [service], Decide(failure), now, 0)
    deploy.closed = closed
    before = copy.deepcopy((deploy, service))
    for event in (Decide(None), Decide("other"), WasAway(), *([Judge()] if closed else [])):
        assert deploys.handle(deploy, [service], event, Now(999, 0, "boot"), 0) == []
    assert (deploy, service) == before
