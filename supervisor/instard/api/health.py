"""What delays or refuses work just now. Status, Doctor and a metric all say it."""

import os
import time
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily

from instar._units import format_duration, format_size
from instar.messages import Finding
from instard.config import model
from instard.jobs.room import PRUNE
from instard.runner.disk import Disk, Probe, disk_of
from instard.runner.keeper import Keeper
from instard.store import Store

SUBJECTS = ("disk", "store", "keeper")
PROBLEM_SECONDS = 1.0  # A disk that takes so long is a problem.
_FAILING_SECONDS = 1.5


class Health:
    def __init__(self, store: Store, config: model.Store, keeper: Keeper) -> None:
        self._store = store
        self._config = config
        self._keeper = keeper
        self._folders = [store.state_dir, *(os.path.join(store.state_dir, name) for name in ("logs", "keeper"))]
        self.probe = Probe(self._folders)
        self.stalled_for: Callable[[], float] = lambda: 0.0  # The loop, if the stand-in asks.

    def problems(self) -> list[Finding]:
        return [Finding(subject, "error", message) for subject, message in self._problems()]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        subjects = [subject for subject, _ in self._problems()]
        family = GaugeMetricFamily("instar_problems", "What delays or refuses work.", labels=["subject"])
        for subject in SUBJECTS:
            family.add_metric([subject], subjects.count(subject))
        yield family

    def _problems(self) -> Iterator[tuple[str, str]]:
        store = self._store
        if (seconds := self.stalled_for()) >= PROBLEM_SECONDS:
            waited = format_duration(round(seconds))
            yield "disk", f"the daemon has waited {waited} for {store.state_dir}; calls wait with it, and jobs run on"
        elif not seconds:
            store.look()
        if store.trouble:
            yield "store", f"cannot write to {store.path}: {store.trouble}; calls that change anything are refused"
        elif store.doubt:
            yield "store", f"{store.path} is being checked, as {store.doubt}"
        elif time.monotonic() < store.last_failure[1] + _FAILING_SECONDS:
            yield "store", f"some of the daemon's work fails, and is tried again: {store.last_failure[0]}"
        if self._keeper.why_no_room:
            yield "keeper", f"jobs wait to start, as the keeper cannot write its files: {self._keeper.why_no_room}"
        if folder := self.probe.ask() if self._keeper.waits_for_a_disk() else self.probe.stuck_folder():
            yield "disk", f"{folder} is frozen or does not answer; jobs wait to start, to write and to be seen ending"
        yield from (("disk", problem) for problem in self._disk_problems())

    def _disk_problems(self) -> Iterator[str]:
        seen = set()
        for folder in filter(os.path.isdir, self._folders):
            disk, device = disk_of(folder, self._config), os.stat(folder).st_dev
            if not os.access(folder, os.W_OK):
                yield f"{folder} is not writable"
            elif disk.free < disk.reserve and device not in seen:
                left = f"{format_size(disk.free)} left, less than store.reserve"
                yield f"the disk of {folder} has {left}, so {_consequence(disk)}; {PRUNE}"
            seen.add(device)


def _consequence(disk: Disk) -> str:
    if disk.free < disk.reserve // 4:
        return "all output is dropped and all new jobs are refused"
    if disk.free < disk.reserve // 2:
        return "all output is dropped and users' new jobs are refused"
    return "users' output is dropped"
