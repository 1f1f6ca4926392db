"""What a service's settings mean on this node."""

import os
from collections.abc import Mapping

from instar.errors import CallError
from instar.text import from_wire, to_wire
from instard.backend import Support
from instard.config.services import Service as Settings
from instard.gpus.pool import GpuPool
from instard.model.plan import Plan, limits_of
from instard.rpc.access import uid_to_run_as
from instard.runner.limits import require_enforceable
from instard.runner.rlimits import require_settable
from instard.store import Store


def make_plan(config: Mapping[str, Settings], store: Store) -> Plan:
    plan = Plan(config, store.services.all() if store.exists else [])
    plan.cwds = {name: resolve_cwd(config[name].cwd) for name in plan.names if name in config}
    return plan


def resolve_cwd(link: str | None) -> str | None:
    """This may block."""
    return link and to_wire(os.path.realpath(from_wire(link)))


def uid_of(settings: Settings) -> int:
    """Raises ValueError."""
    return uid_to_run_as(settings.user)


def why_it_cannot_run(settings: Settings, support: Support, gpus: GpuPool) -> str | None:
    try:
        uid_of(settings)
        require_enforceable(limits_of(settings), support)
        gpus.require_enforceable(settings.gpus, support)
        require_settable(settings.rlimits)
    except (ValueError, CallError) as error:
        return str(error)
    if settings.gpus * settings.instances > len(gpus):
        return f"it needs {settings.gpus * settings.instances} GPUs, and this node has {len(gpus)}"
    if settings.cwd and not os.path.isdir(settings.cwd):
        return f"its cwd, {settings.cwd}, is not a directory"
    return None
