"""Submits the job of each slot. The job and the slot's mark are one commit, so a slot cannot run twice."""

import logging
import math
import time
from collections.abc import Callable, Container

import trio

from instar.messages import Finding
from instard.backend import Support
from instard.config import model
from instard.jobs import retention
from instard.jobs.changes import Jobs
from instard.model import timetable
from instard.model.clock import DATE_CHECK_SECONDS
from instard.model.events import AskStop, Refuse
from instard.model.job import Record
from instard.model.timetable import Timetable
from instard.runner import clock
from instard.scheduler.queue import Queue
from instard.schedules import checks
from instard.schedules.plan import Planned
from instard.store import Store, topics
from instard.worker import Alarm, Slice, Worker

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_JOBS_KEPT = 100  # Of each schedule, so that a frequent one pushes out nobody's jobs.


class Schedules(Worker):
    def __init__(self, planned: dict[str, Planned], store: Store, jobs: Jobs, queue: Queue, config: model.Jobs) -> None:
        self._queue = queue
        self.planned = planned
        self._store = store
        self._jobs = jobs
        self._config = config
        self._quiet: dict[str, tuple[float, float]] = {}  # The dates between which a schedule has nothing to do.
        self.is_applied = False
        self.alarm = Alarm()
        self.may_submit: Callable[[bool], bool] = lambda needs_this_release: True

    def findings(self, support: Support) -> list[Finding]:
        pool = self._queue.reservations.pool
        return list(checks.findings(self.planned.values(), self._config, support, pool, self._queue.why_never))

    def apply(self, *, was_down: bool, were_configured: Container[str]) -> None:
        """In the transaction of this generation's verdict. The first release leaves the timetables as they are."""
        tables, now = self._store.schedules, clock.now().wall
        for name in set(tables.names()) - self.planned.keys():
            tables.delete(name)
        for planned in self.planned.values():
            table = self._table(planned)
            if table.rhythm != planned.rhythm or planned.name not in were_configured:  # It owes nothing for the past.
                table.through = planned.loaded_at
            if was_down:
                timetable.skip_downtime(table, planned.slots, now, catch_up=planned.settings.catch_up)
            table.rhythm, table.digest = planned.rhythm, planned.digest
            tables.save(table)
        self._store.after_commit(self._begin)

    def _begin(self) -> None:
        self.is_applied = True
        self._quiet.clear()
        self.alarm.ring()

    def _table(self, planned: Planned) -> Timetable:
        return self._store.schedules.get(planned.name) or Timetable(planned.name, planned.rhythm, "", planned.loaded_at)

    def is_in_force(self, planned: Planned) -> bool:
        """On probation, only what the generation before would have run too."""
        return self.is_applied or self._table(planned).digest == planned.digest

    def may_start(self, planned: Planned) -> bool:
        return self.is_in_force(planned) and self.may_submit(planned.bars_downgrade or not self.is_applied)

    def work(self) -> None:
        self.alarm.clear()
        self._store.on_rollback(self._quiet.clear)
        share, now = Slice(), clock.now()
        for name, planned in self.planned.items():
            since, until = self._quiet.get(name, (math.inf, 0))
            if since <= now.wall < until:
                self.alarm.set(now.mono + min(until - now.wall, DATE_CHECK_SECONDS))
            elif self._review(planned) and share.is_over():
                self.alarm.ring()
                return

    def resume(self, nursery: trio.Nursery) -> None:
        self._quiet.clear()
        self.alarm.ring()

    def on_failure(self, error: Exception) -> None:
        log.error("cannot submit the job of a schedule: %s; trying again", error)

    def _review(self, planned: Planned) -> bool:
        """Returns whether it has come any further."""
        if not self.is_in_force(planned):
            return False
        table, now = self._table(planned), clock.now()
        if table.through > now.wall:  # The clock was set back.
            table.through = now.wall
            self._store.schedules.save(table)
        slot = timetable.next_slot(table, planned.slots, now.wall)
        if slot is None or slot > now.wall:
            self._quiet[planned.name] = table.through, slot or math.inf
            self.alarm.ring()
            return True
        if not self.may_start(planned):
            self.alarm.set(now.mono + _RETRY_SECONDS)
            return False
        in_the_way = self.make_way(planned)
        if in_the_way and in_the_way.job.submitted_at > slot:  # That one was late, which is not this slot's fault.
            self._store.notifier.subscribe(topics.state_of(in_the_way.job.id), self.alarm.ring)
            return False
        self._quiet.pop(planned.name, None)
        timetable.take(table, planned.slots, slot, now.wall)
        self._store.tallies.add("schedule slots", f"{planned.name} {'skipped' if in_the_way else 'submitted'}")
        if in_the_way:
            self._skip(table, in_the_way)
        else:
            self._submit(planned, table)
        self.alarm.ring()
        return True

    def _skip(self, table: Timetable, in_the_way: Record) -> None:
        table.skipped += 1
        self._store.schedules.save(table)
        if table.skipped == 1:
            line = f"schedule {table.name} skips its slots until job {in_the_way.job.id} has finished"
            self._store.after_commit(lambda: log.warning("%s", line))

    def last_job(self, planned: Planned) -> Record | None:
        jobs = self._table(planned).jobs
        return self._store.jobs.get(jobs[-1]) if jobs else None

    def make_way(self, planned: Planned) -> Record | None:
        """Returns the job that keeps the next from being submitted. One that can never start is cancelled."""
        last = self.last_job(planned)
        if last and last.job.state == "queued" and (why := self._queue.why_never(last.job)):
            self._jobs.apply(last, AskStop("cancelled", f"cancelled for its schedule's next job, as it {why}", 0))
        return last if last and not last.is_finished and not planned.settings.overlap else None

    def next_at(self, planned: Planned) -> float | None:
        return timetable.next_slot(self._table(planned), planned.slots, time.time())

    def skipped(self, planned: Planned) -> int:
        return self._table(planned).skipped

    def start(self, planned: Planned) -> str:
        """Outside its slots."""
        return self._submit(planned, self._table(planned))

    def _submit(self, planned: Planned, table: Timetable) -> str:
        job, spec, problem = planned.job(self._config)
        job.id, job.submitted_at = str(self._store.jobs.next_number()), clock.now().wall
        record = Record(job, bars_downgrade=planned.bars_downgrade)
        self._jobs.add(record, spec)
        if problem:
            self._jobs.apply(record, Refuse(problem))
        table.jobs, table.skipped = [*table.jobs, job.id], 0
        if self.is_applied:  # A rollback could not bring a job back.
            self._prune(table)
        self._store.schedules.save(table)
        return job.id

    def _prune(self, table: Timetable) -> None:
        """Ordinary retention takes one that is left here."""
        for id in table.jobs[:-_JOBS_KEPT]:
            record = self._store.jobs.get(id)
            if record and record.is_finished and record.job.schedule == table.name:
                retention.prune(self._store, id, Slice())
        table.jobs = table.jobs[-_JOBS_KEPT:]
