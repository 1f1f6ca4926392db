"""Which backend takes new jobs, and the open roots of every backend that has any.

A tree is a backend with its roots. A job keeps the tree that it started in. Handles come from the
previous generation; only after a crash are they opened again, from the paths in the store.
"""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct

from instard.backend import CONTROLLERS, Backend, Group, Leader, Site, Support
from instard.cgroups.capacity import Capacity, of_host, within
from instard.cgroups.none import NoBackend
from instard.config.model import Cgroup
from instard.errors import LoadError
from instard.store import Store

_AUTOMATIC = ("v2", "v1")


class Tree(Struct, frozen=True, dict=True):
    backend: str
    roots: dict[str, str]

    @property
    def path(self) -> str | None:
        return next(iter(self.roots.values()), None)

    @functools.cached_property
    def key(self) -> str:
        return f"{self.backend}:{zlib.crc32(msgspec.json.encode(self.roots)):x}"


def choose(backends: Mapping[str, Backend], config: Cgroup, site: Site) -> tuple[str, Support]:
    if config.backend != "auto":
        support = backends[config.backend].probe(site)
        if support.problem:
            raise LoadError("cgroup", f"cannot use the {config.backend} cgroup backend: {support.problem}")
        name, why = config.backend, f"the {config.backend} backend has none; change [cgroup] backend"
    else:
        probes = {name: backends[name].probe(site) for name in _AUTOMATIC}
        usable = [name for name in probes if not probes[name].problem]
        name = max(usable, key=lambda name: len(probes[name].controllers), default="none")
        support = probes.get(name) or backends[name].probe(site)
        why = "no cgroup is usable: " + "; ".join(probe.problem for probe in probes.values() if probe.problem)
    absent = [controller for controller in CONTROLLERS if controller not in support.controllers]
    missing = {controller: support.missing.get(controller, why) for controller in absent}
    if "swap" in missing:  # A job would escape a memory limit into swap.
        missing.setdefault("memory", missing["swap"])
    controllers = [controller for controller in support.controllers if controller not in missing]
    return name, msgspec.structs.replace(support, controllers=controllers, missing=missing)


def check_required(config: Cgroup, support: Support) -> None:
    for controller in config.require:
        if controller not in support.controllers:
            why = support.missing.get(controller, "this backend has none")
            raise LoadError("cgroup", f"cgroup.require names {controller}, but {why}")


class Trees:
    def __init__(self, backends: Mapping[str, Backend], config: Cgroup, store: Store) -> None:
        self.backends = backends
        self._config = config
        self._store = store
        self.handles: dict[str, dict[str, int]] = {}
        self.current = Tree("none", {})
        self.support = Support()
        self.site: Site | None = None
        self._capacity = of_host()

    def capacity(self) -> Capacity:
        return self._capacity

    def measure(self, site: Site | None = None) -> bool:
        """Read the limits around the site again. Returns whether the capacity has changed."""
        before, site = self._capacity, site or self.site
        if site:
            self._capacity = within(site.cgroups)
        return self._capacity != before

    def settle(self, site: Site) -> None:
        """Choose the tree for new jobs, and make it ready."""
        name, _ = choose(self.backends, self._config, site)
        backend = self.backends[name]
        tree = Tree(name, backend.roots(site))
        try:
            for path in tree.roots.values():
                with contextlib.suppress(FileExistsError):
                    os.mkdir(path)
                    os.chmod(path, 0o755)
            handles = self.handles.get(tree.key, {})
            if not all(os.path.samestat(os.fstat(fd), os.stat(tree.roots[root])) for root, fd in handles.items()):
                self._close(tree.key)  # systemd removed the scope when it fell empty.
            backend.prepare(site, self._open(tree))
        except OSError as error:
            where = error.filename or tree.path
            raise LoadError("cgroup", f"cannot prepare the cgroup {where}: {error.strerror}") from None
        self.current, self.site = tree, site
        self.measure()
        self.support = choose(self.backends, self._config, site)[1]

    def support_of(self, key: str) -> Support:
        if key == self.current.key or self.site is None:
            return self.support
        return choose(self.backends, Cgroup(backend=key.rpartition(":")[0]), self.site)[1]

    def record(self) -> None:
        known = self._known()
        if self.current.key not in known:
            with self._store.transaction():
                self._store.facts.put("trees", {**known, self.current.key: self.current})

    def _known(self) -> dict[str, Tree]:
        return self._store.facts.get("trees", dict[str, Tree], {})

    def require_backends(self, keys: Iterable[str]) -> None:
        dropped = {key.rpartition(":")[0] for key in keys} - set(self.backends)
        if dropped:
            message = f"running jobs use the cgroup backend {min(dropped)}, which this config drops; let them end first"
            raise LoadError("cgroup", message)

    def _open(self, tree: Tree) -> dict[str, int]:
        if tree.key not in self.handles:
            with contextlib.ExitStack() as on_failure:
                handles = {}
                for name, path in tree.roots.items():
                    handles[name] = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                    on_failure.callback(os.close, handles[name])
                on_failure.pop_all()
            self.handles[tree.key] = handles
        return self.handles[tree.key]

    def _close(self, key: str) -> None:
        for fd in self.handles.pop(key, {}).values():
            os.close(fd)

    def group(self, key: str, name: str, leader: Leader | None) -> Group:
        backend = self.backends.get(key.rpartition(":")[0])
        if key not in self.handles and (tree := self._known().get(key)):
            with contextlib.suppress(FileNotFoundError):
                self._open(tree)
        if backend is None or key not in self.handles:  # After a reboot.
            return NoBackend().group({}, name, leader)
        return backend.group(self.handles[key], name, leader)

    def remove_unused(self, used: Iterable[str], *, keep_current: bool) -> None:
        keep = {*used, self.current.key} if keep_current else set(used)
        known = {**self._known(), self.current.key: self.current}
        kept_paths = {path for key in keep & set(known) for path in known[key].roots.values()}
        for key in (set(known) | set(self.handles)) - keep:
            self._close(key)
            paths = set(known.pop(key).roots.values()) if key in known else set()
            for path in paths - kept_paths:
                with contextlib.suppress(OSError):
                    os.rmdir(path)
        if known != self._known():
            with self._store.transaction():
                self._store.facts.put("trees", known)
