"""Pruning finished jobs and their logs, a few at a time.

A log is deleted before the commit. On a full disk that makes the room for it, and a crash in between leaks nothing.
"""

import contextlib
import functools
import logging
import os
import time

from instar.messages import Job
from instard.config import model
from instard.jobs.room import Room
from instard.keeper import logs
from instard.logs.log import Log, folder_of
from instard.runner.disk import Probe
from instard.store import Store, StoreError, charges
from instard.worker import Alarm, Slice, Worker

log = logging.getLogger(__name__)

LEDGER_SECONDS = 400 * 86400
_SPARED_SECONDS = (
    60.0  # The rules by number and size spare a job for so long, so that its waiter can still ask about it.
)
_BATCH = 32
_INSTANCES_KEPT = 10


class Retention(Worker):
    def __init__(self, store: Store, config: model.Retention, room: Room) -> None:
        self._store = store
        self._config = config
        self._room = room
        self._is_allowed = False
        self.alarm = Alarm()

    def allow(self) -> None:
        """This comes after the verdict, because a rollback could not bring anything back."""
        self._is_allowed = True
        self.alarm.ring()

    def work(self) -> None:
        self.alarm.clear()
        share = Slice()
        while self._is_allowed:
            rules = (
                self._prune_oldest(share),
                self._prune_over(charges.FINISHED, share),
                self._prune_over(charges.LOGS, share),
            )
            rest = min(*rules, self._prune_ledger(), self._drop_environments())
            if rest > 0 or share.is_over():
                self.alarm.set(time.monotonic() + rest)
                return

    def on_failure(self, error: Exception) -> None:
        log.error("cannot prune finished jobs: %s; trying again", error)

    def _prune_oldest(self, share: Slice) -> float:
        """Each rule returns how long nothing more will be due, unless the jobs grow."""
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
        prune(store, id, share)
        return 0

    def _prune_over(self, what: str, share: Slice) -> float:
        store, rest = self._store, _SPARED_SECONDS
        for id, ended in filter(None, (store.charges.oldest(what, uid) for uid in self._room.over_half(what))):
            rest = min(rest, max(ended + _SPARED_SECONDS - time.time(), 0))
            if rest > 0:
                continue
            if what == charges.LOGS:
                record = store.jobs.get(id)
                goes_on_at = record.log_end if record and not record.is_finished else None
                _delete_log(folder_of(store.state_dir, id), goes_on_at)
                store.charges.drop_log(id)
                if record and goes_on_at:
                    record.log_size = 1  # As 0 stands for unknown.
                    store.jobs.put(record, time.time())
            else:
                prune(store, id, share)
            break
        return rest

    def _drop_environments(self) -> float:
        kept_for = self._config.rerun
        oldest = self._store.recipes.drop_environments(time.time() - kept_for, _BATCH)
        due = (kept_for or _SPARED_SECONDS) if oldest is None else oldest + kept_for - time.time()
        return min(due, _SPARED_SECONDS)

    def _prune_ledger(self) -> float:
        has_pruned = self._store.ledger.prune(time.time() - LEDGER_SECONDS, self._config.usage_records, 8 * _BATCH)
        return 0 if has_pruned else _SPARED_SECONDS


def prune(store: Store, id: str, share: Slice) -> bool:
    """For a finished job that is no member of another. Returns whether it is gone yet."""
    is_gone = _delete(store, id, share)
    if is_gone:
        store.tallies.add("kept", "", -1)
    return is_gone


def prune_instances(store: Store, service: str, slots: int | None) -> None:
    """A service keeps its last few, so that a crash loop pushes out nobody's jobs. With None, the service is gone."""
    for id in store.jobs.old_instances(service, kept=_INSTANCES_KEPT + 2 * (slots or 0), limit=_BATCH):
        _delete(store, id, Slice())
    if slots is None:
        store.tallies.add("kept", "", store.jobs.disown_instances(service))


def _delete(store: Store, id: str, share: Slice) -> bool:
    """Its tasks and steps go first. Returns whether it is gone yet."""
    while members := store.jobs.all_member_ids(id, _BATCH):
        for member in members:
            if not _delete(store, member, share) or share.is_over():
                return False
    record = store.jobs.get(id)
    assert record
    if record.job.service:
        _delete_log_of_service(store, record.job.service, record.job)
    else:
        _delete_log(folder_of(store.state_dir, id))
    store.bulk.keep_for_events(record.job)
    store.jobs.delete(id)
    store.keys.forget(id)
    store.bookings.forget(record)
    return True


def _delete_log_of_service(store: Store, service: str, instance: Job) -> None:
    """It goes with the last instance that wrote to it, once the service is gone."""
    if store.services.has(service):
        return
    output = Log(store.state_dir, service)
    latest_first, _ = output.before(output.end())
    if not latest_first or latest_first[0].at <= (instance.finished_at or 0) + 1:
        _delete_log(output.folder)


def _delete_log(folder: str, goes_on_at: int | None = None) -> None:
    """Raises StoreError rather than block the loop on a disk that is frozen.

    A job that will run again keeps an empty segment, so that the offsets of its readers stay true.
    """
    if os.path.isdir(folder):
        if stuck := _probe_of(os.path.dirname(folder)).ask():
            raise StoreError(f"{stuck} is frozen or does not answer")
        if goes_on_at is None:
            logs.delete(folder)
            return
        with contextlib.suppress(OSError):
            os.close(os.open(f"{folder}/{goes_on_at}", os.O_WRONLY | os.O_CREAT, 0o600))
            for start in set(logs.segments(folder)) - {goes_on_at}:
                os.unlink(f"{folder}/{start}")


@functools.cache
def _probe_of(folder: str) -> Probe:
    return Probe([folder])
