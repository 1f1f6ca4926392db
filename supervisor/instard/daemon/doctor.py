"""What is enforced here and, for what is not, the fix."""

import os
import resource

from instar.messages import Finding
from instard.backend import CONTROLLERS, Support
from instard.cgroups import systemd
from instard.cgroups.trees import Tree
from instard.config.model import Config
from instard.jobs.gpus import GpuPool
from instard.jobs.limits import why_no_job_can_run
from instard.rpc.access import unknown_names, user_name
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
_FEW_FDS = 8192


def diagnose(config: Config, tree: Tree, support: Support, gpus: GpuPool, scope_problem: str | None) -> list[Finding]:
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
    if problem := why_no_job_can_run(config.jobs, support):
        findings.append(Finding("config", "error", problem))
    for name, service in config.services.items():
        if service.instances and (problem := why_it_cannot_run(service, support, gpus)):
            findings.append(Finding("config", "error", f"service {name}: {problem}"))
    findings += _systemd(config, scope_problem)
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _FEW_FDS:
        message = f"only {limit} may be open, and a running job takes 2; raise ulimit -Hn or LimitNOFILE="
        findings.append(Finding("files", "warning", message))
    for name in unknown_names(config.access):
        findings.append(Finding("access", "warning", f"[access] names {name}, which this host does not know"))
    return findings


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
