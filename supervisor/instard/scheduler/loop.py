"""Starts the jobs whose turn has come, and chooses where each runs."""

import logging
import math

import msgspec
import trio

from instard.backend import Support
from instard.config import model
from instard.jobs.changes import Jobs
from instard.jobs.tasks import next_task
from instard.model import ids
from instard.model.events import Requeue, Start
from instard.model.job import Record
from instard.model.line import Entry
from instard.runner import clock, keeper_link
from instard.runner.actions import Runner
from instard.scheduler.parking import Parking
from instard.scheduler.planner import Plan
from instard.scheduler.queue import Queue
from instard.store import Store
from instard.worker import Slice, Worker

log = logging.getLogger(__name__)

_BATCH = 16
_UNTIMED_BATCH = 500
_FAIR_SECONDS = 30.0  # Running jobs add to their users' use, which can change the order.


class Scheduler(Worker):
    def __init__(self, store: Store, jobs: Jobs, queue: Queue, runner: Runner, config: model.Jobs) -> None:
        self.queue = queue
        self._store = store
        self._jobs = jobs
        self._keeper = runner.keeper
        self._groups = runner.groups
        self._config = config
        self._parking = Parking(store, queue)
        self._timed_up_to: int | None = 0
        self.alarm = store.queue.alarm

    @property
    def support(self) -> Support:
        """What can be enforced on a job that starts now."""
        return self._groups.trees.support

    def resume(self, nursery: trio.Nursery) -> None:
        self._parking.look_again()
        self.queue.occupants.forget()
        self._time_from_the_start()
        self.alarm.ring()

    def work(self) -> None:
        if not self._keeper.is_attached or self._keeper.is_congested:
            self.alarm.clear()
            self._store.notifier.subscribe(keeper_link.CHANGED, self.alarm.ring)
            return
        is_catching_up = self._parking.let_back() | self._add_time_limits()
        misfits: list[Entry] = []
        plan = self.queue.plan(_BATCH, misfits)
        self._parking.park(misfits)
        for id, number in plan.victims.items():
            self._jobs.tell(
                id, Requeue(f"preempted by job {number}", self._config.grace, is_preemption=True), ticks=False
            )
        if plan.starts and not self._start_all(plan):
            return
        # The starts have rung the alarm, but they make room for nobody.
        if len(plan.starts) < _BATCH and not (misfits or plan.victims or is_catching_up):
            self.alarm.clear()
            if len(plan.blocked) > 1 and self.queue.config.order == "fair":
                self.alarm.set(clock.now().mono + _FAIR_SECONDS)

    def can_skip_the_line(self, record: Record) -> bool:
        """For a new job. If nobody waits and it fits, any plan would start it, and the queue's tables are spared."""
        if record.job.array or record.is_deferred or not self._keeper.is_attached or self._keeper.is_congested:
            return False
        return self._store.queue.is_empty() and not self.queue.why_closed() and self.queue.has_room_for(record.job)

    def _start_all(self, plan: Plan) -> bool:
        """Returns whether the slice was enough."""
        share, records = Slice(), dict[int, Record | None]()
        with self._jobs.saving_arrays_once():
            for number in plan.starts:
                record = records[number] = records.get(number) or self._store.jobs.get(str(number))
                assert record
                job = next_task(self._store, record) if record.job.array else record
                if job:
                    self.start(job, array=record if record.job.array else None, plan=plan)
                if job is None or share.is_over():
                    return False
        return True

    def _time_from_the_start(self) -> None:
        self._timed_up_to = 0

    def _add_time_limits(self) -> bool:
        """The first release queues a job without its limit. Returns whether there are more to look at."""
        if self._timed_up_to is None:
            return False
        self._store.on_rollback(self._time_from_the_start)
        numbers, self._timed_up_to = self._store.queue.untimed(self._timed_up_to, _UNTIMED_BATCH)
        for record in filter(None, (self._store.jobs.get(str(number)) for number in numbers)):
            self._store.queue.set_seconds(int(record.job.id), record.job.time_seconds or math.inf)
        return self._timed_up_to is not None

    def on_failure(self, error: Exception) -> None:
        log.error("cannot record the start of a job: %s; trying again", error)

    def start(
        self, record: Record, gpus: list[str] | None = None, *, array: Record | None = None, plan: Plan | None = None
    ) -> None:
        """Also for what does not queue: a step, an instance, or a job that starts now. An instance brings its GPUs."""
        event = self._beside_its_job(record) if record.kind == "step" else self._place(record, gpus)
        if plan and (passed := plan.backfilled.get(int((array or record).job.id))):
            event = msgspec.structs.replace(event, overtook=passed)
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
