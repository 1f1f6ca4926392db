"""The legacy hierarchies: one root and one folder per job in each."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Mapping

from instar.messages import Limits, Usage
from instard.cgroups import devices, disks
from instard.cgroups.files import (
    CPU_PERIOD,
    NO_SWAP_ACCOUNTING,
    Folder,
    host_has_swap,
    read_words,
    signal_all,
)
from instard.plugin import Backend, Group, Leader, Site, Support

# The freezer comes first: it tells which processes belong to a job.
_HIERARCHIES = ("freezer", "memory", "cpuset", "cpu", "cpuacct", "pids", "devices", "blkio")
_CAP_SYS_ADMIN = 21
_NO_LIMIT = 2**63 - 1
_QUOTA, _CPUS = "cpu.cfs_quota_us", "cpuset.cpus"
_LEAST_QUOTA = 1000


class V1Backend(Backend):
    def probe(self, site: Site) -> Support:
        missing = {}
        for name in _HIERARCHIES:
            if name not in site.cgroups:
                missing[name] = f"the v1 {name} controller is not mounted; mount -t cgroup -o {name} it"
            elif not os.access(site.cgroups[name], os.W_OK):
                missing[name] = f"{site.cgroups[name]} is not writable; run instard as root"
        if "freezer" in missing:
            return Support(missing["freezer"])
        if "cpu" not in missing and not os.path.exists(f"{site.cgroups['cpu']}/cpu.cfs_quota_us"):
            missing["cpu"] = "this kernel was built without CONFIG_CFS_BANDWIDTH"
        if "devices" not in missing and not _has_capability(_CAP_SYS_ADMIN):
            missing["devices"] = "the v1 devices controller needs CAP_SYS_ADMIN; run instard as root"
        if "memory" in missing:
            missing["swap"] = missing["memory"]
        elif host_has_swap() and not os.path.exists(f"{site.cgroups['memory']}/memory.memsw.limit_in_bytes"):
            missing["swap"] = NO_SWAP_ACCOUNTING
        if "blkio" in missing:
            missing["io"] = missing["blkio"]
        controllers = sorted({*_HIERARCHIES, "swap", "io"} - {*missing, "blkio"})
        cpus = "".join(read_words(site.cgroups["cpuset"], "cpuset.cpus")) if "cpuset" in controllers else None
        return Support(None, controllers, missing, cpus)

    def roots(self, site: Site) -> dict[str, str]:
        usable = [name for name in _HIERARCHIES if os.access(site.cgroups.get(name, ""), os.W_OK)]
        return {name: os.path.join(site.cgroups[name], site.name) for name in usable}

    def prepare(self, site: Site, handles: Mapping[str, int]) -> None:
        if "cpuset" in handles:  # A cpuset takes no process until it has CPUs and memory nodes.
            base, root = Folder(handles["cpuset"], ".."), Folder(handles["cpuset"], ".")
            for file in ("cpuset.cpus", "cpuset.mems"):
                if root.read(file) != base.read(file):
                    root.write(file, base.read(file).strip())
            root.write("cgroup.clone_children", 1)
        if "memory" in handles and (root := Folder(handles["memory"], ".")).number("memory.use_hierarchy") == 0:
            root.write("memory.use_hierarchy", 1)

    def group(self, handles: Mapping[str, int], name: str, leader: Leader | None) -> Group:
        return _group(tuple(handles.items()), name)


@functools.lru_cache(64)  # A group has no state of its own, and a short job needs its group four times.
def _group(handles: tuple[tuple[str, int], ...], name: str) -> Group:
    return _V1Group({controller: Folder(handle, name) for controller, handle in handles})


def _has_capability(bit: int) -> bool:
    words = read_words("/proc/self", "status")
    return bool(int(words[words.index("CapEff:") + 1], 16) >> bit & 1)


def _limit_cpu(folder: Folder, quota: int) -> None:
    """v1 refuses a quota that is above an ancestor's or below a descendant's, where v2 lets the tighter one hold."""
    for nested in reversed(list(folder.tree())[1:]):
        most = quota * (nested.number("cpu.cfs_period_us") or CPU_PERIOD) // CPU_PERIOD
        if (nested.number(_QUOTA) or 0) > most:
            nested.write(_QUOTA, -1)
    if _takes_quota(folder, quota):
        return
    # The ancestor may lie above what a container can see, so we search for the most that the kernel takes.
    folder.write(_QUOTA, -1)
    taken, refused = _LEAST_QUOTA - 1, quota
    while refused - taken > 1:
        middle = (taken + refused) // 2
        if _takes_quota(folder, middle):
            taken = middle
        else:
            refused = middle


def _takes_quota(folder: Folder, quota: int) -> bool:
    try:
        folder.write(_QUOTA, quota)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def _move_cpuset(folder: Folder, cpus: str) -> None:
    """A nested group, such as a step's, must lie within its parent after each write. So all widen, and then narrow."""
    before = folder.read(_CPUS).strip()
    if before == cpus:
        return
    groups = list(folder.tree())
    both = f"{before},{cpus}" if before else cpus
    if len(groups) > 1:
        widen = [(group, both) for group in groups]
        narrow = [(group, cpus) for group in reversed(groups[1:])]
        for group, value in widen + narrow:
            with contextlib.suppress(FileNotFoundError):  # The job may remove a group that it made itself.
                group.write(_CPUS, value)
    folder.write(_CPUS, cpus)


class _V1Group(Group):
    def __init__(self, folders: dict[str, Folder]) -> None:
        self._folders = folders
        self._freezer = folders["freezer"]

    @property
    def path(self) -> str:
        return self._freezer.path

    def create(self, limits: Limits) -> list[int]:
        for folder in self._folders.values():
            folder.make()
        self._set(limits, lift=False)
        for device in devices.identify(limits.denied_devices or ()):
            self._deny(*device)
        with contextlib.ExitStack() as on_failure:
            fds = []
            for folder in self._folders.values():
                # The child has one thread, and moving a thread spares the kernel a global lock.
                fds.append(folder.open("tasks", os.O_WRONLY))
                on_failure.callback(os.close, fds[-1])
            on_failure.pop_all()
        return fds

    def _deny(self, kind: str, major: int, minor: int) -> None:
        folder = self._folders["devices"]
        folder.write("devices.deny", f"{kind} {major}:{minor} rwm")
        # Where the parent lists what is allowed, that write removes only an equal entry, and still succeeds.
        if covering := re.search(rf"(?m)^{kind} (\*|{major}):(\*|{minor}) [rw].*", folder.read("devices.list")):
            raise OSError(errno.EPERM, f"cannot deny device {major}:{minor}, as the parent allows `{covering[0]}`")

    def update(self, limits: Limits) -> None:
        self._set(limits, lift=True)

    def _set(self, limits: Limits, *, lift: bool) -> None:
        def can_lift(name: str, file: str) -> bool:
            return lift and name in self._folders and self._folders[name].has(file)

        if limits.cpus is not None:
            _limit_cpu(self._folders["cpu"], round(limits.cpus * CPU_PERIOD))
        elif can_lift("cpu", _QUOTA):
            self._folders["cpu"].write(_QUOTA, -1)
        if limits.cpuset is not None or can_lift("cpuset", _CPUS):
            folder = self._folders["cpuset"]
            _move_cpuset(folder, limits.cpuset or folder.read(f"../{_CPUS}").strip())
        if limits.max_pids is not None or can_lift("pids", "pids.max"):
            self._folders["pids"].write("pids.max", "max" if limits.max_pids is None else limits.max_pids)
        if limits.memory_bytes is not None:
            self._limit_memory(limits.memory_bytes, limits.memory_bytes + (limits.swap_bytes or 0))
        elif lift and "memory" in self._folders:
            self._limit_memory(_NO_LIMIT, _NO_LIMIT)

    def _limit_memory(self, memory: int, with_swap: int) -> None:
        folder = self._folders["memory"]
        both = "memory.memsw.limit_in_bytes"
        writes = [("memory.limit_in_bytes", memory)]
        if folder.has(both):
            # The kernel wants memory <= memory + swap after each write.
            if memory > (folder.number(both) or 0):
                writes.insert(0, (both, with_swap))
            else:
                writes.append((both, with_swap))
        elif host_has_swap() and memory != _NO_LIMIT:
            raise OSError(errno.ENOTSUP, NO_SWAP_ACCOUNTING)
        for file, value in writes:
            folder.write(file, value)

    def pids(self) -> list[int]:
        return self._freezer.pids()

    def kill(self) -> None:
        if self.pids():
            self.freeze()
            signal_all(self.pids())
            for folder in self._freezer.tree():  # On v1, a frozen process does not die until it is thawed.
                folder.write("freezer.state", "THAWED")

    def freeze(self) -> bool:
        self._freezer.write("freezer.state", "FROZEN")
        return self._freezer.read("freezer.state").strip() == "FROZEN"

    def thaw(self) -> None:
        if self._freezer.has("freezer.state"):
            self._freezer.write("freezer.state", "THAWED")

    def usage(self) -> Usage:
        usage = Usage()
        folders = self._folders
        if "cpuacct" in folders and (nanoseconds := folders["cpuacct"].number("cpuacct.usage")) is not None:
            usage.cpu_seconds = nanoseconds / 1e9
        if "memory" in folders and (stat := folders["memory"].table("memory.stat")):
            usage.cache_bytes = max(stat["total_cache"] - stat.get("total_shmem", 0), 0)
            usage.memory_bytes = stat["total_rss"] + stat.get("total_shmem", 0)
            usage.peak_memory_bytes = folders["memory"].number("memory.max_usage_in_bytes")
            nested = folders["memory"].tree()  # A group's count of OOM kills leaves out those of nested groups.
            usage.oom_kills = sum(folder.table("memory.oom_control").get("oom_kill", 0) for folder in nested)
        if "blkio" in folders and (text := folders["blkio"].read("blkio.throttle.io_service_bytes_recursive")):
            usage.read_bytes = disks.total(re.findall(r"(\d+:\d+) Read (\d+)", text))
            usage.write_bytes = disks.total(re.findall(r"(\d+:\d+) Write (\d+)", text))
        return usage

    def remove(self) -> None:
        for folder in self._folders.values():
            folder.remove()
