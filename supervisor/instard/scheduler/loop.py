"""Starts the jobs whose turn has come, and chooses where each runs."""

import logging

import trio

from instard.backend import Support
from instard.config import model
from instard.jobs.changes import Jobs
from instard.model import ids
from instard.model.events import Start
from instard.model.job import Record
from instard.runner import keeper_link
from instard.runner.actions import Runner
from instard.scheduler.parking import Parking
from instard.scheduler.queue import Queue
from instard.store import Store
from instard.store.queue import Entry
from instard.worker import Slice, Worker

log = logging.getLogger(__name__)

_BATCH = 16


class Scheduler(Worker):
    def __init__(self, store: Store, jobs: Jobs, queue: Queue, runner: Runner, config: model.Jobs) -> None:
        self.queue = queue
        self._store = store
        self._jobs = jobs
        self._keeper = runner.keeper
        self._groups = runner.groups
        self._config = config
        self._parking = Parking(store, queue)
        self.alarm = store.queue.alarm

    @property
    def support(self) -> Support:
        """What can be enforced on a job that starts now."""
        return self._groups.trees.support

    def resume(self, nursery: trio.Nursery) -> None:
        self._parking.look_again()
        self.alarm.ring()

    def work(self) -> None:
        if not self._keeper.is_attached or self._keeper.is_congested:
            self.alarm.clear()
            self._store.notifier.subscribe(keeper_link.CHANGED, self.alarm.ring)
            return
        is_unparking = self._parking.let_back()
        misfits: list[Entry] = []
        starts, share = self.queue.plan(_BATCH, misfits).starts, Slice()
        self._parking.park(misfits)
        for number in starts:
            record = self._store.jobs.get(str(number))
            assert record
            job = self._jobs.next_task(record) if record.job.array else record
            if job:
                self.start(job, array=record if record.job.array else None)
            if job is None or share.is_over():
                return
        # The starts have rung the alarm, but they make room for nobody.
        if len(starts) < _BATCH and not misfits and not is_unparking:
            self.alarm.clear()

    def on_failure(self, error: Exception) -> None:
        log.error("cannot record the start of a job: %s; trying again", error)

    def start(self, record: Record, gpus: list[str] | None = None, *, array: Record | None = None) -> None:
        """Also for what does not queue: a step, an instance, or a job that starts now. An instance brings its GPUs."""
        event = self._beside_its_job(record) if record.kind == "step" else self._place(record, gpus)
        self._jobs.apply(record, event, array=array)

    def _place(self, record: Record, gpus: list[str] | None) -> Start:
        job, trees, reservations = record.job, self._groups.trees, self.queue.reservations
        if gpus is None:
            gpus = reservations.free_for_jobs()[: job.gpus] if job.gpus else []
        grant = reservations.pool.grant(gpus, trees.support)
        return Start(
            tree=trees.current.key,
            cgroup=self._path(trees.current.key, record),
            rlimits=job.rlimits if job.service else self._config.rlimits | job.rlimits,
            denied_devices=[*self._config.deny_devices, *grant.hidden] or None,
            gpu_keys=grant.keys,
            gpu_devices=grant.names,
            gpu_env=grant.env,
        )

    def _beside_its_job(self, step: Record) -> Start:
        job = self._store.jobs.get(step.job.parent or "")
        assert job
        return Start(
            tree=job.run.tree,
            cgroup=self._path(job.run.tree or "", step),
            rlimits=self._config.rlimits | step.job.rlimits,
            gpu_env=job.run.gpu_env,
            oom_before=self._groups.of(job).usage().oom_kills,
        )

    def _path(self, tree: str, record: Record) -> str | None:
        return self._groups.trees.group(tree, ids.cgroup_of(record), None).path
