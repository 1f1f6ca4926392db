"""Pruning finished jobs and their logs, a few at a time.

A log is deleted before the commit. On a full disk that makes the room for it, and a crash in between leaks nothing.
"""

import logging
import time

from instar.messages import Job
from instard.config import model
from instard.keeper import logs
from instard.logs.log import Log, folder_of
from instard.store import Store
from instard.worker import Alarm, Worker

log = logging.getLogger(__name__)

LEDGER_SECONDS = 400 * 86400
_SPARED_SECONDS = 60.0  # The rule by number spares a job for so long, so that its waiter can still ask about it.
_BATCH = 32
_INSTANCES_KEPT = 10


class Retention(Worker):
    def __init__(self, store: Store, config: model.Retention) -> None:
        self._store = store
        self._config = config
        self._is_allowed = False
        self.alarm = Alarm()

    def allow(self) -> None:
        """This comes after the verdict, because a rollback could not bring anything back."""
        self._is_allowed = True
        self.alarm.ring()

    def work(self) -> None:
        self.alarm.clear()
        if self._is_allowed:
            self.alarm.set(time.monotonic() + self._prune())

    def on_failure(self, error: Exception) -> None:
        log.error("cannot prune finished jobs: %s; trying again", error)

    def _prune(self) -> float:
        """Returns how long nothing more will be due, unless the number of jobs grows."""
        store, kept_for = self._store, self._config.time
        first = store.jobs.first_to_prune()
        if first is None:
            return min(kept_for, _SPARED_SECONDS)
        id, finished_at = first
        if store.tallies.get("kept", "") > self._config.jobs:
            kept_for = min(kept_for, _SPARED_SECONDS)
        left = finished_at + kept_for - time.time()
        if left > 0:
            return min(left, _SPARED_SECONDS)
        if _delete(store, id, _BATCH) > 0:
            store.tallies.add("kept", "", -1)
        _prune_ledger(store)
        return 0


def prune_instances(store: Store, service: str, slots: int | None) -> None:
    """A service keeps its last few, so that a crash loop pushes out nobody's jobs. With None, the service is gone."""
    for id in store.jobs.old_instances(service, kept=_INSTANCES_KEPT + 2 * (slots or 0), limit=_BATCH):
        _delete(store, id, _BATCH)
        _prune_ledger(store)
    if slots is None:
        store.tallies.add("kept", "", store.jobs.disown_instances(service))


def _prune_ledger(store: Store) -> None:
    store.ledger.prune(time.time() - LEDGER_SECONDS, 2 * _BATCH)


def _delete(store: Store, id: str, budget: int) -> int:
    """Its tasks and steps go first. Returns what is left of `budget`, or 0 if the job is not gone yet."""
    for member in store.jobs.all_member_ids(id, budget + 1):
        budget = _delete(store, member, budget)
        if budget <= 1:
            return 0
    record = store.jobs.get(id)
    assert record
    if record.job.service:
        _delete_log_of_service(store, record.job.service, record.job)
    else:
        logs.delete(folder_of(store.state_dir, id))
    store.jobs.delete(id)
    store.keys.forget(id)
    store.bookings.forget(record)
    return max(budget - 1, 1)


def _delete_log_of_service(store: Store, service: str, instance: Job) -> None:
    """It goes with the last instance that wrote to it, once the service is gone."""
    if store.services.has(service):
        return
    output = Log(store.state_dir, service)
    latest_first, _ = output.before(output.end())
    if not latest_first or latest_first[0].at <= (instance.finished_at or 0) + 1:
        logs.delete(output.folder)
