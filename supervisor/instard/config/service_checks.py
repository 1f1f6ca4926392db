"""What can be wrong with services beyond single values."""

import graphlib
import ipaddress
import re

from instard.config import haproxy
from instard.config.load import Document
from instard.config.programs import completed
from instard.config.services import Probe, Service, is_among, why_not_several
from instard.config.sources import Sources

MAX_SOCKETS = 200  # The first release's keeper, which may be the one that runs, sends them all in one message.
_MAX_TRUSTED = 1000
_FOR_PROXIES = ("drain", "canary", "trusted_proxies")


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
    return {name: completed(("services", name), service, document, sources) for name, service in services.items()}


def require_haproxy(services: dict[str, Service], chosen: str | None, document: Document) -> None:
    if name := next((name for name, service in services.items() if service.proxy), None):
        try:
            haproxy.require(chosen)
        except ValueError as error:
            raise document.error(("services", name, "proxy"), str(error)) from None


def _problems(service: Service, services: dict[str, Service]) -> list[tuple[str, str]]:
    found = [("after", f"there is no service {other!r}") for other in service.after if other not in services]
    for key, probe in service.probes.items():
        try:
            if sum(kind is not None for kind in (probe.http, probe.tcp, probe.command)) != 1:
                raise ValueError("a probe has exactly one of http, tcp and command")
            if probe.host is not None and not (probe.http and re.fullmatch(r"[!-~]{1,255}", probe.host)):
                raise ValueError('host is for an http probe, and is a name such as "example.org"')
            if probe.http and "{port}" in probe.http:
                raise ValueError('a path alone, such as "/healthz", goes to the port of each instance')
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
    if service.watch and service.ready == "exit":
        found.append(("watch", 'with ready = "exit" it runs once, so there is nothing to watch'))
    return found + _proxy_problems(service)


def _proxy_problems(service: Service) -> list[tuple[str, str]]:
    if not service.proxy:
        plain = Service(service.command)
        return [
            (key, 'needs a proxy, as in proxy = "http"')
            for key in _FOR_PROXIES
            if getattr(service, key) != getattr(plain, key)
        ]
    found = []
    if not service.listen:
        found.append(("proxy", 'needs listen, the address that clients use, such as ["0.0.0.0:8000"]'))
    if service.ready == "exit":
        found.append(("proxy", 'with ready = "exit" it runs once, so it serves nothing'))
    for key in ("canary", "trusted_proxies"):
        if getattr(service, key) and service.proxy != "http":
            found.append((key, 'needs proxy = "http", which can see requests'))
    if service.canary and not service.overlaps:
        found.append(("canary", "shares the traffic with the old release, so it needs overlap"))
    if len(service.trusted_proxies) > _MAX_TRUSTED:
        found.append(("trusted_proxies", f"has over {_MAX_TRUSTED} entries; name whole networks"))
    for network in service.trusted_proxies:
        if network != "unix" and not _is_network(network):
            found.append(("trusted_proxies", f'{network!r} is no address, network such as "10.0.0.0/8", or "unix"'))
    return found


def _is_network(text: str) -> bool:
    try:
        ipaddress.ip_network(text, strict=False)
    except ValueError:
        return False
    return "%" not in text  # A scope can hold any text.
