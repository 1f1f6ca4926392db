"""The real store, job loop and scheduler in virtual time, over a keeper and cgroups that exist only in memory."""

import tempfile
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from instar.messages import Job, Limits, Usage
from instard.api.lookup import outcomes
from instard.backend import Support
from instard.cgroups.capacity import of_host
from instard.config import model
from instard.gpus.pool import GpuPool
from instard.jobs.changes import Jobs
from instard.jobs.loop import JobLoop
from instard.model import arrays, effects, events, ids
from instard.model.clock import AT_ONCE, Now
from instard.model.job import Exit, Record, Run, Spec
from instard.plugin import Gpu
from instard.runner import clock
from instard.runner.messages import KeeperState
from instard.scheduler.loop import Scheduler
from instard.scheduler.outlook import Outlook
from instard.scheduler.queue import Queue
from instard.scheduler.reservations import Reservations
from instard.store import Store


class Crash(BaseException):
    """The daemon is killed between two actions."""


class Machine:
    """What outlives a daemon: the clock, the keeper and the cgroups. It stands in for the runner."""

    def __init__(self):
        self.mono, self.boot, self.epoch = 1000.0, "boot-1", 1e9
        self.children, self.unsent = {}, []  # The keeper's reports by child, and the children it has news of.
        self.cgroups, self.frozen = {}, set()  # The processes in each cgroup.
        self.executed, self.terminated, self.statuses = Counter(), Counter(), {}
        self.actions_left = None  # Before the daemon is killed.
        self.cgroups_fail = False
        self.keeper = SimpleNamespace(is_attached=True, is_congested=False, abilities=None)
        self.keeper.ask_report, self.keeper.forget = self.unsent.append, self.forget
        trees = SimpleNamespace(current=SimpleNamespace(key="tree"), support=Support())
        trees.group = lambda tree, name, leader: SimpleNamespace(path=name)
        self.groups = SimpleNamespace(trees=trees, of=self.group_of)

    def now(self):
        return Now(self.mono, self.epoch + self.mono, self.boot)

    def group_of(self, record):
        return SimpleNamespace(is_empty=lambda: not self.cgroups.get(ids.cgroup_of(record)), usage=Usage)

    def running(self):
        return sorted(id for id, child in self.children.items() if "exit" not in child)

    def report(self, id):
        return events.Report(**{"started": True, "output_is_stored": False, **self.children[id]})

    def take_reports(self):
        reports = [self.report(id) for id in self.unsent if id in self.children]
        self.unsent.clear()
        return reports

    def state(self):
        self.unsent.clear()
        ended = [self.report(id) for id, child in self.children.items() if "exit" in child]
        return KeeperState(None, self.running(), ended, {})

    def fork(self, id, cgroup=None):
        if id not in self.children:
            self.executed[id] += 1
            pid = 100 + self.executed.total()
            self.children[id] = {"id": id, "boot": self.boot, "pid": pid, "ticks": pid, "at": 1, "mono": self.mono}
            if cgroup:
                self.cgroups[cgroup] = {id}
        self.unsent.append(id)

    def end(self, id, status, *, leftover=False):
        self.statuses[id] = status
        self.children[id]["exit"] = Exit(status, self.now().wall, self.mono)
        for members in self.cgroups.values():
            if id in members:
                members.remove(id)
                members.update(["leftover"] if leftover else [])
        self.unsent.append(id)

    def forget(self, id):
        if "exit" in self.children.get(id, ()):
            del self.children[id]

    def reboot(self):
        for id in self.running():
            self.end(id, None)
        self.boot, self.cgroups, self.frozen = f"{self.boot}+", {}, set()

    def has_exited(self, record):
        return False

    def look(self, record):
        if self.cgroups_fail:
            return events.GroupFailed("busy")
        members = self.cgroups.get(ids.cgroup_of(record), ())
        return events.Seen(not members, [1] * len(members))

    def perform(self, record, action):
        if self.actions_left == 0:
            raise Crash
        self.actions_left = self.actions_left and self.actions_left - 1
        child, cgroup = ids.child_of(record), ids.cgroup_of(record)
        match action:
            case effects.Launch() if self.cgroups_fail:
                return events.LaunchFailed("cannot make its cgroup")
            case effects.Freeze() | effects.Thaw() | effects.Kill() | effects.RemoveGroup() if self.cgroups_fail:
                return events.GroupFailed("busy")
            case effects.Launch():
                self.fork(child, cgroup)
            case effects.LaunchHook(chain):
                self.fork(chain.child)
            case effects.KillHook(leader):
                for id in self.running():
                    if self.children[id]["pid"] == leader.pid:
                        self.end(id, 9)
            case effects.AskReport(id):
                self.unsent.append(id)
            case effects.CloseOutput() if child in self.children:
                self.children[child]["output_is_stored"] = True
                self.unsent.append(child)
            case effects.Forget(id):
                self.forget(id)
            case effects.Terminate():
                self.terminated[child] += 1
                self.frozen.discard(cgroup)
            case effects.Kill():
                if child in self.running():
                    self.end(child, 9)
                self.cgroups.get(cgroup, set()).clear()
            case effects.Freeze():
                self.frozen.add(cgroup)
                return events.FreezeTried(True, 1)
            case effects.Thaw():
                self.frozen.discard(cgroup)
                return events.Thawed()
            case effects.RemoveGroup():
                assert not self.cgroups.pop(cgroup, None), "a cgroup was removed with processes in it"
                self.frozen.discard(cgroup)
                return events.Removed()


class Simulation:
    def __init__(self, *, queue=None, hooks=(), gpus=0):
        self.machine, self.store = Machine(), None
        self.settings = model.Jobs()
        self._queue, self._hooks, self._gpus = queue or model.Queue(cpus=4, memory=8), hooks, gpus
        self._folder = tempfile.TemporaryDirectory()
        self._clock = mock.patch.object(clock, "now", self.machine.now)
        self._clock.start()
        self.restart()

    def close(self):
        self._clock.stop()
        self.store.release()
        self._folder.cleanup()

    def restart(self):
        """A new daemon, which knows only the store and what the keeper tells it."""
        if self.store:
            self.store.release()
        machine, self.store = self.machine, Store(self._folder.name)
        store, machine.actions_left = self.store, None
        store.rows("PRAGMA synchronous = OFF")
        assert store.try_acquire() is None
        pool = GpuPool({f"c 1:{n}": Gpu(f"gpu{n}", 1, n, n) for n in range(self._gpus)}, enforce=False)
        self.jobs = Jobs(store, machine, model.Config(queue=self._queue), self._hooks)
        self.queue = Queue(store, self._queue, Reservations(store, pool), lambda: 1000, of_host)
        self.scheduler = Scheduler(store, self.jobs, self.queue, machine, self.settings)
        self.job_loop = JobLoop(store, self.jobs, machine, self.settings.grace)
        for worker in (self.job_loop, self.scheduler):
            worker.resume(None)
        self.job_loop.on_attached(machine.state())

    def submit(self, *, uid=1, array=None, cpus=None, memory=None, hold=None, step_of=None, **fields):
        store = self.store
        with store.transaction():
            parent = step_of and store.jobs.get(step_of)
            id = self.jobs.next_step_id(parent) if parent else str(store.jobs.next_number())
            job = Job(id, "", "", uid, "queued", [], {}, 0, Limits(memory, cpus=cpus), Usage(), **fields)
            job.parent, job.array = step_of, array and arrays.parse(array, 4)
            record = Record(job, Run(parent.run.number if parent else 1, hold_until=hold and self.machine.mono + hold))
            if dependencies := {*job.after_ok, *job.after_any, *job.after_fail}:
                store.waits.add(id, outcomes(store, dependencies), wants_failure=bool(job.after_fail))
                record.is_waiting, record.wake = True, AT_ONCE
            if job.begin_at:
                record.awaits_begin, record.wake = True, AT_ONCE
            record.bars_downgrade = bool(job.retries or job.preemptible or job.begin_at)
            self.jobs.add(record, Spec({}, 0))
            if parent or hold:
                self.scheduler.start(record)
        return id

    def tell(self, id, event):
        with self.store.transaction():
            self.jobs.tell(id, event)

    def run_workers(self):
        """Only those whose alarm has rung, as in the daemon, so a missed alarm leaves a job stuck."""
        for worker in (self.job_loop, self.scheduler):
            if worker.alarm.at <= self.machine.mono:
                self.store.on_rollback(worker.alarm.ring)
                worker.work()

    def turn(self):
        self.job_loop.on_reports(self.machine.take_reports())
        with self.store.transaction():
            self.run_workers()

    def settle(self):
        """Turns, until nothing more can happen without time passing."""
        for _ in range(500):
            if not self.machine.unsent and min(self.job_loop.alarm.at, self.scheduler.alarm.at) > self.machine.mono:
                return
            self.turn()
        raise AssertionError("the loop spins")

    def outlook(self):
        return Outlook(self.store, self.queue)

    def record(self, id):
        return self.store.jobs.get(id)

    def records(self):
        return [self.record(id) for (id,) in self.store.rows("SELECT id FROM jobs ORDER BY seq")]
