"""The states that users see, and the rule that one function assigns them."""

import ast

import pytest

from instar.messages import ACTIVE_STATES, FINAL_STATES, Job, Limits, Usage
from instard.model import arrays, lifecycle
from instard.model.states import ARRAY_MOVES, JOB_MOVES, move
from instard.model.table import Cell, IllegalTransition, Table
from tests.support.harness import ROOT

STATES = (*ACTIVE_STATES, *FINAL_STATES)


@pytest.mark.parametrize(("moves", "array"), [(JOB_MOVES, None), (ARRAY_MOVES, arrays.parse("1", 1))])
def test_each_pair_of_states_is_allowed_or_refused(moves, array):
    assert set(moves) <= set(ACTIVE_STATES)
    for before in STATES:
        for after in STATES:
            job = Job("1", "a", "ann", 1, before, [], {}, 0, Limits(), Usage(), array=array)
            if after == before or after in moves.get(before, ()):
                move(job, after, "why")
                assert (job.state, job.reason) == (after, "why")
            else:
                with pytest.raises(IllegalTransition):
                    move(job, after, "why")
                assert (job.state, job.reason) == (before, None)


def test_a_handler_cannot_take_an_arrow_that_its_table_lacks():
    queued, running = lifecycle.Phase.QUEUED, lifecycle.Phase.RUNNING
    subject = [queued]
    table = Table(lambda phases: phases[-1], {queued: {int: Cell(lambda phases, event: phases.append(running))}})
    with pytest.raises(IllegalTransition, match="int does not lead from queued to running"):
        table.fire(subject, 1, subject)


def test_the_daemon_assigns_a_state_in_one_place():
    source = ROOT / "supervisor/instard"
    places = [
        str(path.relative_to(source))
        for path in sorted(source.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "state" and isinstance(node.ctx, ast.Store)
    ]
    assert places == ["model/states.py"] * 2 + ["rpc/connection.py"]  # `move`, `declare`, and a connection's own.
