"""The queue against a model: the real store, bookings and planner, with no process started."""

import tempfile

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from instar.messages import Job, Limits, Usage
from instard.backend import Support
from instard.config import model
from instard.jobs import arrays
from instard.jobs.bookings import Bookings, needs
from instard.jobs.gpus import GpuPool
from instard.jobs.queue import Queue
from instard.jobs.record import Record, Spec
from instard.jobs.table import JobTable
from instard.plugin import Gpu
from instard.store import Store

NODE = {"millicpus": 4000, "memory": 8, "gpus": 3, "slots": 5}
GPUS_PER_USER = 2


class QueueMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.db, self.owed, self.started, self.running = None, {}, [], {}
        self.restart()

    @rule()
    def restart(self):
        if self.db:
            self.db.release()
        store = Store(self.folder.name)
        self.db = store.database
        assert self.db.try_acquire() is None
        self.bookings = Bookings(self.db, store.tallies)
        self.table = JobTable(self.db, self.bookings, store.events, store.tallies, store.notifier)
        self.gpus = GpuPool({f"c 1:{n}": Gpu(f"gpu{n}", 1, n, n) for n in range(NODE["gpus"])}, enforce=False)
        per_user = model.PerUser(running=NODE["slots"], gpus=GPUS_PER_USER)
        config = model.Queue(max_running=NODE["slots"], cpus=4, memory=NODE["memory"], per_user=per_user)
        self.queue = Queue(self.db, self.bookings, config, self.gpus, lambda: 1000)

    @rule(
        uid=st.integers(1, 3),
        cpus=st.sampled_from([None, 0.5, 1, 3, 4]),
        memory=st.sampled_from([None, 1, 5, 8]),
        gpus=st.integers(0, GPUS_PER_USER),
        priority=st.integers(-1, 1),
        array=st.sampled_from([None, None, "0-3%2", "1,5"]),
    )
    def submit(self, uid, cpus, memory, gpus, priority, array):
        with self.db.transaction():
            id = str(self.table.next_number())
            job = Job(id, "", "", uid, "queued", [], {}, 0, Limits(memory, cpus=cpus), Usage())
            job.gpus, job.priority, job.array = gpus, priority, array and arrays.parse(array, 4)
            self.table.insert(Record(job), Spec({}, 0))
        self.owed[id] = [job, job.array.tasks if array else 1]
        self.schedule()

    def schedule(self):
        with self.db.transaction():
            while starts := self.queue.plan(3).starts:
                for id in map(str, starts):
                    self.check_overtaking(self.owed[id][0])
                    record = self.table.get(id)
                    record = self.table.next_task(record) if record.job.array else record
                    self.gpus.assign(record, self.bookings.booked_gpus(), Support())
                    record.job.state = "running"
                    self.table.save(record)
                    self.owed[id][1] -= 1
                    self.started.append(record.job.id)
                    self.running[record.job.id] = record.job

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
        record = self.table.get(self.running.pop(sorted(self.running)[pick % len(self.running)]).id)
        record.job.state, record.job.finished_at = "succeeded", 1.0
        with self.db.transaction():
            self.table.save(record)
        self.schedule()

    @invariant()
    def nothing_is_overbooked(self):
        assert self.bookings.booked() == {resource: self.used(resource) for resource in NODE}
        assert all(self.used(resource) <= most for resource, most in NODE.items())
        assert all(self.used("gpus", uid) <= GPUS_PER_USER for uid in (1, 2, 3))
        devices = [device for job in self.running.values() for device in job.gpu_devices]
        assert len(set(devices)) == len(devices) == self.used("gpus")

    @invariant()
    def the_first_in_line_does_not_wait_if_it_fits(self):
        if first := next(self.eligible(), None):
            fits = all(self.used(resource) + amount <= NODE[resource] for resource, amount in needs(first).items())
            assert not fits or self.used("gpus", first.uid) + first.gpus > GPUS_PER_USER
            assert self.queue.explainer()(self.table.get(first.id))

    def teardown(self):
        with self.folder:
            while self.running:
                self.finish(0)
            self.db.release()
            assert len(set(self.started)) == len(self.started) and not any(left for _, left in self.owed.values())
            assert all(self.table.get(id).job.state == "succeeded" for id in self.owed)


TestQueue = pytest.mark.long(QueueMachine.TestCase)
TestQueue.settings = settings(max_examples=60, stateful_step_count=40)
