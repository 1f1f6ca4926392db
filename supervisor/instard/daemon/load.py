"""Reading the config and the plugins: everything that `instard --check` does too."""

import hashlib
import os
import sys

import msgspec
from msgspec import Struct

import instar
import instard
from instard.backend import CONTROLLERS, Backend, Site, Support
from instard.cgroups import systemd
from instard.cgroups.devices import unidentified
from instard.cgroups.site import instance_name, site_of
from instard.config.changes import Settings, flatten, setting
from instard.config.convert import convert
from instard.config.load import Document
from instard.config.model import Config, Hook
from instard.config.service_checks import complete, require_haproxy
from instard.config.sources import Sources
from instard.errors import LoadError
from instard.gpus.stock import Stock, fingerprint, survey
from instard.metrics.registry import Registry
from instard.plugin import Gpu
from instard.plugins.context import Offer
from instard.plugins.loader import load_plugins
from instard.rpc.access import check_access, uid_named
from instard.schedules.plan import Planned, load_schedules


class Loaded(Struct):
    config: Config
    sources: Sources
    settings: Settings
    offers: list[Offer]
    registry: Registry
    schedules: dict[str, Planned] = {}
    stock: Stock = msgspec.field(default_factory=Stock)
    gpu_fingerprint: object = None  # From just before `stock` was taken.
    absent: dict[str, LoadError] = {}  # Device nodes that the config names. Each is late, or else mistyped.

    @property
    def backends(self) -> dict[str, Backend]:
        return {name: backend for offer in self.offers for name, backend in offer.backends.items()}

    @property
    def hooks(self) -> list[Hook]:
        return [*self.config.hooks, *(hook for offer in self.offers for hook in offer.hooks)]

    @property
    def hook_seconds(self) -> float:
        return sum(hook.timeout for hook in self.hooks)

    @property
    def prolog_seconds(self) -> float:
        return sum(hook.timeout for hook in self.hooks if hook.event == "prolog")

    @property
    def gpus(self) -> dict[str, Gpu]:
        return self.stock.bookable

    @property
    def device_paths(self) -> list[str]:
        return [*(self.config.gpus.devices or ()), *self.config.jobs.deny_devices]

    def survey(self) -> Stock:
        offered = {key: gpu for offer in self.offers for key, gpu in offer.gpus.items()}
        return survey(self.config.gpus.devices, self.config.jobs.deny_devices, offered)

    def take_fingerprint(self) -> object:
        return fingerprint(self.device_paths)

    @property
    def addresses(self) -> dict[str, str]:
        """The protocol of each listener."""
        wanted = {address: f"plugin {offer.name}" for offer in self.offers for address in offer.listeners}
        address = self.config.metrics.listen
        if address and wanted.setdefault(address, "http") != "http":
            raise LoadError("listen", f"metrics.listen and {wanted[address]} both want {address}")
        for name, service in self.config.services.items():
            if shared := wanted.keys() & service.listen:
                raise LoadError("listen", f"service {name} and instard itself both want {min(shared)}")
        return wanted


def load(sources: Sources, state_dir: str) -> Loaded:
    document = Document(sources)
    config = convert(document)
    config = msgspec.structs.replace(config, services=complete(config.services, document, sources))
    if not sources.stored:  # A daemon that has crashed must come back, also if HAProxy has gone since.
        require_haproxy(config.services, config.daemon.haproxy, document)
        _check_shares(config, document)
    check_access(config.access, document)
    registry = Registry()
    offers, plugin_code = load_plugins(config, document, sources, state_dir, registry)
    loaded = Loaded(config, sources, flatten(document.tree) | plugin_code | _own_code(), offers, registry)
    loaded.settings |= flatten({"services": {name: {"env": each.env} for name, each in config.services.items()}})
    loaded.schedules = load_schedules(config, document, sources)
    loaded.settings |= flatten(
        {"schedules": {name: {"env": each.settings.env} for name, each in loaded.schedules.items()}}
    )
    for key, values, known in (
        ("backend", [config.cgroup.backend], ["auto", *loaded.backends]),
        ("require", config.cgroup.require, [*CONTROLLERS, "cpuacct"]),
    ):
        if unknown := set(values) - set(known):
            raise document.error(("cgroup", key), f"there is no {min(unknown)!r}; choose from {', '.join(known)}")
    _find_devices(loaded, document)
    return loaded


def _check_shares(config: Config, document: Document) -> None:
    for user in config.queue.shares:
        try:
            uid_named(user)
        except ValueError as error:
            raise document.error(("queue", "shares"), str(error)) from None


def _find_devices(loaded: Loaded, document: Document) -> None:
    loaded.gpu_fingerprint = loaded.take_fingerprint()
    loaded.stock = loaded.survey()
    offered = {key for offer in loaded.offers for key in offer.gpus}
    if found := " ".join(gpu.name for key, gpu in loaded.gpus.items() if key not in offered):
        loaded.settings["instar.gpus"] = setting(found, found)
    for path in loaded.config.gpus.devices or ():
        if path in loaded.stock.awaited and not os.path.exists(path):
            loaded.absent[path] = document.error(("gpus", "devices"), f"{path}: No such file or directory")
    for path in unidentified(loaded.config.jobs.deny_devices):
        loaded.absent[path] = document.error(("jobs", "deny_devices"), f"{path}: No such file or directory")


def _own_code() -> Settings:
    digest = hashlib.sha256()
    for package in (instar, instard):
        for folder, subfolders, names in os.walk(package.__path__[0]):  # pathlib takes three times as long.
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    digest.update(file.read())
    python = f"{sys.version.split()[0]} in {os.path.realpath(sys.prefix)}".encode(errors="replace").decode()
    shown = {"version": instar.__version__, "code": digest.hexdigest()[:8], "python": python}
    return {f"instar.{key}": setting(value, value) for key, value in shown.items()}


def cgroup_setting(backend: str, support: Support) -> Settings:
    """A controller that has come or gone is a change too."""
    shown = " ".join((backend, *support.controllers))
    return {"instar.cgroup": setting(shown, shown)}


def find_site(config: Config, state_dir: str, keeper: int | None, front: int) -> Site:
    """Where the keeper is, or else where one would be."""
    name, own = instance_name(state_dir), [pid for pid in (keeper, front, os.getpid()) if pid and pid > 0]
    if keeper:
        try:
            return site_of(keeper, name, own)
        except (FileNotFoundError, ProcessLookupError):
            pass
    site = site_of(os.getpid(), name, own)
    return systemd.expected_site(site) if config.cgroup.systemd_scope and systemd.bus_address() else site
