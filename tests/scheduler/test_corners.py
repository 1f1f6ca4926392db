"""Where backfill, preemption, caps and repairs meet: the real store and scheduler in virtual time."""

import contextlib
import math

import pytest

from instar.messages import Limits
from instard.config import model
from instard.model import events
from tests.support.simulation import Simulation

HOUR = 3600


@pytest.fixture
def node():
    config = model.Queue(cpus=8, memory=8, per_user=model.PerUser(cpus=8, gpus=3))
    with contextlib.closing(Simulation(queue=config, gpus=4)) as node:
        yield node


def submit(node, **options):
    id = node.submit(**options)
    node.settle()
    return id


def states(node, *ids):
    return [node.record(id).job.state for id in ids]


def test_nothing_is_preempted_for_a_job_that_can_be_backfilled(node):
    victim = submit(node, gpus=2, preemptible=True, priority=-1)
    submit(node, memory=8, time_seconds=8 * HOUR)
    first = submit(node, uid=2, memory=1, gpus=2)
    short = submit(node, uid=3, gpus=2, time_seconds=60)
    assert states(node, victim, first, short) == ["running", "queued", "running"]


def test_nothing_is_preempted_where_that_would_only_make_up_for_a_node_that_has_shrunk(node):
    submit(node, cpus=4)
    victims = [submit(node, uid=2, cpus=1, preemptible=True) for _ in range(4)]
    node.queue.config = model.Queue(cpus=4, memory=8)
    submit(node, uid=3, cpus=1, priority=1)
    assert states(node, *victims) == ["running"] * 4


def test_an_array_does_not_preempt_its_own_tasks(node):
    array = submit(node, cpus=4, array="0-3", preemptible=True, priority=-1, uid=2)
    node.queue.config = model.Queue(cpus=8, memory=8)
    node.tell(array, events.Amend(Limits(cpus=4), None, 0))
    node.settle()
    assert states(node, f"{array}_0", f"{array}_1") == ["running"] * 2


def test_a_preempted_job_does_not_slip_back_while_the_others_leave(node):
    victims = [submit(node, cpus=2, preemptible=True, priority=-1) for _ in range(4)]
    urgent = [node.submit(uid=2, cpus=4) for _ in range(2)]
    node.settle()
    for id in victims:
        node.machine.end(id, 15)
        node.settle()
    assert states(node, *victims, *urgent) == ["queued"] * 4 + ["running"] * 2
    assert [node.record(id).run.number for id in victims] == [2] * 4


def test_nothing_is_preempted_for_a_job_that_the_victims_end_would_put_behind_another(node):
    submit(node, uid=4, gpus=2, time_seconds=HOUR)
    victim = submit(node, gpus=2, preemptible=True, priority=-1, time_seconds=600)
    submit(node, gpus=3)
    submit(node, uid=2, gpus=2)
    assert states(node, victim) == ["running"]


def test_a_preempted_job_does_not_slip_back_while_a_cancelled_one_leaves(node):
    cancelled, victim = submit(node, cpus=6), submit(node, cpus=2, preemptible=True, priority=-1)
    node.tell(cancelled, events.AskStop("cancelled", "cancelled by ann", 60))
    submit(node, uid=2, cpus=4, array="0-1")
    node.machine.end(victim, 15)
    node.settle()
    assert states(node, victim) == ["queued"]


def test_a_job_that_is_stuck_does_not_count_as_room(node):
    stuck, victim = submit(node, cpus=4), submit(node, cpus=4, preemptible=True)
    node.machine.cgroups_fail = True
    node.tell(stuck, events.AskStop("cancelled", "cancelled by ann", 0))
    submit(node, uid=2, cpus=4, priority=1)
    assert states(node, victim) == ["running"]
    node.machine.mono += 11
    node.settle()
    assert states(node, victim) == ["stopping"]


def test_a_retry_does_not_undo_an_admins_suspension(node):
    id = submit(node, retries=1)
    node.tell(id, events.Suspend("root", True))
    node.settle()
    node.machine.end(id, 9)
    node.settle()
    assert (node.record(id).job.state, node.record(id).held_by_admin) == ("queued", True)


@pytest.mark.parametrize("since", ["nothing", "a drain", "a job of higher priority", "a first for another resource"])
def test_a_backfilled_job_cannot_outlive_its_limit_past_the_job_that_it_passed(node, since):
    if since == "a first for another resource":
        submit(node, uid=4, memory=8)
        submit(node, uid=4, memory=1)
    submit(node, cpus=4, time_seconds=HOUR)
    passed = submit(node, uid=2, cpus=8)
    short = node.record(submit(node, uid=3, cpus=2, time_seconds=60))
    if since == "a job of higher priority":
        submit(node, uid=5, cpus=4, priority=1)
    with node.store.transaction():
        node.queue.set_drained("drained" if since == "a drain" else None)
    delayed = [node.queue.whom_it_would_delay([short], extra) for extra in (60, HOUR, math.inf)]
    assert delayed == [None, int(passed), int(passed)]


def test_nor_past_one_that_waits_for_its_users_cap(node):
    submit(node, gpus=1, time_seconds=HOUR)
    capped = submit(node, gpus=3)
    short = node.record(submit(node, gpus=1, time_seconds=60))
    assert node.queue.whom_it_would_delay([short], HOUR) == int(capped)


def test_a_job_that_passed_nobody_can_have_more_time(node):
    early = node.record(submit(node, cpus=4, time_seconds=HOUR))
    submit(node, uid=2, cpus=8)
    assert node.queue.whom_it_would_delay([early], math.inf) is None


def test_a_cancelled_job_is_not_retried_after_its_record_was_set_aside(node):
    id = submit(node, retries=3)
    node.tell(id, events.AskStop("cancelled", "cancelled by ann", 5))
    node.machine.keeper.resync = lambda: None
    node.store.suspect(id, ValueError("bad"))
    node.job_loop.alarm.ring()
    node.settle()
    node.machine.end(id, 15)
    node.settle()
    assert node.record(id).is_finished and node.machine.executed.total() == 1


@pytest.mark.parametrize("arrays", [["0-1"], [None, None]])
def test_a_preempted_job_does_not_slip_into_the_room_of_the_second_in_a_lane(arrays):
    with contextlib.closing(Simulation(queue=model.Queue(cpus=8, memory=8), gpus=2)) as node:
        slow = submit(node, uid=4, gpus=2)
        submit(node, uid=4, cpus=4)
        victim = submit(node, cpus=2, preemptible=True, priority=-1)
        node.tell(slow, events.AskStop("cancelled", "cancelled by ann", 60))
        for array in arrays:
            submit(node, uid=2, cpus=2, gpus=1, array=array)
        node.machine.end(victim, 15)
        node.settle()
        assert states(node, victim) == ["queued"]


def test_a_victim_whose_user_would_take_the_room_is_passed_over_for_another():
    config = model.Queue(cpus=8, memory=8, per_user=model.PerUser(gpus=2))
    with contextlib.closing(Simulation(queue=config, gpus=4)) as node:
        running = []
        for uid in 3, 3, 1, 1:
            running.append(submit(node, uid=uid, gpus=1, preemptible=True, priority=-1))
            node.machine.mono += 1
        submit(node, uid=3, gpus=1, preemptible=True, priority=-1)
        submit(node, uid=1, gpus=1)
        urgent = submit(node, uid=2, gpus=1)
        assert states(node, *running) == ["running", "stopping", "running", "running"]
        node.machine.end(running[1], 15)
        node.settle()
        assert states(node, urgent) == ["running"]


def test_nothing_is_preempted_for_a_job_that_another_victim_comes_back_ahead_of(node):
    large, small = submit(node, cpus=6, preemptible=True), submit(node, cpus=2, preemptible=True, priority=-1)
    urgent = node.submit(uid=2, cpus=6, priority=1)
    submit(node, uid=3, cpus=2)
    assert states(node, large, small) == ["stopping", "running"]
    node.machine.end(large, 15)
    node.settle()
    assert states(node, large, small, urgent) == ["queued", "running", "running"]


def test_a_job_that_gets_stuck_after_its_own_exit_wakes_the_scheduler(node):
    stuck, victim = submit(node, cpus=4), submit(node, cpus=4, preemptible=True)
    node.machine.cgroups_fail = True
    node.machine.end(stuck, 0)
    node.settle()
    submit(node, uid=2, cpus=4, priority=1)
    assert states(node, victim) == ["running"]
    while not node.record(stuck).job.reason:
        node.machine.mono += 1
        node.settle()
    assert states(node, victim) == ["stopping"]
