"""The methods Status and Doctor."""

import glob
import os

from msgspec import Struct

from instar import __version__
from instar import messages as m
from instard.api.doctor import absent_addresses, absent_devices, ailing_services, diagnose, enclosure
from instard.cgroups.trees import Trees
from instard.config.model import Config
from instard.model.amounts import Amounts
from instard.rpc.calls import Call
from instard.runner.keeper import Keeper
from instard.scheduler.queue import Queue
from instard.services.view import describe
from instard.store import Store


class About(Struct, frozen=True):
    """What stays the same for a whole generation."""

    config: Config
    addresses: dict[str, str]
    front_pid: int
    front_version: str


class Overview:
    def __init__(self, about: About, store: Store, queue: Queue, trees: Trees, keeper: Keeper) -> None:
        self._about = about
        self._store = store
        self._queue = queue
        self._trees = trees
        self._keeper = keeper

    def status(self, call: Call, request: m.Nothing) -> m.Status:
        keeper, tree, counts = self._keeper.info, self._trees.current, self._store.bookings.counts()
        return m.Status(
            generation=self._store.history.generation(),
            pid=os.getpid(),
            front_pid=self._about.front_pid,
            keeper_pid=keeper.pid if keeper else None,
            version=__version__,
            front_version=self._about.front_version,
            keeper_version=keeper.version if keeper else None,
            plugins=list(self._about.config.plugins),
            cgroup=m.CgroupStatus(tree.backend, tree.path, self._trees.support.controllers),
            jobs={state: counts.get(state, 0) for state in (*m.ACTIVE_STATES, *m.FINAL_STATES)},
            total=_resources(self._queue.total()),
            free=_resources(self._queue.free()),
            drained=self._queue.drained(),
            cursor=self._store.events.latest(),
        )

    def doctor(self, call: Call, request: m.Nothing) -> m.Diagnosis:
        config, store, trees, gpus = self._about.config, self._store, self._trees, self._queue.reservations.pool
        findings = diagnose(config, trees.current, trees.support, gpus, self._keeper.scope_problem, is_check=False)
        findings += absent_devices(config, gpus.stock)
        findings += absent_addresses(self._about.addresses)
        findings += enclosure(trees.capacity())
        findings += ailing_services(describe(each, store.jobs) for each in store.services.all())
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
