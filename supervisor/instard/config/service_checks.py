"""What can be wrong with services beyond single values, and reading their env files."""

import graphlib
import os
import pwd
import re

import msgspec

from instar._envfile import parse_env
from instar.text import to_wire
from instard.config.load import Document
from instard.config.services import Probe, Service, is_among, why_not_several
from instard.config.sources import Sources

MAX_SOCKETS = 200  # The first release's keeper, which may be the one that runs, sends them all in one message.


def complete(services: dict[str, Service], document: Document, sources: Sources) -> dict[str, Service]:
    owners: dict[str, str] = {}
    for name, service in services.items():
        if problems := _problems(service, services):
            key, problem = problems[0]
            raise document.error(("services", name, key), problem)
        for address in service.listen:
            if address in owners:
                raise document.error(("services", name, "listen"), f"{owners[address]} has {address} too")
            if len(owners) == MAX_SOCKETS:
                raise document.error(("services", name, "listen"), f"over {MAX_SOCKETS} sockets")
            owners[address] = name
    try:
        graphlib.TopologicalSorter({name: service.after for name, service in services.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise document.error(("services", cycle[0], "after"), f"a cycle: {' after '.join(cycle)}") from None
    return {name: _completed(name, service, document, sources) for name, service in services.items()}


def _problems(service: Service, services: dict[str, Service]) -> list[tuple[str, str]]:
    found = [("after", f"there is no service {other!r}") for other in service.after if other not in services]
    for key, probe in service.probes.items():
        try:
            if sum(kind is not None for kind in (probe.http, probe.tcp, probe.command)) != 1:
                raise ValueError("a probe has exactly one of http, tcp and command")
            if probe.http is not None and probe.endpoint(service.listen)[0] is None and not service.listen:
                raise ValueError("a path alone needs listen; otherwise write the whole URL")
            if probe.tcp and is_among(probe.tcp, service.listen):
                raise ValueError(
                    'instar holds that socket, so connecting proves nothing; use { http = "/" } or "notify"'
                )
        except ValueError as error:
            return [(key, str(error))]
    if (service.instances > 1 or service.overlaps) and (why := why_not_several(service)):
        found.append(("instances" if service.instances > 1 else "overlap", why))
    if "ready" in service.probes and service.probes["ready"].failures != Probe().failures:
        found.append(("ready", "failures is for health; readiness has ready_timeout"))
    if service.swap is not None and service.memory is None:
        found.append(("swap", "comes on top of a memory limit, so set memory too"))
    if service.cpuset is not None and not re.fullmatch(r"[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*", service.cpuset):
        found.append(("cpuset", 'expected a list of CPUs, such as "0-3,8"'))
    if service.ready == "exit" and service.restart == "always":
        found.append(("restart", 'with ready = "exit" it runs once, so it cannot always be restarted'))
    if service.essential and service.restart == "always" and service.max_restarts is None:
        found.append(("essential", "it would never end for good; change restart, or set max_restarts"))
    return found


def _completed(name: str, service: Service, document: Document, sources: Sources) -> Service:
    env: dict[str, str] = {}
    for position, path in enumerate(service.env_files):
        try:
            env |= {to_wire(key): to_wire(value) for key, value in parse_env(sources.read(path, _uid(service))).items()}
        except (OSError, ValueError) as error:
            problem = f"cannot read {path}: {getattr(error, 'strerror', error)}"
            raise document.error(("services", name, "env_files", position), problem) from None
    command = service.command
    if service.cwd is None and "/" in command[0]:
        folder = document.folder_of(("services", name, "command"))
        command = [os.path.abspath(os.path.join(folder, command[0])), *command[1:]]
    return msgspec.structs.replace(service, env=env | service.env, command=command)


def _uid(service: Service) -> int | None:
    user = service.user or ""
    if user.isdecimal():
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        return None
