"""services, and the commands that deploy them."""

from __future__ import annotations

import argparse
import time

from instar._units import format_duration
from instar.errors import ConnectionLost
from instar.text import to_wire
from instarctl import values
from instarctl.deploy_progress import deploy_progress
from instarctl.output import VERDICT_UNKNOWN, UsageError, complain, moment, print_fields, print_json, print_table
from instarctl.schedules import schedules_among, start_schedule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel


def services_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", type=to_wire, metavar="SERVICE")


def services(channel: Channel, options: argparse.Namespace) -> None:
    _print(channel.call("ListServices", names=options.names), options)


def _print(reply: dict[str, Any], options: argparse.Namespace) -> None:
    if options.json:
        print_json(reply)
    else:
        rows = (_row(service, reply.get("nowMonotonic")) for service in reply["services"])
        print_table(("NAME", "STATE", "READY", "RESTARTS", "UP", "DETAIL"), rows)
        warn_about(reply["services"])


def warn_about(services: list[dict[str, Any]]) -> None:
    for service in services:
        for warning in service.get("warnings", ()):
            complain(f"warning: service {service['name']}: {warning}")


def _row(service: dict[str, Any], now: float | None) -> tuple[object, ...]:
    instances = service["instances"]
    ready = "{ready}/{wanted}".format(**service)
    staying = [each for each in instances if each["state"] != "stopping"] or instances
    youngest = min((_up_seconds(each, now) for each in staying if each["startedAt"]), default=None)
    return (
        service["name"],
        service["state"],
        ready,
        sum(each["restarts"] for each in instances),
        _duration(youngest),
        _detail(staying, service["reason"] or " ".join(service["listen"])),
    )


def _up_seconds(instance: dict[str, Any], now: float | None) -> float:
    if now is None or instance["startedMonotonic"] is None:  # An older daemon gives only the time of day.
        return max(time.time() - float(instance["startedAt"]), 0)
    return max(now - float(instance["startedMonotonic"]), 0)


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


def _detail(instances: list[dict[str, Any]], rest: str | None) -> str:
    count = sum(each.get("recentRestarts", 0) for each in instances)
    noun = "restart" if count == 1 else "restarts"
    recent = f"{count} recent {noun}" if count else None
    return "; ".join(filter(None, (recent, rest)))


def show_service(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("ListServices", names=[options.id])
    (service,) = reply["services"]
    if options.json:
        print_json(service)
        return
    print_fields((field, service[field]) for field in ("name", "state", "reason", "wanted", "ready", "cwd"))
    print_fields([("release", service.get("release")), *(("listen", address) for address in service["listen"])])
    if service.get("proxy"):
        print_fields([("proxy", service["proxy"] + (f", job {service['proxyId']}" if service["proxyId"] else ""))])
    rows = [
        (
            f"{options.id}:{i['index']}",
            i["state"],
            i["id"],
            i["pid"],
            i["restarts"],
            _duration(_up_seconds(i, reply.get("nowMonotonic"))) if i["startedAt"] else None,
            _detail([i], i["reason"] or (f"port {i['port']}" if i.get("port") else None)),
        )
        for i in service["instances"]
    ]
    if rows:
        print()
        print_table(("INSTANCE", "STATE", "JOB", "PID", "RESTARTS", "UP", "DETAIL"), rows, fit=False)
    warn_about([service])


def _change(channel: Channel, options: argparse.Namespace, method: str, **parameters: object) -> int:
    try:
        with deploy_progress(channel, options, options.names if "names" in options else [options.name]):
            reply = channel.call(method, **parameters)
        _print(reply, options)
    except (ConnectionLost, KeyboardInterrupt) as error:
        complain(f"{str(error) or 'interrupted'}\nthe verdict is unknown; see `instar services`")
        return VERDICT_UNKNOWN
    return 0


def start_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", type=to_wire, metavar="SERVICE")


stop_arguments = start_arguments


def restart_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="every service that is not stopped")
    parser.add_argument("names", nargs="*", type=to_wire, metavar="SERVICE")


def start(channel: Channel, options: argparse.Namespace) -> int:
    scheduled = schedules_among(channel, options.names)
    names = [name for name in options.names if name not in scheduled]
    status = _change(channel, options, "StartServices", names=names) if names else 0
    for name in scheduled if status == 0 else ():
        start_schedule(channel, name, as_json=options.json)
    return status


def stop(channel: Channel, options: argparse.Namespace) -> int:
    return _change(channel, options, "StopServices", names=options.names)


def restart(channel: Channel, options: argparse.Namespace) -> int:
    if options.all == bool(options.names):
        raise UsageError("give either the names of services, or --all")
    return _change(channel, options, "RestartServices", names=options.names, all=options.all or None)


def rollback_arguments(parser: argparse.ArgumentParser) -> None:
    start_arguments(parser)
    parser.add_argument(
        "--to", type=values.number(int, 0), metavar="N", help="go back to release N of `instar releases`"
    )


def rollback(channel: Channel, options: argparse.Namespace) -> int:
    return _change(channel, options, "RollbackServices", names=options.names, to=options.to)


def abort_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=to_wire, metavar="SERVICE")


def abort(channel: Channel, options: argparse.Namespace) -> int:
    return _change(channel, options, "AbortDeploy", name=options.name)


releases_arguments = abort_arguments


def releases(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("ListReleases", name=options.name)
    if options.json:
        print_json(reply)
    else:
        heads = ("RELEASE", "WHEN", "USER", "ACTION", "CWD", "CHANGED", "VERDICT")
        print_table(heads, map(_release_row, reply["releases"]), fit=False)


def _release_row(release: dict[str, Any]) -> tuple[object, ...]:
    verdict = "live" if release["isLive"] else release["verdict"].replace("_", " ")
    if release["message"]:  # `--json` has the output that follows.
        verdict += ": " + release["message"].partition("\n")[0].removesuffix("; the end of its output:")
    when, changed = release["at"] and moment(release["at"]), ",".join(release["changes"]) or None
    return release["number"], when, release["user"], release["action"], release["cwd"], changed, verdict


def scale_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=to_wire, metavar="SERVICE")
    parser.add_argument("instances", type=values.number(int, 0), metavar="N")


def scale(channel: Channel, options: argparse.Namespace) -> int:
    return _change(channel, options, "ScaleService", name=options.name, instances=options.instances)
