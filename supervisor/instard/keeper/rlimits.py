"""A child's resource limits. Those chosen for it override its submitter's, which override fixed defaults.

Only a chosen limit must hold. The others come as close as the keeper's own hard limits allow, as raising
one of those needs CAP_SYS_RESOURCE.
"""

from __future__ import annotations

import contextlib
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

UNLIMITED = 2**64 - 1  # This is the kernel's value, which compares as the largest, unlike Python's -1.
NAMES = (  # The index of a name is the kernel's number for it.
    "cpu",
    "fsize",
    "data",
    "stack",
    "core",
    "rss",
    "nproc",
    "nofile",
    "memlock",
    "as",
    "locks",
    "sigpending",
    "msgqueue",
    "nice",
    "rtprio",
    "rttime",
)
Rlimits = dict[str, tuple[int, int]]  # Soft and hard.


def _tasks_per_user() -> int:
    """The limit on a user's processes and threads that the kernel gives the first process."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/threads-max") as file:
        return int(file.read()) // 2
    return UNLIMITED


# These are the limits of a systemd service, except that memlock is unlimited, as RDMA and NCCL need.
DEFAULTS: Rlimits = {
    **dict.fromkeys(NAMES, (UNLIMITED, UNLIMITED)),
    **dict.fromkeys(("nproc", "sigpending"), (_tasks_per_user(), _tasks_per_user())),
    "stack": (8 << 20, UNLIMITED),
    "core": (0, UNLIMITED),
    "nofile": (1024, 524288),
    "msgqueue": (819200, 819200),
    "nice": (0, 0),
    "rtprio": (0, 0),
}


def own(name: str) -> tuple[int, int]:
    soft, hard = resource.getrlimit(NAMES.index(name))
    return soft & UNLIMITED, hard & UNLIMITED


def changes(launch: dict[str, Any], present: Rlimits) -> list[tuple[Any, ...]]:
    """For each limit to set: its number, its name and the pair.

    If the hard limit must rise: also the present pair, and the pair to fall back on, which is None if there is none.
    """
    inherited = launch.get("rlimits") or {}
    chosen = launch.get("chosen_rlimits") or {}
    found: list[tuple[Any, ...]] = []
    for number, name in enumerate(NAMES):
        soft, hard = inherited.get(name) or DEFAULTS[name]
        needed = 0
        if name in chosen:
            soft, chosen_hard = chosen[name]
            hard = max(hard, soft) if chosen_hard is None else chosen_hard
            needed = soft if chosen_hard is None else hard
        own_soft, own_hard = present[name]
        if hard > own_hard:
            fallback = None if needed > own_hard else _pair(min(soft, own_hard), own_hard)
            found.append((number, name, _pair(soft, hard), _pair(own_soft, own_hard), fallback))
        elif (soft, hard) != (own_soft, own_hard):
            found.append((number, name, _pair(soft, hard), None, None))
    return found


def _pair(soft: int, hard: int) -> tuple[int, int]:
    return -1 if soft >= 2**63 else soft, -1 if hard >= 2**63 else hard
