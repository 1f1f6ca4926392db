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


class CannotRaise(Exception):
    pass


def own(name: str) -> tuple[int, int]:
    soft, hard = resource.getrlimit(NAMES.index(name))
    return soft & UNLIMITED, hard & UNLIMITED


def _set(name: str, soft: int, hard: int) -> None:
    resource.setrlimit(NAMES.index(name), (-1 if soft >= 2**63 else soft, -1 if hard >= 2**63 else hard))


def make_room(launch: dict[str, Any]) -> Rlimits:
    """Raise the hard limits while we may be root. Returns what `apply` is to set."""
    inherited = launch.get("rlimits") or {}
    chosen = launch.get("chosen_rlimits") or {}
    changes = {}
    for name, default in DEFAULTS.items():
        soft, hard = inherited.get(name, default)
        needed = 0
        if name in chosen:
            soft, chosen_hard = chosen[name]
            hard = max(hard, soft) if chosen_hard is None else chosen_hard
            needed = soft if chosen_hard is None else hard
        own_soft, own_hard = own(name)
        if hard > own_hard:
            try:
                _set(name, own_soft, hard)
            except (ValueError, OSError):
                if needed > own_hard:
                    raise CannotRaise(f"cannot raise its {name} limit above the keeper's own, {own_hard}") from None
                soft, hard = min(soft, own_hard), own_hard
        if (soft, hard) != (own_soft, own_hard):
            changes[name] = soft, hard
    return changes


def apply(changes: Rlimits) -> None:
    """The last step before exec, since a small limit on files or memory would fail the steps before it."""
    for name, (soft, hard) in changes.items():
        _set(name, soft, hard)
