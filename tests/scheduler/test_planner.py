"""The queue against a model: the real store, bookings and scheduler, with no process started."""

import contextlib

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from instard.config import model
from instard.model.amounts import needs
from tests.support.simulation import Simulation

NODE = {"millicpus": 4000, "memory": 8, "gpus": 3, "slots": 5}
GPUS_PER_USER = 2


class QueueMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        per_user = model.PerUser(running=NODE["slots"], gpus=GPUS_PER_USER)
        config = model.Queue(max_running=NODE["slots"], cpus=4, memory=NODE["memory"], per_user=per_user)
        self.node = Simulation(queue=config, gpus=NODE["gpus"])
        self.owed, self.started, self.running = {}, [], {}
        self.restart()

    @rule()
    def restart(self):
        self.node.restart()
        start = self.node.scheduler.start

        def watched(record, **options):
            owed = self.owed[record.job.parent or record.job.id]
            self.check_overtaking(owed[0])
            start(record, **options)
            owed[1] -= 1
            self.started.append(record.job.id)
            self.running[record.job.id] = record.job

        self.node.scheduler.start = watched

    @rule(
        uid=st.integers(1, 3),
        cpus=st.sampled_from([None, 0.5, 1, 3, 4]),
        memory=st.sampled_from([None, 1, 5, 8]),
        gpus=st.integers(0, GPUS_PER_USER),
        priority=st.integers(-1, 1),
        array=st.sampled_from([None, None, "0-3%2", "1,5"]),
    )
    def submit(self, uid, cpus, memory, gpus, priority, array):
        id = self.node.submit(uid=uid, cpus=cpus, memory=memory, gpus=gpus, priority=priority, array=array)
        job = self.node.record(id).job
        self.owed[id] = [job, job.array.tasks if array else 1]
        self.node.settle()

    def used(self, resource, uid=None):
        return sum(needs(job)[resource] for job in self.running.values() if uid in (None, job.uid))

    def eligible(self):
        """In their order, the jobs that wait for nothing but room on the node."""
        for job, left in sorted(self.owed.values(), key=lambda owed: (-owed[0].priority, int(owed[0].id))):
            tasks = sum(each.parent == job.id for each in self.running.values())
            if left and not (job.array and tasks >= job.array.limit):
                yield job

    def check_overtaking(self, job):
        """Nothing starves: a later job takes nothing that the first in line needs."""
        first = next(self.eligible())
        if first.id != job.id and self.used("gpus", first.uid) + first.gpus <= GPUS_PER_USER:
            for resource, amount in needs(job).items():
                assert not amount or self.used(resource) + amount + needs(first)[resource] <= NODE[resource]

    @precondition(lambda self: self.running)
    @rule(pick=st.integers(0, 9))
    def finish(self, pick):
        self.node.machine.end(self.running.pop(sorted(self.running)[pick % len(self.running)]).id, 0)
        self.node.settle()

    @invariant()
    def nothing_is_overbooked(self):
        assert self.node.store.bookings.booked() == {resource: self.used(resource) for resource in NODE}
        assert all(self.used(resource) <= most for resource, most in NODE.items())
        assert all(self.used("gpus", uid) <= GPUS_PER_USER for uid in (1, 2, 3))
        devices = [device for job in self.running.values() for device in job.gpu_devices]
        assert len(set(devices)) == len(devices) == self.used("gpus")

    @invariant()
    def the_first_in_line_does_not_wait_if_it_fits(self):
        if first := next(self.eligible(), None):
            fits = all(self.used(resource) + amount <= NODE[resource] for resource, amount in needs(first).items())
            assert not fits or self.used("gpus", first.uid) + first.gpus > GPUS_PER_USER
            assert self.node.outlook().reason(self.node.record(first.id))

    def teardown(self):
        with contextlib.closing(self.node):
            while self.running:
                self.finish(0)
            assert len(set(self.started)) == len(self.started) and not any(left for _, left in self.owed.values())
            assert all(self.node.record(id).job.state == "succeeded" for id in self.owed)


TestQueue = pytest.mark.long(QueueMachine.TestCase)
TestQueue.settings = settings(max_examples=60, stateful_step_count=40)
