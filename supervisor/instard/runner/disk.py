"""The free space that instar leaves alone, and the caps on logs.

As a disk fills, users' output is dropped first. Then users' new jobs are refused and admins' output is dropped. Last,
admins' new jobs are refused. What is left is for recording the ends of jobs, cancels and reconfigures.
"""

import os

from msgspec import Struct

from instard import linux
from instard.config import model

_RESERVE_BYTES = 256 << 20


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
