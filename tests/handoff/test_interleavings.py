"""Every interleaving of the two daemons' real tables, the front, the keeper and one job, with up to three faults.

What each phase does is written here, from `outgoing.py` and `incoming.py`; where it leads comes from the tables.
A stopped process is one that is not scheduled, so every timeout may fire at any moment.
"""

import copy
from typing import NamedTuple

import pytest

from instard.handoff.phases import TABLES
from instard.handoff.phases import Phase as P

FAULTS = 3
GONE = P.EXIT


class World(NamedTuple):
    old: str = P.LOAD
    new: str = P.LOAD
    fresh: str = GONE  # What the front starts after a crash: "load", then "serve".
    fresh_saw_verdict: bool = False
    front_watches: str | None = "old"  # None if the front is dead.
    mail: frozenset = frozenset()
    lock: str | None = "old"
    proved: bool = False  # The new daemon has passed its probation.
    verdict: bool = False
    has_lost_one: bool = False  # A process or a message.
    job: str = "unasked"  # In the store: then "launched", then "finished".
    link: str | None = "old"  # The keeper's.
    launch_from: str | None = None  # In flight to the keeper.
    keeper_knows: bool = False
    runs: int = 0
    faults: int = 0


def servers(world):
    serving = {"old": (P.LOAD, P.TRANSFER, P.SWITCH, P.SERVE), "fresh": (P.SERVE,)}
    serving["new"] = (P.PROBATION, P.COMMIT, P.PROMOTE, P.RETIRE, P.HAND_BACK, P.SERVE)
    return [who for who, phases in serving.items() if getattr(world, who) in phases]


def dead(world, who):
    return world._replace(**{who: GONE}, lock=None if world.lock == who else world.lock)


def step(tables, world, who, ok, *sends, **changes):
    phase = tables[who][getattr(world, who)][0 if ok else 1]
    world = world._replace(**{who: phase}, mail=world.mail | set(sends), **changes)
    return dead(world, who) if phase == GONE else world


def old_moves(tables, w):
    if w.old == P.LOAD and "ok" in w.mail:
        yield step(tables, w, "old", True, "handles")
    if w.old == P.TRANSFER and "taken" in w.mail:
        yield step(tables, w, "old", True)
    if w.old == P.SWITCH:
        yield step(tables, w, "old", True, "switch", "probe", lock=None)
    if w.old == P.PROBATION and "applied" in w.mail:
        yield step(tables, w, "old", True)
    if w.old in (P.LOAD, P.TRANSFER, P.SWITCH, P.PROBATION):
        is_free = w.new == GONE or "failed" in w.mail
        failed = dead(w, "new")._replace(faults=w.faults + (not is_free))
        yield step(tables, failed, "old", False, **({"lock": None} if w.old == P.SWITCH else {}))
    if w.old == P.RECOVER and w.lock is None:
        yield step(tables, w, "old", not w.verdict, lock="old")
    if w.old == P.RETIRE:
        yield dead(w, "old")


def new_moves(tables, w):
    if w.new == P.LOAD:
        yield step(tables, w, "new", True, "ok")
    if w.new == P.TRANSFER and "handles" in w.mail:
        yield step(tables, w, "new", True, "taken")
    if w.new == P.SWITCH and "switch" in w.mail and w.lock is None:
        yield step(tables, w, "new", True, lock="new")
    if w.new == P.PROBATION and "probe" in w.mail:
        yield step(tables, w, "new", True, proved=True)
    if w.new == P.COMMIT:
        yield step(tables, w, "new", True, verdict=True)
    if w.new == P.PROMOTE:
        yield step(tables, w, "new", True, "promote")
    if w.new == P.RETIRE:
        yield step(tables, w, "new", True, "applied")
        yield step(tables, dead(w, "old"), "new", True, "applied")  # It kills a predecessor that lingers.
    if w.new == P.HAND_BACK:
        yield step(tables, w, "new", True, "failed")
    if w.new in tables["new"] and w.new != P.HAND_BACK:  # In PROMOTE and RETIRE, that is a lost message.
        yield step(
            tables,
            w._replace(faults=w.faults + 1, has_lost_one=w.has_lost_one or w.verdict),
            "new",
            False,
            *["failed"] * (w.new == P.RETIRE),
        )
    if w.new in (P.LOAD, P.TRANSFER, P.SWITCH, P.PROBATION) and w.old == GONE:
        yield dead(w, "new")


def front_moves(w):
    if w.front_watches is None:  # Its daemons follow it, and an operator starts another once they have.
        yield from (dead(w, who) for who in ("old", "new", "fresh") if getattr(w, who) != GONE)
        if w.fresh == GONE:
            yield dead(dead(w, "old"), "new")._replace(front_watches="fresh")
    elif w.front_watches == "old" and "promote" in w.mail:
        yield w._replace(front_watches="new")
    elif getattr(w, w.front_watches) == GONE:
        candidate = "new" if w.front_watches == "old" else "old"
        yield dead(w, candidate)._replace(front_watches="fresh", fresh=P.LOAD, fresh_saw_verdict=w.verdict, link=None)
    if w.fresh == P.LOAD and w.lock is None:
        yield w._replace(fresh=P.SERVE, lock="fresh") if w.fresh_saw_verdict == w.verdict else dead(w, "fresh")


def job_moves(w):
    for who in servers(w):
        if w.link != who:  # It attaches, which drops older links, and sends again what the keeper lacks.
            yield w._replace(link=who, launch_from=who if w.job == "launched" and not w.keeper_knows else None)
        elif w.job == "unasked":
            yield w._replace(job="launched", launch_from=who)
        elif w.job == "launched" and w.keeper_knows:
            yield w._replace(job="finished", keeper_knows=False)
    if w.launch_from:
        is_obeyed = w.launch_from == w.link
        runs = w.runs + (is_obeyed and not w.keeper_knows)
        yield w._replace(launch_from=None, keeper_knows=w.keeper_knows or is_obeyed, runs=runs)


def kills(w):
    struck = w._replace(faults=w.faults + 1, has_lost_one=True)
    yield from (dead(struck, who) for who in ("old", "new", "fresh") if getattr(w, who) != GONE)
    if w.front_watches:
        yield struck._replace(front_watches=None)
    yield struck._replace(link=None, launch_from=None)  # The keeper, whose journal has what it knew.


def explore(tables):
    seen, pending = {World()}, [World()]
    while pending:
        world = pending.pop()
        assert servers(world) in ([], [world.lock]), f"an owner without the lock: {world}"
        assert world.proved or not world.verdict, f"an owner that failed its probation: {world}"
        assert world.fresh == GONE or world.has_lost_one or world.verdict, f"a rollback left no owner: {world}"
        assert world.runs <= 1, f"a job ran twice: {world}"
        moves = {*old_moves(tables, world), *new_moves(tables, world), *front_moves(world), *job_moves(world)}
        if all(move.faults > world.faults for move in moves):  # At rest, unless another fault comes.
            (owner,) = servers(world) or [None]
            is_right = {
                "old": not world.verdict,
                "new": world.verdict,
                "fresh": world.fresh_saw_verdict == world.verdict,
            }
            assert is_right.get(owner) and world.front_watches == owner, f"no owner, or the wrong one: {world}"
            assert (world.job, world.runs) == ("finished", 1), f"a job was lost: {world}"
        fresh = {move for move in (*moves, *kills(world)) if move.faults <= FAULTS} - seen
        seen |= fresh
        pending += fresh
    return seen


def test_never_two_owners_soon_one_and_the_job_runs_once():
    worlds = explore(TABLES)
    print(len(worlds), "states")
    for side, table in TABLES.items():
        assert {getattr(world, side) for world in worlds} >= set(table)


@pytest.mark.parametrize(
    ("side", "phase", "leads_to"),
    [
        ("old", P.PROBATION, (P.RETIRE, P.SERVE)),
        ("old", P.RECOVER, (P.SERVE, P.SERVE)),
        ("old", P.RECOVER, (P.RETIRE, P.RETIRE)),
        ("new", P.PROBATION, (P.COMMIT, P.COMMIT)),
        ("new", P.TRANSFER, (P.PROBATION, P.EXIT)),
        ("new", P.PROBATION, (P.PROMOTE, P.HAND_BACK)),
    ],
)
def test_a_wrong_table_is_found_out(side, phase, leads_to):
    tables = copy.deepcopy(TABLES)
    tables[side][phase] = leads_to
    with pytest.raises(AssertionError, match="owner"):
        explore(tables)
