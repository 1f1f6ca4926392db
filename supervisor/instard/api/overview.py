"""The methods Status and Doctor."""

import glob
import os
from typing import Protocol

import trio
from msgspec import Struct

from instar import __version__
from instar import messages as m
from instar._units import UNLIMITED
from instard.api.doctor import absent_addresses, absent_devices, ailing_services, diagnose, enclosure
from instard.api.health import PROBLEM_SECONDS, Health
from instard.cgroups.trees import Trees
from instard.config.model import Config
from instard.model.amounts import Amounts
from instard.plugins.host import PluginHost
from instard.rpc.calls import Call, Wait
from instard.runner import limits
from instard.runner.keeper import Keeper
from instard.scheduler.queue import Queue
from instard.schedules.loop import Schedules
from instard.services.view import View
from instard.store import Store

_PROBED = "the disks may have been probed"
_BAD_RECORDS_SHOWN = 10


class Front(Protocol):
    @property
    def version(self) -> str: ...
    @property
    def is_old(self) -> bool: ...


class About(Struct, frozen=True):
    """What stays the same for a whole generation."""

    config: Config
    addresses: dict[str, str]
    front_pid: int
    front: Front
    services: View
    schedules: Schedules
    plugins: PluginHost


class Overview:
    def __init__(self, about: About, store: Store, queue: Queue, trees: Trees, keeper: Keeper, health: Health) -> None:
        self._about = about
        self._store = store
        self._queue = queue
        self._trees = trees
        self._keeper = keeper
        self._health = health

    def status(self, call: Call, request: m.Nothing) -> m.Status:
        keeper, tree, counts = self._keeper.info, self._trees.current, self._store.bookings.counts()
        jobs = self._about.config.jobs
        return m.Status(
            default_time_seconds=limits.initial(jobs)[1],
            max_time_seconds=None if jobs.maxima.time == UNLIMITED else jobs.maxima.time,
            generation=self._store.history.generation(),
            pid=os.getpid(),
            front_pid=self._about.front_pid,
            keeper_pid=keeper.pid if keeper else None,
            version=__version__,
            front_version=self._about.front.version,
            front_is_old=self._about.front.is_old,
            keeper_version=keeper.version if keeper else None,
            plugins=list(self._about.config.plugins),
            cgroup=m.CgroupStatus(tree.backend, tree.path, self._trees.support.controllers),
            jobs={state: counts.get(state, 0) for state in (*m.ACTIVE_STATES, *m.FINAL_STATES)},
            total=_resources(self._queue.total()),
            free=_resources(self._queue.free()),
            drained=self._queue.drained(),
            cursor=self._store.events.latest(),
            problems=[problem.message for problem in self._health.problems()],
        )

    def doctor(self, call: Call, request: m.Nothing) -> m.Diagnosis | Wait:
        if "probed" not in call.progress:
            call.progress["probed"] = self._health.probe.start()
        waited = self._health.probe.waited()
        if waited is not None and waited < PROBLEM_SECONDS:
            trio.lowlevel.spawn_system_task(self._look_again_soon)
            return Wait(_PROBED)
        return self._diagnosis()

    async def _look_again_soon(self) -> None:
        await trio.sleep(0.01)
        self._store.notifier.notify(_PROBED)

    def doctor_aside(self, call: Call, request: m.Nothing) -> m.Diagnosis | Wait:
        """For the stand-in. A short wait for the disk is left to the loop."""
        return m.Diagnosis(self._health.problems()) if self._health.stalled_for() >= PROBLEM_SECONDS else Wait(_PROBED)

    def _diagnosis(self) -> m.Diagnosis:
        config, store, trees, gpus = self._about.config, self._store, self._trees, self._queue.reservations.pool
        findings = diagnose(config, trees.current, trees.support, gpus, self._keeper.scope_problem, is_check=False)
        findings += absent_devices(config, gpus.stock)
        findings += absent_addresses(self._about.addresses)
        findings += enclosure(trees.capacity())
        findings += ailing_services(map(self._about.services.describe, store.services.all()))
        findings += self._about.schedules.findings(trees.support)
        findings += self._about.plugins.findings()
        findings += self._health.problems()
        for id, why in store.repairs.bad_records(_BAD_RECORDS_SHOWN):
            message = f"the record of job {id} was set aside in the table bad_records ({why}); pruning it ends this"
            findings.append(m.Finding("store", "warning", message))
        if not self._keeper.is_attached:
            message = f"not attached, so no job starts; see {store.state_dir}/keeper/keeper.log"
            findings.append(m.Finding("keeper", "error", message))
        for folder in sorted(glob.glob(f"{glob.escape(store.state_dir)}/damaged-*")):
            message = f"a damaged store was set aside in {folder}; delete that when done"
            findings.append(m.Finding("store", "warning", message))
        if not store.history.last_reload()[0]:
            message = "the last reconfigure rolled back, so a restart may fail; see `instar history`"
            findings.append(m.Finding("config", "warning", message))
        return m.Diagnosis(findings)


def _resources(amounts: Amounts) -> m.Resources:
    return m.Resources(amounts["millicpus"] / 1000, amounts["memory"], amounts["gpus"])
