"""A new daemon's own steps in a handoff: what it checks as it loads, and what it does on probation."""

import trio

from instar.messages import Attempt
from instard.cgroups.trees import check_required
from instard.daemon.cgroup_setup import CgroupSetup
from instard.daemon.front_upkeep import FrontUpgrade
from instard.daemon.generation import Generation
from instard.errors import LoadError
from instard.frames import MAX_FDS
from instard.handoff.link import Loaded, Offer
from instard.runner.keeper import Keeper
from instard.runner.limits import why_no_job_can_run
from instard.scheduler.queue import Queue
from instard.services.loop import ServiceLoop
from instard.services.plan import why_it_cannot_run
from instard.services.sockets import Sockets


def _follows_first_release(offer: Offer) -> bool:
    return offer.keeper is not None and "rlimits" not in offer.keeper.abilities


class Preflight:
    def __init__(
        self,
        generation: Generation,
        cgroups: CgroupSetup,
        keeper: Keeper,
        queue: Queue,
        sockets: Sockets,
        front: FrontUpgrade,
    ) -> None:
        self._generation = generation
        self._cgroups = cgroups
        self._keeper = keeper
        self._queue = queue
        self._sockets = sockets
        self._front = front

    async def check(self, offer: Offer) -> Loaded:
        config = self._generation.config
        self._generation.refuse_new_absent_devices()
        if not offer.dry_run:
            self._cgroups.ask_for_controllers()
        _, support = self._cgroups.probe()
        check_required(config.cgroup, support)
        if problem := why_no_job_can_run(config.jobs, support) or self._queue.why_defaults_never_fit(config.jobs):
            raise LoadError("config", problem)
        for finding in self._generation.schedules.findings(support):
            if finding.level == "error":
                raise LoadError("config", finding.message)
        self._keeper.info = offer.keeper
        self._cgroups.require_backends()
        if offer.keeper is None or offer.keeper.code != self._keeper.code.digest:
            await self._keeper.code.self_check()
        await self._front.check()
        self._open_service_sockets(offer)
        return Loaded(self._generation.changes(), config.reconfigure.probation)

    def _open_service_sockets(self, offer: Offer) -> None:
        backend, support = self._cgroups.probe()
        plan = self._generation.plan
        for name in plan.names:
            if problem := plan.why_not(name):
                raise LoadError("service", f"service {name}: {problem}")
        for name, settings in plan.to_start().items():
            problem = why_it_cannot_run(settings, support, self._queue.reservations.pool)
            if backend not in offer.backends:
                problem = f"its cgroup backend {backend} is new; add that in one reconfigure first"
            if settings.rlimits and _follows_first_release(offer):
                problem = "the running release has no rlimits; upgrade in one reconfigure, and add them in the next"
            if settings.proxy and _follows_first_release(offer):
                problem = "the running release has no proxy; upgrade in one reconfigure, and add it in the next"
            sockets = {*offer.sockets, *self._sockets.fds, *settings.listen}
            if len(sockets) > MAX_FDS and _follows_first_release(offer):  # Its keeper could not hand them back.
                problem = (
                    f"the running release cannot hold over {MAX_FDS} sockets, old and new together; "
                    "upgrade in one reconfigure, and change listen in the next"
                )
            try:
                if problem:
                    raise LoadError("service", problem)
                self._sockets.open(settings, offer.sockets)
            except LoadError as error:
                self._sockets.keep_only(())
                raise LoadError(error.reason, f"service {name}: {error}") from None

    def settle(self) -> None:
        self._cgroups.settle_beside_keeper()


class Probation:
    def __init__(
        self, generation: Generation, cgroups: CgroupSetup, keeper: Keeper, queue: Queue, services: ServiceLoop
    ) -> None:
        self._generation = generation
        self._cgroups = cgroups
        self._keeper = keeper
        self._queue = queue
        self._services = services

    def begin(self, offer: Offer) -> None:
        if self._cgroups.probe()[0] not in offer.backends:  # After a rollback, nobody could manage such a job.
            self._queue.pause("its cgroup backend is on probation")
        self._services.deploys.plan(self._generation.plan)
        self._cgroups.require_backends()  # Jobs have started since the load asked.

    def is_deploying(self) -> bool:
        return self._services.deploys.is_deploying()

    def failure_so_far(self) -> str | None:
        return self._services.deploys.failure_so_far()

    async def failure(self) -> str:
        return await self._services.deploys.failure()

    async def passed(self) -> None:
        await self._keeper.attached()
        await trio.lowlevel.checkpoint()
        await self._services.deploys.deployed()

    def commit(self, attempt: int, pause: float | None, duration: float) -> Attempt:
        applied = self._generation.commit_reconfigure(attempt, pause, duration)
        if self._queue.paused:
            self._queue.pause(None)
            self._services.review_all()
        return applied
