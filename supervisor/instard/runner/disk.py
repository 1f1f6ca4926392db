"""The free space that instar leaves alone, the caps on logs, and whether a disk answers.

As a disk fills, users' output is dropped first. Then users' new jobs are refused and admins' output is dropped. Last,
admins' new jobs are refused. What is left is for recording the ends of jobs, cancels and reconfigures.
"""

import contextlib
import os
import threading
import time

from msgspec import Struct

from instard import linux
from instard.config import model

_RESERVE_BYTES = 256 << 20
_STUCK_SECONDS = 0.1


class Disk(Struct, frozen=True):
    size: int
    free: int
    reserve: int


def disk_of(folder: str, config: model.Store) -> Disk:
    size, free = linux.disk_space(folder)
    return Disk(size, free, min(_RESERVE_BYTES, size // 8) if config.reserve is None else config.reserve)


def log_caps(state_dir: str, config: model.Store) -> dict[str, int]:
    """For all logs, in bytes. The running jobs have one half of each cap, and the finished ones the other."""
    disk = disk_of(os.path.join(state_dir, "logs"), config)
    size = disk.size or 2**62  # Some file systems do not tell.
    return {
        "reserve": disk.reserve,
        "per_user": size // 2 if config.max_logs_per_user is None else config.max_logs_per_user,
        "total": 2 * size if config.max_logs is None else config.max_logs,
    }


class Probe:
    """Touches folders, in a thread, as a frozen disk holds up whoever writes to it."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._thread: threading.Thread | None = None
        self._waiting: tuple[str, float] | None = None  # For which folder, and since when.

    def start(self) -> bool:
        """False if one is under way."""
        if self._thread and self._thread.is_alive():
            return False
        self._thread = threading.Thread(target=self._touch, daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._thread = None
        return self._thread is not None

    def _touch(self) -> None:
        for folder in self._folders:
            self._waiting = folder, time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(folder)
        self._waiting = None

    def waited(self) -> float | None:
        """None if no probe is out."""
        waiting = self._waiting
        if self._thread is None or not self._thread.is_alive():
            return None
        return time.monotonic() - waiting[1] if waiting else 0.0

    def stuck_folder(self) -> str | None:
        thread, waiting = self._thread, self._waiting
        is_late = waiting and time.monotonic() - waiting[1] >= _STUCK_SECONDS * 0.9
        return waiting[0] if waiting and is_late and thread and linux.waits_for_a_disk(thread.native_id or 0) else None

    def ask(self) -> str | None:
        """As `stuck_folder`, but it makes sure that a probe has had a moment."""
        if self.start() and self._thread:
            self._thread.join(_STUCK_SECONDS)
        return self.stuck_folder()
