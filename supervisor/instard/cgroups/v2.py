"""The unified hierarchy.

BASE/                    the keeper's cgroup: a delegated scope, or a container's root
BASE/instar-ID.main/     our own processes, if BASE had to be emptied to hand out controllers
BASE/instar-ID/job-12/
"""

import contextlib
import os
import re
import signal
from collections.abc import Mapping

from instar.messages import Limits, Usage
from instard import linux
from instard.cgroups import devices, disks
from instard.cgroups.files import (
    CPU_PERIOD,
    NO_SWAP_ACCOUNTING,
    Folder,
    host_has_swap,
    read_words,
    signal_all,
    stop_all,
)
from instard.cgroups.site import V2, leaf_name
from instard.plugin import Backend, Group, Leader, Site, Support

WANTED = ("cpu", "cpuset", "io", "memory", "pids")


class V2Backend(Backend):
    def probe(self, site: Site) -> Support:
        if (base := site.cgroups.get(V2)) is None:
            return Support("cgroup v2 is not mounted")
        if not (os.access(base, os.W_OK) and os.access(f"{base}/cgroup.procs", os.W_OK)):
            fix = "run as root, under `systemd --user`, or in a container with a writable cgroup"
            return Support(f"{base} is not writable; {fix}")
        offered = read_words(base, "cgroup.controllers")
        enabled = read_words(base, "cgroup.subtree_control")
        missing = {name: _who_withholds(base, name) for name in WANTED if name not in offered}
        closed = set(WANTED) & (set(offered) - set(enabled))
        if closed and (strangers := _strangers(base, site)):
            why = (
                f"{base} also holds processes that instar did not start (pid {strangers[0]}), so it cannot "
                "hand out controllers; start instard in a cgroup of its own, or as the container's first process"
            )
            missing |= dict.fromkeys(closed, why)
        if "memory" in missing:
            missing["swap"] = missing["memory"]
        elif host_has_swap() and not _accounts_swap(base):
            missing["swap"] = NO_SWAP_ACCOUNTING
        if why_not := devices.why_no_bpf():
            missing["devices"] = why_not
        if not _has_below_root(base, "cgroup.freeze", default=True):
            missing["freezer"] = "cgroup v2 has a freezer from Linux 5.2; SIGSTOP is used instead"
        controllers = sorted({*WANTED, "swap", "devices", "freezer"} - set(missing))
        return Support(None, controllers, missing, "".join(read_words(base, "cpuset.cpus.effective")) or None)

    def roots(self, site: Site) -> dict[str, str]:
        return {V2: os.path.join(site.cgroups[V2], site.name)}

    def prepare(self, site: Site, handles: Mapping[str, int]) -> None:
        # systemd may withdraw a controller between our read and our write. Each one can go once.
        for _ in WANTED:
            with contextlib.suppress(FileNotFoundError):
                return _hand_down(site, handles[V2])
        _hand_down(site, handles[V2])

    def group(self, handles: Mapping[str, int], name: str, leader: Leader | None) -> Group:
        return _V2Group(Folder(handles[V2], name))


def _hand_down(site: Site, handle: int) -> None:
    base, root = Folder(handle, ".."), Folder(handle, ".")
    closed = _closed(base)
    if closed and not _strangers(site.cgroups[V2], site):
        if base.has("cgroup.type"):  # The host's root lacks this file, and may keep its processes.
            _vacate(base, Folder(handle, f"../{leaf_name(site.name)}"), site)
        _enable(base, closed)
    _enable(root, _closed(root))


def _closed(folder: Folder) -> set[str]:
    offered = set(WANTED) & set(folder.read("cgroup.controllers").split())
    return offered - set(folder.read("cgroup.subtree_control").split())


def _enable(folder: Folder, controllers: set[str]) -> None:
    for name in sorted(controllers):
        folder.write("cgroup.subtree_control", f"+{name}")


def _vacate(base: Folder, leaf: Folder, site: Site) -> None:
    if not leaf.has("cgroup.procs"):
        leaf.make()
    for _ in range(10):  # A process of ours may fork while we move the others.
        for pid in map(int, base.read("cgroup.procs").split()):
            if _is_ours(pid, site):
                with contextlib.suppress(OSError):
                    leaf.write("cgroup.procs", pid)


def _strangers(base: str, site: Site) -> list[int]:
    if not os.path.exists(f"{base}/cgroup.type"):
        return []
    pids = map(int, read_words(base, "cgroup.procs"))
    return [pid for pid in pids if not _is_ours(pid, site) and (pid == 0 or linux.process_stat(pid))]


def _is_ours(pid: int, site: Site) -> bool:
    while pid and pid not in site.own_pids:
        stat = linux.process_stat(pid)
        pid = int(stat[1]) if stat else 0
    return bool(pid)


def _has_below_root(base: str, file: str, *, default: bool) -> bool:
    """The host's root cgroup lacks most files, so there we look in the cgroups below it."""
    if os.path.exists(f"{base}/cgroup.type"):
        folders = [base]
    else:
        folders = [entry.path for entry in os.scandir(base) if entry.is_dir()]
    return any(os.path.exists(f"{folder}/{file}") for folder in folders) if folders else default


def _accounts_swap(base: str) -> bool:
    has_memory = _has_below_root(base, "memory.max", default=False)
    return not has_memory or _has_below_root(base, "memory.swap.max", default=True)


def _who_withholds(base: str, name: str) -> str:
    child, parent = base, os.path.dirname(base)
    while os.path.exists(f"{parent}/cgroup.controllers"):
        if name in read_words(parent, "cgroup.controllers"):
            return f"{parent} withholds {name} from {os.path.basename(child)}; {_fix(parent, base, name)}"
        child, parent = parent, os.path.dirname(parent)
    if os.path.exists(f"{child}/cgroup.type"):
        return f"the host withholds {name} from this container's cgroup, {child}; enable it there"
    return (
        f"{child} has no {name} controller: it is bound to cgroup v1 or turned off; "
        'set [cgroup] backend = "v1", or boot with cgroup_no_v1=all and without cgroup_disable'
    )


def _fix(parent: str, base: str, name: str) -> str:
    if not os.path.isdir("/run/systemd/system"):
        return f"run: echo +{name} > {parent}/cgroup.subtree_control (and below it), then instar reconfigure"
    if re.search(r"/user@\d+\.service", base) and not re.search(r"/user@\d+\.service", parent):
        return (
            "as root, put [Service] Delegate=cpu cpuset io memory pids in "
            "/etc/systemd/system/user@.service.d/delegate.conf, run systemctl daemon-reload, and log in again"
        )
    unit = os.path.basename(parent) if "." in os.path.basename(parent) else "-.slice"
    return (
        f"remove {name} from any DisableControllers= that `systemctl cat -- {unit}` shows, "
        "run systemctl daemon-reload, then instar reconfigure"
    )


class _V2Group(Group):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @property
    def path(self) -> str:
        return self._folder.path

    def create(self, limits: Limits) -> list[int]:
        self._folder.make()
        self._set(limits, lift=False)
        if limits.denied_devices:
            cgroup = self._folder.open(".", os.O_RDONLY | os.O_DIRECTORY)
            try:
                devices.deny(cgroup, devices.identify(limits.denied_devices))
            finally:
                os.close(cgroup)
        return [self._folder.open("cgroup.procs", os.O_WRONLY)]

    def update(self, limits: Limits) -> None:
        self._set(limits, lift=True)

    def _set(self, limits: Limits, *, lift: bool) -> None:
        folder = self._folder
        can_swap = limits.swap_bytes is not None and (folder.has("memory.swap.max") or host_has_swap())
        quota = None if limits.cpus is None else f"{round(limits.cpus * CPU_PERIOD)} {CPU_PERIOD}"
        for file, value, unlimited in (
            ("memory.swap.max", limits.swap_bytes if can_swap else None, "max"),
            ("cpu.max", quota, "max"),
            ("cpuset.cpus", limits.cpuset, None),
            ("pids.max", limits.max_pids, "max"),
            ("memory.max", limits.memory_bytes, "max"),  # This comes last, as lowering it can kill the job.
        ):
            if value is not None:
                folder.write(file, value)
            elif lift and folder.read(file).strip():
                folder.write(file, unlimited or folder.read("../cpuset.cpus.effective").strip())

    def pids(self) -> list[int]:
        return self._folder.pids()

    def is_empty(self) -> bool:
        return not self._folder.table("cgroup.events").get("populated")

    def kill(self) -> None:
        if self._folder.has("cgroup.kill"):
            self._folder.write("cgroup.kill", 1)
        elif not self.is_empty():
            self.freeze()  # Otherwise the job could fork faster than we kill.
            signal_all(self.pids())

    def freeze(self) -> bool:
        if self._folder.has("cgroup.freeze"):
            self._folder.write("cgroup.freeze", 1)
            return bool(self._folder.table("cgroup.events").get("frozen"))
        return stop_all(self.pids())

    def thaw(self) -> None:
        if self._folder.has("cgroup.freeze"):
            self._folder.write("cgroup.freeze", 0)
        else:
            signal_all(self.pids(), signal.SIGCONT)

    def usage(self) -> Usage:
        folder = self._folder
        usage = Usage()
        if (microseconds := folder.table("cpu.stat").get("usage_usec")) is not None:
            usage.cpu_seconds = microseconds / 1e6
        if (current := folder.number("memory.current")) is not None:
            stat = folder.table("memory.stat")
            usage.cache_bytes = max(stat.get("file", 0) - stat.get("shmem", 0), 0)
            usage.memory_bytes = max(current - usage.cache_bytes, 0)
            usage.peak_memory_bytes = folder.number("memory.peak")
            events = folder.table("memory.events")
            usage.oom_kills = events.get("oom_kill")
            if usage.peak_memory_bytes is None and events.get("max"):  # Before Linux 5.19, this is all we can tell.
                usage.peak_memory_bytes = folder.number("memory.max")
        if folder.has("io.stat"):
            text = folder.read("io.stat")
            usage.read_bytes = disks.total(re.findall(r"(\d+:\d+) rbytes=(\d+)", text))
            usage.write_bytes = disks.total(re.findall(r"(\d+:\d+) rbytes=\d+ wbytes=(\d+)", text))
        return usage

    def remove(self) -> None:
        self._folder.remove()
