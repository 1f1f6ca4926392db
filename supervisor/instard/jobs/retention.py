"""Pruning finished jobs and their logs, a few at a time."""

import time

import msgspec

from instar.messages import Job
from instard.config import model
from instard.jobs.logs import Log, folder_of
from instard.jobs.record import Record
from instard.keeper import logs
from instard.store.database import Database
from instard.store.keys import RetryKeys
from instard.store.tallies import Tallies

LEDGER_SECONDS = 400 * 86400
_SPARED_SECONDS = 60.0  # From the rule by number, so that a job's waiter can still ask about it.
_BATCH = 32
_INSTANCES_KEPT = 10


class Retention:
    def __init__(
        self, database: Database, tallies: Tallies, keys: RetryKeys, config: model.Retention, state_dir: str
    ) -> None:
        self._db = database
        self._tallies = tallies
        self._keys = keys
        self._config = config
        self._state_dir = state_dir

    def prune(self) -> float:
        """Returns how long nothing more will be due, unless the number of jobs grows."""
        rows = self._db.rows(
            "SELECT id, finished_at FROM jobs WHERE finished_at IS NOT NULL AND parent IS NULL"
            " ORDER BY finished_at LIMIT 1"
        )
        if not rows:
            return min(self._config.time, _SPARED_SECONDS)
        (id, finished_at), kept_for = rows[0], self._config.time
        if self._tallies.get("kept", "") > self._config.jobs:
            kept_for = min(kept_for, _SPARED_SECONDS)
        if (left := finished_at + kept_for - time.time()) > 0:
            return min(left, _SPARED_SECONDS)
        with self._db.transaction():
            if self._delete(id, _BATCH) > 0:
                self._tallies.add("kept", "", -1)
            self._prune_ledger()
        return 0

    def _prune_ledger(self) -> None:
        sql = "DELETE FROM ledger WHERE rowid < (SELECT min(rowid) + ? FROM ledger) AND finished_at < ?"
        self._db.write(sql, 2 * _BATCH, time.time() - LEDGER_SECONDS)

    def prune_instances(self, service: str, slots: int | None) -> None:
        """A service keeps its last few, so that a crash loop pushes out nobody's jobs. With None, it is gone."""
        sql = "SELECT id FROM jobs WHERE parent = ? AND finished_at > 0 ORDER BY finished_at DESC LIMIT ? OFFSET ?"
        for (id,) in self._db.rows(sql, service, _BATCH, _INSTANCES_KEPT + 2 * (slots or 0)):
            self._delete(id, _BATCH)
            self._prune_ledger()
        if slots is None:
            self._tallies.add(
                "kept", "", self._db.write("UPDATE jobs SET parent = NULL WHERE parent = ?", service).rowcount
            )

    def _delete_log_of_service(self, job: Job) -> None:
        """With the last instance that wrote to it, once the service is gone."""
        if not self._db.value("SELECT 1 FROM services WHERE name = ?", job.service):
            log = Log(self._state_dir, job.service or "")
            if all(entry.at <= (job.finished_at or 0) + 1 for entry in log.before(log.end())[0][:1]):
                logs.delete(log.folder)

    def _delete(self, id: str, budget: int) -> int:
        """Its tasks and steps first. Returns what is left of `budget`, or 0 if the job is not gone yet."""
        for (member,) in self._db.rows("SELECT id FROM jobs WHERE parent = ? LIMIT ?", id, budget + 1):
            if (budget := self._delete(member, budget)) <= 1:
                return 0
        record = msgspec.json.decode(self._db.value("SELECT body FROM jobs WHERE id = ?", id), type=Record)
        if record.job.service:
            self._delete_log_of_service(record.job)
        else:
            logs.delete(folder_of(self._state_dir, id))
        self._db.write("DELETE FROM jobs WHERE id = ?", id)
        self._db.write("DELETE FROM parts WHERE id = ?", id)
        self._keys.forget(id)
        if not record.job.parent:  # An array's counts include the tasks that never had a record.
            for state, count in (record.job.array.counts if record.job.array else {record.job.state: 1}).items():
                self._tallies.add("jobs", state, -count)
        elif record.kind == "step":
            self._tallies.add("jobs", record.job.state, -1)
        return max(budget - 1, 1)
