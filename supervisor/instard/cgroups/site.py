"""Which cgroups a process is in, as paths, wherever they are mounted."""

import hashlib
import os
import re

from instard.backend import Site

V2 = "v2"


def instance_name(state_dir: str) -> str:
    return "instar-" + hashlib.sha256(os.fsencode(os.path.realpath(state_dir))).hexdigest()[:10]


def leaf_name(instance: str) -> str:
    """Where our own processes move, so that their cgroup can hand out controllers."""
    return f"{instance}.main"


def site_of(pid: int, name: str, own_pids: list[int]) -> Site:
    mounted = mounts()
    cgroups = {}
    with open(f"/proc/{pid}/cgroup", errors="surrogateescape") as file:
        for line in file:
            _, controllers, position = line.rstrip("\n").split(":", 2)
            position = position.removesuffix(leaf_name(name))
            hierarchies = controllers.split(",") if controllers else [V2]
            for controller in hierarchies:
                for root, point in mounted.get(controller, ()):
                    below = os.path.relpath(position, root)
                    if ".." not in f"{position}/{below}".split("/") and os.path.isdir(f"{point}/{below}"):
                        cgroups[controller] = os.path.normpath(f"{point}/{below}")
    return Site(name, cgroups, own_pids)


def mounts() -> dict[str, list[tuple[str, str]]]:
    """For "v2" and each v1 controller: which cgroup is mounted, and where."""
    found: dict[str, list[tuple[str, str]]] = {}
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        for line in file:
            left, _, right = line.partition(" - ")
            kind, *_, options = right.split()
            if kind in ("cgroup", "cgroup2"):
                root, point = (re.sub(r"\\([0-7]{3})", _unescape, field) for field in left.split()[3:5])
                controllers = [V2] if kind == "cgroup2" else options.split(",")
                for controller in controllers:
                    if os.path.exists(f"{point}/cgroup.procs"):  # Otherwise something is mounted over it.
                        found.setdefault(controller, []).append((root, point))
    return found


def _unescape(match: re.Match[str]) -> str:
    return chr(int(match[1], 8))
