"""The loop. Each turn takes what has come, records all of it in one commit, and only then acts and replies."""

import math
import os
import time
from collections.abc import Callable, Sequence

import trio

from instard.rpc.connection import Connection, State
from instard.rpc.server import Server
from instard.rpc.varlink import Varlink
from instard.store import BadRecord, NotNow, Store, StoreError
from instard.worker import Slice, Worker

_RETRY_SECONDS = 1.0
_SOON_SECONDS = 0.1
_PATIENCE_SECONDS = 5.0  # Calls wait so long for a store that is locked or being checked, and are then refused.


class Loop:
    def __init__(self, store: Store, server: Server, varlink: Varlink, workers: Sequence[Worker]) -> None:
        """The calls come first in a turn, and then the workers in this order."""
        self._store = store
        self._server = server
        self._varlink = varlink
        self._not_before = dict.fromkeys(workers, 0.0)
        self._calls_not_before = 0.0
        self._blocked_since: float | None = None
        self.after_turn: Callable[[], None] = lambda: None
        for worker in workers:
            worker.alarm.on_set = server.end_nap
        store.on_alarm = store.jobs.alarm.ring  # That ends the nap, and the job loop sets suspects aside.

    def warm_up(self) -> None:
        """The first call compiles queries and decoders, which must not happen during the pause."""
        self._store.prepare_to_write()
        call = bytearray(b'{"method":"io.instar.Status"}\0')
        self._varlink.advance(Connection(-1, State("", "varlink", os.geteuid(), call), lambda _: None))

    def resume(self, nursery: trio.Nursery) -> None:
        for worker in self._not_before:
            worker.resume(nursery)

    async def run(self) -> None:
        self._server.accept_from_now_on()
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            share = Slice()
            self.turn()
            # The actions have mostly left answers, and yielding first costs time.
            if self._next_due() <= time.monotonic() and not share.is_over():
                self.turn()
            await self._server.nap(min(self._next_due(), self._store.upkeep.due_at()) - time.monotonic())

    def _next_due(self) -> float:
        due = self._calls_not_before if self._server.writers else math.inf
        for worker, not_before in self._not_before.items():  # This runs several times a turn, so it calls nothing.
            if worker.alarm.at < due and not_before < due:
                due = worker.alarm.at if worker.alarm.at > not_before else not_before
        return due

    def _due_at(self, worker: Worker) -> float:
        return max(worker.alarm.at, self._not_before[worker])

    def turn(self) -> None:
        if self._store.upkeep.due_at() <= time.monotonic():
            self._store.upkeep.work()
        self._server.poll()
        self._server.serve()
        if self._next_due() <= time.monotonic():
            self._commit()
            self._server.serve()
        self.after_turn()

    def _commit(self) -> None:
        callers = []
        try:
            with self._store.transaction():
                for caller in self._server.take_writers() if time.monotonic() >= self._calls_not_before else ():
                    callers.append(caller)
                    self._varlink.write(caller)
                for worker in self._not_before:
                    self._work_if_due(worker)
        except StoreError as error:
            if isinstance(error, NotNow) or self._store.doubt:
                self._put_off(callers, error)
            else:
                self._commit_each_alone(callers)
        else:
            if not self._store.trouble and not self._store.doubt:
                self._blocked_since = None

    def _work_if_due(self, worker: Worker) -> None:
        if self._due_at(worker) <= time.monotonic():
            self._store.on_rollback(worker.alarm.ring)
            worker.work()

    def _put_off(self, callers: list[Connection], error: StoreError) -> None:
        """A caller that gets no answer takes its step again."""
        now = time.monotonic()
        self._blocked_since = self._blocked_since or now
        is_lasting = now > self._blocked_since + _PATIENCE_SECONDS
        self._calls_not_before = now + _SOON_SECONDS
        if is_lasting:
            for caller in (*callers, *self._server.take_writers()):
                self._varlink.fail(caller, error)
        for worker in self._not_before:
            if self._due_at(worker) <= now:
                self._not_before[worker] = now + (_RETRY_SECONDS if is_lasting else _SOON_SECONDS)
                if is_lasting:
                    worker.on_failure(error)

    def _commit_each_alone(self, callers: list[Connection]) -> None:
        """So that what the store cannot take holds up nothing else."""
        for caller in callers:
            try:
                with self._store.transaction():
                    self._varlink.write(caller)
            except StoreError as error:
                self._varlink.fail(caller, error)
        for worker in self._not_before:
            try:
                with self._store.transaction():
                    self._work_if_due(worker)
            except BadRecord:  # The job loop sets it aside first.
                self._not_before[worker] = time.monotonic() + _SOON_SECONDS
            except StoreError as error:
                self._not_before[worker] = time.monotonic() + _RETRY_SECONDS
                self._store.last_failure = str(error), time.monotonic()
                worker.on_failure(error)
