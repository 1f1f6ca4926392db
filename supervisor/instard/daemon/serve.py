"""The applied generation: it tidies up, and runs reconfigures one at a time until it is replaced or told to stop."""

import contextlib
import logging
from collections.abc import Callable

import trio

from instard.api.intake import Intake
from instard.daemon.cgroup_setup import CgroupSetup
from instard.daemon.front_upkeep import FrontUpgrade, InstanceFiles
from instard.daemon.stop import Stop
from instard.errors import LoadError
from instard.handoff.outgoing import Outgoing
from instard.handoff.requests import Requests, Wish
from instard.jobs.retention import Retention
from instard.plugins.host import PluginHost
from instard.rpc.server import Server
from instard.runner.keeper import Keeper
from instard.services.deploys import Deploys
from instard.store import StoreError

log = logging.getLogger(__name__)

_KEEPER_SECONDS = 30.0
_LOOK_SECONDS = 5.0  # For files that a cleaner has deleted.


class Tidier:
    """Does what only an applied generation may, because a rollback could not undo it."""

    def __init__(
        self,
        server: Server,
        retention: Retention,
        plugins: PluginHost,
        cgroups: CgroupSetup,
        keeper: Keeper,
        front: FrontUpgrade,
    ) -> None:
        self._server = server
        self._retention = retention
        self._plugins = plugins
        self._cgroups = cgroups
        self._keeper = keeper
        self._front = front

    async def run(self, stop: Stop, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._cgroups.refit_scope)
        self._server.drop_unwanted_listeners()
        self._retention.allow()
        with contextlib.suppress(StoreError):
            self._plugins.forget_dropped()
            self._cgroups.remove_unused(keep_current=True)
        with trio.move_on_after(_KEEPER_SECONDS) as waiting:
            stop.on_request = waiting.cancel
            for name, upgrade in (("front", self._front.run), ("keeper", self._keeper.upgrade)):
                try:
                    await upgrade()
                except (LoadError, OSError) as error:
                    log.error("the %s stays as it is: %s", name, error)
        if waiting.cancelled_caught and not stop.is_requested:
            log.error("the keeper does not answer; see `instar doctor`")


class Reconfigurer:
    def __init__(
        self,
        requests: Requests,
        deploys: Deploys,
        server: Server,
        intake: Intake,
        files: InstanceFiles,
        begin: Callable[[Wish], Outgoing],
    ) -> None:
        self._requests = requests
        self._deploys = deploys
        self._server = server
        self._intake = intake
        self._files = files
        self._begin = begin

    async def run(self, stop: Stop) -> bool:
        """Returns True once this generation has been replaced, or False once it is to stop."""
        while not stop.is_requested:
            with trio.CancelScope() as waiting:
                stop.on_request = waiting.cancel
                await self._deploys.calm()
            self._requests.release_verdicts()
            self._server.serve()
            wish = await self._next_wish(stop)
            if wish and await self._hand_over(wish, stop):
                return True
        self._requests.release_verdicts()
        return False

    async def _next_wish(self, stop: Stop) -> Wish | None:
        stop.on_request = self._requests.end_wait
        while not stop.is_requested:
            self._files.mend()
            if wish := self._requests.take():
                return wish
            with trio.move_on_after(_LOOK_SECONDS):
                await self._requests.wait()
        return None

    async def _hand_over(self, wish: Wish, stop: Stop) -> bool:
        handoff = self._begin(wish)
        stop.on_request = handoff.interrupt
        # The successor may be an older release, which asks whether any job bars it only as it loads.
        self._intake.defer_new_features(not wish.options.dry_run)
        if await handoff.run():
            return True
        self._intake.defer_new_features(False)
        return False
