"""What delays or refuses work just now. Status, Doctor and a metric all say it."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily

from instar._units import format_duration, format_size
from instar.messages import Finding
from instard import linux
from instard.config import model
from instard.jobs.room import PRUNE
from instard.runner.disk import disk_of
from instard.runner.keeper import Keeper
from instard.store import Store

SUBJECTS = ("disk", "store", "keeper")
PROBLEM_SECONDS = 1.0  # A disk that takes so long is a problem.
_PROBE_SECONDS = 0.1


class Health:
    def __init__(self, store: Store, config: model.Store, keeper: Keeper) -> None:
        self._store = store
        self._config = config
        self._keeper = keeper
        self._folders = [store.state_dir, *(os.path.join(store.state_dir, name) for name in ("logs", "keeper"))]
        self._probe: threading.Thread | None = None
        self._probed: tuple[str, float] | None = None  # The folder that the probe has waited for, and since when.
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
        if self._keeper.why_no_room:
            yield "keeper", f"jobs wait to start, as the keeper cannot write its files: {self._keeper.why_no_room}"
        if self._keeper.waits_for_a_disk() and self.probe():
            assert self._probe
            self._probe.join(_PROBE_SECONDS)
        if (probed := self._probed) and self._is_probe_stuck():
            yield (
                "disk",
                f"{probed[0]} is frozen or does not answer; jobs wait to start, to write and to be seen ending",
            )
        yield from (("disk", problem) for problem in self._disk_problems())

    def _disk_problems(self) -> Iterator[str]:
        seen = set()
        for folder in filter(os.path.isdir, self._folders):
            disk, device = disk_of(folder, self._config), os.stat(folder).st_dev
            if not os.access(folder, os.W_OK):
                yield f"{folder} is not writable"
            elif disk.free < disk.reserve and device not in seen:
                left = f"{format_size(disk.free)} left, less than store.reserve"
                yield f"the disk of {folder} has {left}, so users' output is dropped; {PRUNE}"
            seen.add(device)

    def probe(self) -> bool:
        """Touch each folder, in a thread, as a frozen disk holds up whoever writes. False if one is under way."""
        if self._probe and self._probe.is_alive():
            return False
        self._probe = threading.Thread(target=self._touch_folders, daemon=True)
        try:
            self._probe.start()
        except RuntimeError:
            self._probe = None
        return self._probe is not None

    def _touch_folders(self) -> None:
        for folder in self._folders:
            self._probed = folder, time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(folder)
        self._probed = None

    def _is_probe_stuck(self) -> bool:
        probe, probed = self._probe, self._probed
        is_late = probed is not None and time.monotonic() - probed[1] >= _PROBE_SECONDS * 0.9
        return bool(is_late and probe and probe.native_id and linux.waits_for_a_disk(probe.native_id))

    def is_probing(self) -> bool:
        """Whether the probe is still out, and has not yet been for long enough to tell."""
        probed = self._probed
        is_out = self._probe is not None and self._probe.is_alive()
        return is_out and (probed is None or time.monotonic() - probed[1] < PROBLEM_SECONDS)
