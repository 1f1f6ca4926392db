"""Stopping the daemon, and with `shutdown --kill` or as PID 1 all work too."""

import contextlib
import logging

import trio

from instar.messages import ACTIVE_STATES
from instard.daemon.cgroup_setup import CgroupSetup
from instard.daemon.front_link import Front
from instard.daemon.load import Loaded
from instard.daemon.stop import Stop
from instard.daemon.writer import Writer
from instard.jobs.changes import Jobs
from instard.jobs.loop import JobLoop
from instard.model.events import AskStop
from instard.model.states import STARTED_STATES
from instard.rpc.server import LAST_SECONDS, Server
from instard.runner.keeper import Keeper
from instard.services.loop import ServiceLoop
from instard.store import Store, StoreError, topics

log = logging.getLogger(__name__)

_BATCH = 16
_KILL_GRACE_SECONDS = 3.0
_STUCK_SECONDS = 15.0


class WorkEnder:
    def __init__(self, loaded: Loaded, store: Store, jobs: Jobs, job_loop: JobLoop, services: ServiceLoop) -> None:
        self._config = loaded.config
        self._hook_seconds = loaded.hook_seconds
        self._store = store
        self._jobs = jobs
        self._job_loop = job_loop
        self._services = services

    def left(self) -> int:
        return self._store.bookings.started()

    async def flush_logs(self) -> None:
        await self._services.watchers.forwarder.flush()

    async def end_started(self) -> None:
        """The queue stays for the next start, and everything gets its own grace."""
        graces = [each.grace + (each.drain_seconds if each.proxy else 0) for each in self._config.services.values()]
        await self._end(self._config.jobs.grace, graces, queued_too=False)

    async def kill_all(self) -> None:
        await self._end(_KILL_GRACE_SECONDS, [_KILL_GRACE_SECONDS] * len(self._config.services), queued_too=True)

    async def _end(self, grace: float, service_graces: list[float], *, queued_too: bool) -> None:
        self._store.upkeep.check_now()
        try:
            self._services.halt(max(service_graces, default=grace))
            await self._cancel_jobs(grace, queued_too=queued_too)
            # The time counts from here, as a long queue takes any time to cancel.
            with trio.move_on_after(grace + sum(service_graces) + self._hook_seconds + _STUCK_SECONDS):
                while self.left():
                    await self._store.notifier.wait(topics.ANY_FINISHED)
                await self._services.halted()
        except StoreError as error:
            log.error("killing all work without a record of it, as the store says: %s", error)
            self._job_loop.kill_unrecorded(overdue_only=False)

    async def _cancel_jobs(self, grace: float, *, queued_too: bool) -> None:
        table, stop = self._store.jobs, AskStop("cancelled", "cancelled by a shutdown", grace, tasks_too=False)
        states = ACTIVE_STATES if queued_too else STARTED_STATES
        ids = [id for state in states for id in table.ids(state, of_arrays=True)] if queued_too else []
        ids += (id for state in states for id in table.ids(state))
        for first in range(0, len(ids), _BATCH):
            with self._store.transaction():
                for record in map(table.get, ids[first : first + _BATCH]):
                    if record and not record.job.service:  # Instances stop in the order of their services.
                        self._jobs.apply(record, stop)
            await trio.lowlevel.checkpoint()


class Shutdown:
    def __init__(self, work: WorkEnder, writer: Writer, keeper: Keeper, cgroups: CgroupSetup, server: Server) -> None:
        self._work = work
        self._writer = writer
        self._keeper = keeper
        self._cgroups = cgroups
        self._server = server

    async def run(self, stop: Stop, front: Front) -> None:
        if front.pid == 1 and not stop.kill:  # Nothing outlives PID 1.
            await self._work.end_started()
        if stop.kill:
            await self._work.kill_all()
        was_killing = stop.kill
        await self._work.flush_logs()
        await self._writer.stop_plugins()
        if stop.kill and not was_killing:  # The kill was asked for while we waited.
            await self._work.kill_all()
        left = self._work.left()
        await self._let_keeper_go(wait=not left)
        self._server.keep_only_rpc()
        if left:
            hint = "`instar shutdown --kill` ends them"
            log.info("stopped; %d jobs run on, and the next instard finds them (%s)", left, hint)
        else:
            log.info("stopped")
        front.stopping(stop.status)
        stop.conclude(left)
        self._server.serve(LAST_SECONDS)

    async def _let_keeper_go(self, *, wait: bool) -> None:
        give_up = trio.current_time() + _KILL_GRACE_SECONDS
        with trio.move_on_at(give_up):
            await self._keeper.attached()
        # Once the keeper has left, systemd trims the scope, and leaks it if a cgroup vanishes under its walk.
        with contextlib.suppress(StoreError):
            self._cgroups.remove_unused(keep_current=False)
        with trio.move_on_at(give_up):
            await self._keeper.release(wait=wait)
