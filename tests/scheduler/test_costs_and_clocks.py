"""The real store and scheduler in virtual time: what a pass reads, positions, and a clock that is set."""

import contextlib
import random

import pytest

from instard.config import model
from tests.support.simulation import Simulation


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:
        yield lambda **config: stack.enter_context(contextlib.closing(Simulation(queue=model.Queue(**config))))


def test_a_pass_does_no_more_work_for_a_longer_queue(make):
    node, steps = make(cpus=4, memory=8, order="fair"), []
    node.submit(cpus=2, time_seconds=60)
    node.settle()
    node.submit(cpus=4, priority=1)
    for count in (60, 2000):
        with node.store.transaction():
            for number in range(count):
                node.submit(uid=number % 3, cpus=1 + number % 4, time_seconds=100 + number)
        node.settle()
        counted = []
        node.store.connection.set_progress_handler(lambda counted=counted: counted.append(1), 1)
        node.scheduler.alarm.ring()
        node.turn()
        steps.append(len(counted))
        node.store.connection.set_progress_handler(None, 1)
    assert steps[0] > 100 and steps[1] <= steps[0] * 1.1


@pytest.mark.parametrize("order", ["fifo", "fair"])
def test_positions_are_the_order_in_which_the_jobs_are_tried(make, order):
    node, chance = make(cpus=4, memory=8, order=order, max_running=3), random.Random(1)
    for uid in (2, 2, 1):
        node.submit(uid=uid)
    node.settle()
    jobs = [
        node.record(
            node.submit(uid=chance.randint(1, 3), priority=chance.randint(-1, 1), cpus=chance.choice([None, 1]))
        )
        for _ in range(40)
    ]
    ranks = {3: 0, 1: 1, 2: 2} if order == "fair" else {}
    expected = sorted(jobs, key=lambda each: (-each.job.priority, ranks.get(each.job.uid, 0), int(each.job.id)))
    outlook = node.outlook()
    chance.shuffle(jobs)
    assert [outlook.position(each) for each in jobs] == [expected.index(each) + 1 for each in jobs]


def test_use_fades_by_its_half_life(make):
    node = make(cpus=4, memory=8, order="fair", half_life=1000)
    node.submit(cpus=2)
    node.settle()
    node.machine.mono += 1000
    running = node.queue.ranks().of(1)
    node.machine.end("1", 0)
    node.settle()
    ended = node.queue.ranks().of(1)
    node.machine.mono += 2000
    node.restart()
    assert (running, ended, node.queue.ranks().of(1)) == pytest.approx((361.2, 360.7, 90.2), abs=0.1)


def test_many_short_runs_count_as_one_long_one(make):
    node = make(cpus=4, memory=8, order="fair", half_life=1000)
    long = node.submit(uid=1, cpus=1)
    for _ in range(40):
        short = node.submit(uid=2, cpus=1)
        node.settle()
        node.machine.mono += 0.3
        node.machine.end(short, 0)
        node.settle()
    node.machine.end(long, 0)
    node.settle()
    assert node.queue.ranks().of(2) == pytest.approx(node.queue.ranks().of(1), rel=0.001)


@pytest.mark.parametrize("array", [None, "0"])
@pytest.mark.parametrize("how", ["forward", "back", "reboot"])
def test_a_time_to_begin_follows_the_date(make, how, array):
    node = make(cpus=4, memory=8)
    machine, id = node.machine, node.submit(begin_at=node.machine.now().wall + 3600, array=array)
    node.settle()
    if how == "reboot":
        machine.reboot()
        machine.mono, machine.epoch = 5, machine.now().wall + 1800
        node.restart()
    else:
        machine.epoch += 1800 if how == "forward" else -1800
    while node.record(id).job.state == "queued":
        machine.mono += 5
        node.settle()
    assert 0 <= machine.now().wall - node.record(id).job.begin_at <= 5


def test_jobs_that_the_first_release_queued_are_backfilled_too(make):
    node = make(cpus=4, memory=8)
    node.submit(cpus=2, time_seconds=600)
    node.submit(cpus=4)
    short = node.submit(cpus=1, time_seconds=60)
    with node.store.transaction():
        node.store.write("REPLACE INTO queue SELECT * FROM queue")
    assert node.store.rows("SELECT DISTINCT seconds FROM line") == [(None,)]
    node.restart()
    node.settle()
    assert node.record(short).job.state == "running"
