"""How much the node has to book: the host's, or less if a cgroup around instar has a limit."""

import os
from collections.abc import Iterator, Mapping

from msgspec import Struct

from instard.cgroups.files import read_words
from instard.cgroups.site import V2

_NEAR_BYTES = 1 << 20  # The kernel charges in batches, so a peak can stop just short of the limit.


class Capacity(Struct, frozen=True):
    cpus: float
    memory_bytes: int
    pids: int | None = None  # None if no cgroup limits them.


def of_host() -> Capacity:
    return Capacity(len(os.sched_getaffinity(0)), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def within(cgroups: Mapping[str, str]) -> Capacity:
    """`cgroups` is as in `Site`. They need not be writable, so this holds for every backend."""
    host = of_host()
    cpus = min([host.cpus, *_quotas(cgroups), *_cpuset_sizes(cgroups)])
    memory = min([host.memory_bytes, *(limit for limit, _ in _memory_limits(cgroups))])
    pids = (_number(folder, "pids.max") for folder in _around(cgroups, "pids"))
    return Capacity(cpus, memory, min((limit for limit in pids if limit is not None), default=None))


def exhausted_memory_limit(cgroups: Mapping[str, str]) -> int | None:
    """The tightest memory limit around instar, of those that have been reached."""
    most = of_host().memory_bytes
    return min((limit for limit, folder in _memory_limits(cgroups) if limit < most and _ran_out(folder)), default=None)


def has_reached(peak: int, limit: int) -> bool:
    return peak >= limit - _NEAR_BYTES


def _around(cgroups: Mapping[str, str], controller: str) -> Iterator[str]:
    """The cgroup that has this controller, and its ancestors as far as they are mounted."""
    folder = cgroups.get(controller) or cgroups.get(V2)
    while folder and os.path.exists(f"{folder}/cgroup.procs"):
        yield folder
        folder = os.path.dirname(folder).rstrip("/")


def _number(folder: str, file: str) -> int | None:
    """None for "max" and -1, which mean no limit."""
    words = read_words(folder, file)
    return int(words[0]) if words and words[0].isdigit() else None


def _entry(folder: str, file: str, key: str) -> int | None:
    words = read_words(folder, file)
    return int(words[words.index(key) + 1]) if key in words else None


def _quotas(cgroups: Mapping[str, str]) -> Iterator[float]:
    for folder in _around(cgroups, "cpu"):
        words = read_words(folder, "cpu.max")
        if not words:
            words = read_words(folder, "cpu.cfs_quota_us") + read_words(folder, "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) / int(words[1])


def _cpuset_sizes(cgroups: Mapping[str, str]) -> Iterator[int]:
    for folder in _around(cgroups, "cpuset"):
        for text in read_words(folder, "cpuset.cpus.effective") or read_words(folder, "cpuset.effective_cpus"):
            ranges = [span.split("-") for span in text.split(",")]
            yield sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)


def _memory_limits(cgroups: Mapping[str, str]) -> Iterator[tuple[int, str | None]]:
    """Each limit with its cgroup, or with None if that lies above what a container can see."""
    limits: dict[str | None, int | None] = {}
    for folder in _around(cgroups, "memory"):
        limits[folder] = _number(folder, "memory.limit_in_bytes" if "memory" in cgroups else "memory.max")
    if "memory" in cgroups:
        inherited = _entry(cgroups["memory"], "memory.stat", "hierarchical_memory_limit")
        if inherited not in limits.values():
            limits[None] = inherited
    return ((limit, folder) for folder, limit in limits.items() if limit is not None)


def _ran_out(folder: str | None) -> bool:
    if folder is None:
        return True
    if (peak := _number(folder, "memory.max_usage_in_bytes")) is not None:
        return has_reached(peak, _number(folder, "memory.limit_in_bytes") or 0)
    # memory.events also counts the events of the jobs' own limits, but it is all that Linux had before 5.2.
    file = "memory.events.local" if os.path.exists(f"{folder}/memory.events.local") else "memory.events"
    return bool(_entry(folder, file, "oom"))
