"""The loop. Each turn takes what has come, records all of it in one commit, and only then acts and replies."""

import os
import time
from collections.abc import Sequence

import trio

from instard.rpc.connection import Connection, State
from instard.rpc.server import Server
from instard.rpc.varlink import Varlink
from instard.store import Store, StoreError
from instard.worker import Worker

_RETRY_SECONDS = 1.0


class Loop:
    def __init__(self, store: Store, server: Server, varlink: Varlink, workers: Sequence[Worker]) -> None:
        """The calls come first in a turn, and then the workers in this order."""
        self._store = store
        self._server = server
        self._varlink = varlink
        self._not_before = dict.fromkeys(workers, 0.0)
        for worker in workers:
            worker.alarm.on_set = server.end_nap

    def warm_up(self) -> None:
        """The first call compiles queries and decoders, which must not happen during the pause."""
        call = bytearray(b'{"method":"io.instar.Status"}\0')
        self._varlink.advance(Connection(-1, State("", "varlink", os.geteuid(), call), lambda _: None))

    def resume(self, nursery: trio.Nursery) -> None:
        for worker in self._not_before:
            worker.resume(nursery)

    async def run(self) -> None:
        self._server.accept_from_now_on()
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            self.turn()
            if self._next_due() <= time.monotonic():  # The actions have mostly left answers. Yielding first costs time.
                self.turn()
            await self._server.nap(self._next_due() - time.monotonic())

    def _next_due(self) -> float:
        return min(map(self._due_at, self._not_before))

    def _due_at(self, worker: Worker) -> float:
        return max(worker.alarm.at, self._not_before[worker])

    def turn(self) -> None:
        callers = list(filter(self._varlink.wants_to_write, self._server.poll()))
        if callers or self._next_due() <= time.monotonic():
            self._commit(callers)
        self._server.finish_ready()

    def _commit(self, callers: list[Connection]) -> None:
        try:
            with self._store.transaction():
                for caller in callers:
                    self._varlink.write(caller)
                for worker in self._not_before:
                    self._work_if_due(worker)
        except StoreError:
            self._commit_each_alone(callers)

    def _work_if_due(self, worker: Worker) -> None:
        if self._due_at(worker) <= time.monotonic():
            self._store.on_rollback(worker.alarm.ring)
            worker.work()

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
            except StoreError as error:
                self._not_before[worker] = time.monotonic() + _RETRY_SECONDS
                worker.on_failure(error)
