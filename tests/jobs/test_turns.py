"""The job loop in virtual time: how much one turn does, and what a crash inside one can cost."""

import contextlib
from unittest import mock

import msgspec
import pytest

from instard.config import model
from instard.model import events, lifecycle
from tests.support.simulation import Crash, Simulation

CANCEL = events.AskStop("cancelled", "cancelled by ann", 5)
SUSPEND, FORCE = events.Suspend("ann", False), events.Resume("key", True, force=True)


@pytest.fixture
def node():
    with contextlib.closing(Simulation(hooks=[model.Hook("postsuspend", ["hook"])])) as node:
        yield node


def started(node, **options):
    id = node.submit(**options)
    node.settle()
    return id


def test_ending_a_job_costs_a_few_transitions_for_each_step(node):
    job = started(node)
    steps = [started(node, step_of=job) for _ in range(40)]
    with mock.patch.object(lifecycle, "handle", wraps=lifecycle.handle) as handle:
        node.tell(job, CANCEL)
        for child in (job, *steps):
            node.settle()
            node.machine.end(child, 15)
        node.settle()
    assert node.record(job).job.state == "cancelled" and handle.call_count < 12 * len(steps)


def test_a_crash_costs_a_cancelled_array_one_batch_of_stop_signals_at_most(node):
    array = started(node, array="1-100%100")
    node.machine.actions_left = 1
    with pytest.raises(Crash):
        node.tell(array, CANCEL)
        node.settle()
    node.restart()
    node.settle()
    assert node.machine.terminated.total() >= 100 - 16


@pytest.mark.parametrize(("earlier", "together"), [([SUSPEND], [FORCE, SUSPEND]), ([SUSPEND, FORCE], [SUSPEND, FORCE])])
def test_an_old_answer_and_a_crash_do_not_set_the_freezer_apart_from_the_record(node, earlier, together):
    job = started(node)
    for wish in earlier:
        node.settle()
        node.tell(job, wish)
    node.machine.actions_left = 1
    with pytest.raises(Crash), node.store.transaction():
        for wish in together:
            node.jobs.tell(job, wish)
        node.run_workers()
    node.restart()
    node.machine.mono += 1  # The record asks again for an answer that has not come.
    node.settle()
    is_suspended = together[-1] is SUSPEND
    assert (node.record(job).job.state == "suspended", bool(node.machine.frozen)) == (is_suspended, is_suspended)


def test_a_job_that_ran_between_two_suspensions_gets_its_postsuspend_hook_twice(node):
    job = started(node)
    node.tell(job, SUSPEND)
    node.settle()
    node.machine.end(f"{job}:hook-1", 0)
    node.settle()
    node.tell(job, FORCE)
    node.tell(job, SUSPEND)
    node.settle()
    assert f"{job}:hook-2" in node.machine.running()


def test_an_abandoned_hook_is_killed_although_a_crash_lost_the_first_kill(node):
    job = started(node)
    node.tell(job, SUSPEND)
    node.settle()
    node.machine.mono += 100
    node.machine.actions_left = 0
    with pytest.raises(Crash):
        node.settle()
    node.restart()
    node.settle()
    assert node.record(job).job.hooks[0].outcome == "timeout" and list(node.machine.children) == [job]


def test_the_stop_of_an_array_reaches_every_task_although_a_crash_cut_the_call_short(node):
    array = started(node, array="1-100%100")
    node.tell(array, msgspec.structs.replace(CANCEL, tasks_too=False))
    node.restart()
    node.machine.mono += 1
    node.settle()
    assert node.machine.terminated.total() == 100


def test_a_deadline_and_a_small_crowd_do_not_wait_for_a_large_crowd(node):
    limited, popular, quiet = started(node, time_seconds=5), started(node), started(node)
    crowd = [node.submit(after_ok=[popular]) for _ in range(600)]
    lone = node.submit(after_ok=[quiet])
    node.settle()
    node.machine.mono += 5
    for id in (popular, quiet):
        node.machine.end(id, 256)
    for _ in range(12):
        node.turn()
    assert [node.record(id).job.state for id in (limited, lone)] == ["stopping", "cancelled"]
    assert node.store.bookings.counts()["queued"] > 300
    node.restart()
    node.settle()
    assert {node.record(id).job.state for id in crowd} == {"cancelled"}


@pytest.mark.parametrize(("seconds", "state"), [(4, "failed"), (20, "timeout")])
def test_a_kill_past_the_time_limit_is_a_timeout_also_with_no_stop_on_record(node, seconds, state):
    job = started(node, time_seconds=5)
    node.machine.mono += seconds
    node.machine.end(job, 9)
    node.restart()
    node.settle()
    assert node.record(job).job.state == state
