"""Keeps the cgroups for new jobs where the keeper is, and the systemd scope fit for this generation's config."""

import logging
import os
import time
from collections.abc import Callable

import trio

from instard.backend import Site, Support
from instard.cgroups import systemd
from instard.cgroups.files import read_words
from instard.cgroups.site import V2, instance_name, mounts
from instard.cgroups.trees import Trees, check_required, choose
from instard.config.model import Config
from instard.daemon.load import find_site
from instard.errors import LoadError
from instard.runner.keeper import Keeper
from instard.runner.limits import why_no_job_can_run
from instard.runner.messages import KeeperState, Listener
from instard.store import Store

log = logging.getLogger(__name__)

_BOOTING_SECONDS = 180.0


class CgroupSetup(Listener):
    def __init__(self, config: Config, trees: Trees, keeper: Keeper, store: Store, front_pid: int) -> None:
        self._config = config
        self._trees = trees
        self._keeper = keeper
        self._store = store
        self._front_pid = front_pid
        self._name = instance_name(store.state_dir)

    def _site(self) -> Site:
        return find_site(self._config, self._store.state_dir, self._keeper.code.running_pid(), self._front_pid)

    def probe(self) -> tuple[str, Support]:
        """The backend for new jobs, and what it can enforce."""
        if self._trees.site:
            return self._trees.current.backend, self._trees.support
        site = self._site()
        self._trees.measure(site)
        return choose(self._trees.backends, self._config.cgroup, site)

    def ask_for_controllers(self) -> None:
        if self._config.cgroup.systemd_scope and systemd.is_running() and self.probe()[1].missing:
            systemd.refresh_scope(self._name)

    def require_backends(self) -> None:
        self._trees.require_backends(self._store.bookings.trees_in_use())

    def remove_unused(self, *, keep_current: bool) -> None:
        self._trees.remove_unused(self._store.bookings.trees_in_use(), keep_current=keep_current)

    def settle_beside_keeper(self) -> None:
        if self._keeper.code.running_pid():  # Otherwise there is no site until we have started one.
            self._trees.settle(self._site())

    async def settle_at_start(self, *, may_wait: Callable[[], bool]) -> None:
        """This starts a keeper if there is none."""
        config, trees = self._config.cgroup, self._trees
        sock, _ = await self._keeper.connect()
        sock.close()
        give_up = time.monotonic() + config.wait
        try:
            trees.settle(self._site())
            while self._late_controllers() and time.monotonic() < give_up and may_wait():
                self.ask_for_controllers()
                await trio.sleep(0.2)
                trees.settle(self._site())
            check_required(config, trees.support)
        except LoadError:
            self.remove_unused(keep_current=False)
            self._keeper.dismiss()
            raise
        if problem := why_no_job_can_run(self._config.jobs, trees.support):
            log.error("%s", problem)  # We go on, because a device or a controller may be late, and old jobs need us.
        if missing := trees.support.missing:
            log.warning("starting without these controllers: %s; `instar doctor` has the fix", ", ".join(missing))

    def _late_controllers(self) -> set[str]:
        """While the host boots, systemd may not yet have handed down all that the kernel offers."""
        if not systemd.is_running() or time.clock_gettime(time.CLOCK_BOOTTIME) > _BOOTING_SECONDS:
            return set()
        offered = {name for _, point in mounts().get(V2, ()) for name in read_words(point, "cgroup.controllers")}
        expected = offered if os.geteuid() == 0 else offered & set(self._config.cgroup.require)
        return expected & set(self._trees.support.missing) if self._trees.current.backend == V2 else set()

    def on_attached(self, state: KeeperState) -> None:
        site = self._trees.site
        if site is None or state.info.pid not in site.own_pids or self._keeper.has_moved:
            self._keeper.has_moved = False
            try:
                self._trees.settle(self._site())
            except LoadError as error:
                log.error("%s", error)
        self._trees.record()

    async def refit_scope(self) -> None:
        """The scope outlives daemons. Once is enough, as one that this generation makes later is fit from its start."""
        address = systemd.bus_address() if self._config.cgroup.systemd_scope else None
        if address is None:
            return
        await self._keeper.attached()
        name = self._name
        try:
            if not self._keeper.scope_problem and await trio.to_thread.run_sync(systemd.refit_scope, address, name):
                log.info("reloaded systemd, so that a shutdown of the host leaves the work in %s.scope its grace", name)
        except systemd.ScopeError as error:
            log.warning("cannot adjust %s.scope (%s), so a shutdown of the host may cut a grace short", name, error)
