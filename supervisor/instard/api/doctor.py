"""What is enforced here and, for what is not, the fix."""

import os
import resource
from collections.abc import Iterable, Iterator, Mapping

from instar._units import format_size
from instar.messages import Finding, Service
from instard.backend import CONTROLLERS, Support
from instard.cgroups import systemd
from instard.cgroups.capacity import Capacity, of_host
from instard.cgroups.devices import unidentified
from instard.cgroups.trees import Tree
from instard.config.model import Config
from instard.gpus.pool import GpuPool
from instard.gpus.stock import Stock, survey
from instard.rpc.access import unknown_names, user_name
from instard.rpc.addresses import is_absent
from instard.runner.limits import why_no_job_can_run
from instard.services.plan import why_it_cannot_run

_GIVES = {
    "memory": "--memory",
    "swap": "--swap",
    "cpu": "--cpus",
    "cpuset": "--cpuset",
    "pids": "--max-pids",
    "devices": "denying devices",
    "freezer": "suspending by the freezer",
    "io": "I/O accounting",
}
_AILMENTS = {
    "failed": "has failed",
    "backoff": "is backing off",
    "waiting": "has not started",
    "suspended": "is suspended",
}
_FEW_FDS = 8192


def diagnose(
    config: Config, tree: Tree, support: Support, gpus: GpuPool, scope_problem: str | None, *, is_check: bool = True
) -> list[Finding]:
    """`is_check` is for `instard --check`, which has no daemon that would wait for a device."""
    backend, root = tree.backend, tree.path
    if backend == "none":
        consequence = "jobs get no cgroup and no limits, and a process can escape by setsid"
        findings = [Finding("cgroup", "warning", f"{consequence}: {support.missing['memory']}")]
    else:
        findings = [Finding("cgroup", "ok", f"backend {backend}" + (f" at {root}" if root else ""))]
        findings += (_controller(name, support) for name in CONTROLLERS)
    if why := gpus.why_not_fenced(support):
        findings.append(Finding("gpus", "warning", f"--gpus is not available: {why}"))
    elif gpus:
        fence = "each job can open only its own" if config.gpus.enforce else "nothing keeps a job to its own"
        findings.append(Finding("gpus", "ok", f"{len(gpus)} to book; {fence}"))
    if is_check:
        stock = survey(config.gpus.devices, config.jobs.deny_devices, {})
        findings += absent_devices(config, stock, level_if_named="error")
    if problem := why_no_job_can_run(config.jobs, support):
        findings.append(Finding("config", "error", problem))
    for name, service in config.services.items():
        if service.instances and (problem := why_it_cannot_run(service, support, gpus)):
            findings.append(Finding("config", "error", f"service {name}: {problem}"))
    findings += _systemd(config, scope_problem)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limit < _FEW_FDS:
        message = f"only {limit} may be open, and a running job takes 2; raise ulimit -Hn or LimitNOFILE="
        findings.append(Finding("files", "warning", message))
    for name in unknown_names(config.access):
        findings.append(Finding("access", "warning", f"[access] names {name}, which this host does not know"))
    return findings


def absent_devices(config: Config, stock: Stock, level_if_named: str = "warning") -> Iterator[Finding]:
    for path, why in stock.awaited.items():
        level = "warning" if config.gpus.devices is None else level_if_named
        yield Finding("gpus", level, f"{path} is booked only once it can be opened: {why}")
    for path in unidentified(config.jobs.deny_devices):
        message = f"jobs.deny_devices names {path}, which does not exist; jobs that start before it does can open it"
        yield Finding("devices", level_if_named, message)


def absent_addresses(addresses: Mapping[str, str]) -> Iterator[Finding]:
    for address, protocol in addresses.items():
        if is_absent(address):
            owner = "metrics.listen" if protocol == "http" else protocol
            yield Finding("listen", "warning", f"{owner} waits for {address}: no interface has that address")


def enclosure(capacity: Capacity) -> Iterator[Finding]:
    host, limits = of_host(), []
    if capacity.cpus < host.cpus:
        limits.append(f"{capacity.cpus:g} of the {host.cpus:g} CPUs")
    if capacity.memory_bytes < host.memory_bytes:
        limits.append(f"{format_size(capacity.memory_bytes)} of memory")
    if capacity.pids is not None:
        limits.append(f"{capacity.pids} processes and threads")
    if limits:
        yield Finding("capacity", "ok", f"the cgroup that instar runs in allows {', '.join(limits)}")


def ailing_services(services: Iterable[Service]) -> Iterator[Finding]:
    for service in services:
        # A service that is being deployed hides the state of its instances, so we ask those.
        ailing = [each for each in service.instances if each.state in _AILMENTS]
        if service.wanted and ailing:
            first = ailing[0]
            ready = f"{service.name} has {service.ready} of {service.wanted} instances ready"
            message = f"{ready}; {service.name}:{first.index} {_AILMENTS[first.state]}: {first.reason}"
            yield Finding("service", "warning", message)
        for warning in service.warnings:
            yield Finding("service", "warning", f"{service.name}: {warning}")


def _controller(name: str, support: Support) -> Finding:
    if name in support.controllers:
        return Finding(name, "ok", f"{_GIVES[name]} works")
    return Finding(name, "warning", f"{_GIVES[name]} is not available: {support.missing[name]}")


def _systemd(config: Config, scope_problem: str | None) -> list[Finding]:
    if not systemd.is_running():
        return []
    if not config.cgroup.systemd_scope:
        scope_problem = "cgroup.systemd_scope is false, so systemd ends the jobs with our unit or login"
    elif systemd.bus_address() is None:
        package = "dbus" if os.geteuid() == 0 else "dbus-user-session"
        scope_problem = f"no D-Bus, so no scope, and jobs end with our unit or login; install {package}"
    findings = [Finding("systemd", "warning" if scope_problem else "ok", scope_problem or "jobs have their own scope")]
    user = user_name(os.geteuid())
    if os.geteuid() != 0 and not os.path.exists(f"/var/lib/systemd/linger/{user}"):
        findings.append(Finding("linger", "warning", f"jobs end when {user} logs out; run: loginctl enable-linger"))
    return findings
