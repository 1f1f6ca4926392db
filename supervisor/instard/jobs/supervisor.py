"""Feeds the lifecycle: with the keeper's reports, with due timers, and with jobs whose turn has come."""

import contextlib
import functools
import logging
import math
import sqlite3
import time
from collections.abc import Callable
from typing import Any

import trio

from instar.messages import ACTIVE_STATES
from instard.jobs import hooks, keeper_link
from instard.jobs.keeper_link import KeeperInfo, KeeperLink
from instard.jobs.lifecycle import Lifecycle
from instard.jobs.queue import Queue
from instard.jobs.retention import Retention
from instard.jobs.salvage import Salvage, number_of
from instard.jobs.streams import Streams
from instard.jobs.table import ANY_FINISHED, STARTED_STATES, JobTable
from instard.notifier import Notifier
from instard.store.database import Database

log = logging.getLogger(__name__)

PROBE_MARK = ":probe-"
_BATCH = 16
_FULL_DISK_SECONDS = 2.0


class Supervisor:
    def __init__(
        self,
        database: Database,
        table: JobTable,
        queue: Queue,
        lifecycle: Lifecycle,
        retention: Retention,
        salvage: Salvage,
        streams: Streams,
        keeper: KeeperLink,
        notifier: Notifier,
        on_new_keeper: Callable[[int], None],
    ) -> None:
        self._db = database
        self._table = table
        self._queue = queue
        self._lifecycle = lifecycle
        self._retention = retention
        self._salvage = salvage
        self._streams = streams
        self._keeper = keeper
        self._notifier = notifier
        self._on_new_keeper = on_new_keeper
        self._nap = trio.CancelScope()
        self._prune_at = self._resync_at = math.inf
        self.on_attached: Callable[[], None] = lambda: None
        self.on_probe_report: Callable[[dict[str, Any]], None] = lambda report: None

    def poke(self) -> None:
        self._nap.cancel()

    def start_pruning(self) -> None:
        """Not before the verdict: a rollback could not bring anything back."""
        self._prune_at = 0
        self.poke()

    async def run(self) -> None:
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            try:
                pause = self._turn()
            except sqlite3.Error as error:
                log.error("cannot record what jobs do: %s; trying again", error)
                self._keeper.resync()
                self.kill_unrecorded(overdue_only=True)
                await trio.sleep(1)
                continue
            if pause > 0:
                with trio.move_on_after(pause) as self._nap:
                    await self._notifier.wait(keeper_link.CHANGED)
            else:
                await trio.lowlevel.cancel_shielded_checkpoint()

    def _turn(self) -> float:
        """Returns how long nothing needs doing."""
        with self._db.transaction():
            # One at a time, as driving a job can change the record of its array or its step.
            for record in map(self._table.get, self._table.due(time.monotonic(), _BATCH)):
                if record:
                    self._lifecycle.drive(record)
            can_launch = self._keeper.is_attached and not self._keeper.is_congested
            starts = self._queue.plan(_BATCH).starts if can_launch else []
            for record in map(self._table.get, map(str, starts)):
                if record:
                    self._lifecycle.start(record)
        if time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + self._retention.prune()
        if time.monotonic() >= self._resync_at:
            self._resync_at = math.inf
            self._keeper.resync()
        wake = 0 if len(starts) == _BATCH else self._table.next_wake()
        return min(math.inf if wake is None else wake, self._prune_at, self._resync_at) - time.monotonic()

    def kill_unrecorded(self, *, overdue_only: bool) -> None:
        """While the store cannot be written. The job that is past its time may be the one that fills the disk."""
        with contextlib.suppress(sqlite3.Error):
            for record in filter(None, (self._table.get(id) for s in STARTED_STATES for id in self._table.ids(s))):
                if not overdue_only or self._lifecycle.is_overdue(record):
                    self._lifecycle.kill_unrecorded(record)

    def on_notice(self, message: dict[str, Any]) -> None:
        if message["op"] == "no_room" and PROBE_MARK in message["id"]:
            self.on_probe_report(message)
        elif message["op"] == "no_room":
            if self._resync_at == math.inf:
                log.error("the disk is full, so %s cannot start; trying again", message["id"])
                self._resync_at = time.monotonic() + _FULL_DISK_SECONDS
                self.poke()
        elif message["op"] != "ready":
            self._streams.on_notice(message)
        elif record := self._table.get(message["id"]):
            with self._db.transaction():
                self._table.wake_service(record)

    def on_reports(self, reports: list[dict[str, Any]]) -> None:
        with self._db.transaction():
            for report in reports:
                id, is_hook, _ = report["id"].partition(hooks.MARK)
                record = self._table.get(id)
                if PROBE_MARK in id:
                    self.on_probe_report(report)
                elif record and is_hook and record.chain and record.chain.task == report["id"]:
                    self._lifecycle.on_hook_report(record, report)
                elif record and not is_hook and record.job.state in STARTED_STATES:
                    self._lifecycle.on_report(record, report)
                elif not record and not is_hook and self._salvage.recover(report):
                    continue
                elif "exit" in report and number_of(report["id"]):
                    message = {"op": "forget", "id": report["id"], "logs": bool(is_hook)}
                    self._db.after_commit(functools.partial(self._keeper.send, message))
                if "exit" in report:
                    self._streams.forget(report["id"])
        self.poke()

    def on_state(self, info: KeeperInfo, running: list[str], ended: list[dict[str, Any]]) -> None:
        self._on_new_keeper(info.pid)
        probes = {id for id in running if PROBE_MARK in id}
        known = {*running, *(report["id"] for report in ended)} - probes
        by_state = {state: set(self._table.ids(state)) for state in STARTED_STATES}
        in_flight = self._table.hooks_in_flight()
        ours = in_flight.union(*by_state.values())
        for id in known & (by_state["starting"] | by_state["stopping"] | in_flight) | probes:
            self._keeper.send({"op": "report", "id": id})
        if known != ours or self._salvage.is_pending():
            with self._db.transaction():
                self._salvage.notice(known - ours)
                for task in sorted(ours - known):
                    self._on_unknown(task)
            for id in set(self._salvage.wanted()) & set(running):
                self._keeper.send({"op": "report", "id": id})
        if ended:
            self.on_reports(ended)
        self._streams.on_attach()
        self.on_attached()

    def _on_unknown(self, task: str) -> None:
        id, is_hook, _ = task.partition(hooks.MARK)
        if (record := self._table.get(id)) is None or record.is_finished:
            return
        if not is_hook:
            self._lifecycle.on_unknown_to_keeper(record)
        elif record.chain and record.chain.task == task:
            self._lifecycle.on_hook_report(record, None)

    async def stop_all(self, reason: str, grace: float, *, queued_too: bool) -> None:
        states = ACTIVE_STATES if queued_too else STARTED_STATES
        ids = [id for state in states for id in self._table.ids(state, of_arrays=True) if queued_too]
        ids += (id for state in states for id in self._table.ids(state))
        for first in range(0, len(ids), _BATCH):
            with self._db.transaction():
                for record in filter(None, map(self._table.get, ids[first : first + _BATCH])):
                    if not record.job.service:  # Those stop in their own order.
                        self._lifecycle.stop(record, "cancelled", reason, grace)
            self.poke()
            await trio.lowlevel.checkpoint()

    async def all_ended(self) -> None:
        while self._table.started():
            await self._notifier.wait(ANY_FINISHED)
