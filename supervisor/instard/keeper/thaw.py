"""Thaws suspended jobs when the host shuts down, so that their SIGTERM handlers run.

It falls to the keeper, since the daemon has stopped by then. A SIGTERM to the keeper alone is no shutdown,
so a job is thawed only once a SIGTERM waits for one of its own processes.
"""

import contextlib
import os
import signal

# For each hierarchy that freezes: the file, what it reads while frozen, and what thaws it.
_FREEZERS = {"": ("cgroup.freeze", ("1",), "0"), "freezer": ("freezer.state", ("FROZEN", "FREEZING"), "THAWED")}


def thaw(instance: str, *, every_job: bool) -> None:
    for hierarchy, root in _roots(instance).items():
        file, frozen, thawed = _FREEZERS[hierarchy]
        for folder, _, _ in os.walk(root):
            path = os.path.join(folder, file)
            if _read(path).strip() in frozen and (every_job or any(map(_has_sigterm_waiting, _pids(folder)))):
                with contextlib.suppress(OSError), open(path, "w") as freezer:
                    freezer.write(thawed)


def _roots(instance: str) -> dict[str, str]:
    """Where `cgroups.site` puts the jobs. That module is not in the keeper's archive."""
    own: dict[str, str] = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, position = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), position.removesuffix(f"{instance}.main"))
    roots = {}
    for line in _read("/proc/self/mountinfo").splitlines():
        left, _, right = line.partition(" - ")
        kind, *_, options = right.split()
        hierarchy = "" if kind == "cgroup2" else "freezer"
        if hierarchy in own and (kind == "cgroup2" or (kind == "cgroup" and "freezer" in options.split(","))):
            mounted, point = left.split()[3:5]
            root = os.path.join(point, os.path.relpath(own[hierarchy], mounted), instance)
            if os.path.isdir(root):
                roots[hierarchy] = root
    return roots


def _pids(folder: str) -> list[str]:
    return [pid for below, _, _ in os.walk(folder) for pid in _read(os.path.join(below, "cgroup.procs")).split()]


def _has_sigterm_waiting(pid: str) -> bool:
    mask = _read(f"/proc/{pid}/status").partition("\nShdPnd:")[2].split()[:1]
    if not mask:
        return False
    return bool(int(mask[0], 16) & (1 << (signal.SIGTERM - 1)))


def _read(path: str) -> str:
    """Empty if the process or the cgroup has gone."""
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""
