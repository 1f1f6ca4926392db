"""status, drain, undrain, reconfigure, history, metrics, doctor and shutdown."""

from __future__ import annotations

import argparse
import os
import time

from instar._units import format_duration, format_size
from instar.errors import CallError, ConnectionLost, InstarError
from instar.text import printable, to_wire
from instarctl import values
from instarctl.output import (
    VERDICT_UNKNOWN,
    complain,
    describe_counts,
    lines,
    moment,
    print_fields,
    print_json,
    print_refusal,
    print_table,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel

_EXIT_SECONDS = 10.0


def status(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("Status")
    if options.json:
        print_json(reply)
        return
    cgroup, total, free = reply["cgroup"], reply["total"], reply["free"]
    keeper = f"pid {reply['keeperPid']}, version {reply['keeperVersion']}" if reply["keeperPid"] else "none"
    front = f"pid {reply['frontPid']}, version {reply['frontVersion']}"
    print_fields(
        [
            ("generation", reply["generation"]),
            ("daemon", f"pid {reply['pid']}, version {reply['version']}"),
            (
                "front",
                f"{front}; it is old, and only a restart of instard replaces it" if reply.get("frontIsOld") else front,
            ),
            ("keeper", keeper),
            ("plugins", ", ".join(reply["plugins"]) or "none"),
            ("cgroup", cgroup["backend"] + (f" at {cgroup['root']}" if cgroup["root"] else "")),
            ("controllers", " ".join(cgroup["controllers"]) or "none; see `instar doctor`"),
            ("jobs", describe_counts(reply["jobs"]) or "none"),
            ("queue", reply["drained"]),
            ("cpus", f"{free['cpus']:g} of {total['cpus']:g} free"),
            ("memory", f"{format_size(free['memoryBytes'])} of {format_size(total['memoryBytes'])} free"),
            ("gpus", f"{free['gpus']} of {total['gpus']} free" if total["gpus"] else None),
            *(("problem", problem) for problem in reply.get("problems", ())),
        ]
    )


def drain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reason", type=to_wire, metavar="TEXT", help="shown for each job that waits")
    parser.add_argument("--wait", action="store_true", help="return once no job runs")


def drain(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("Drain", reason=options.reason, wait=options.wait)
    if options.json:
        print_json(reply)
    else:
        print(f"drained; jobs that still run: {reply['jobsLeft']}")


def undrain(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("Undrain")
    if options.json:
        print_json(reply)
    else:
        print("jobs start again")


def reconfigure_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help="load it all and show the changes, but apply nothing")
    add("--if-changed", action="store_true", help="do nothing if config, plugins and code are the same")
    add("--probation", type=values.finite_duration, metavar="D", help="how long the new daemon must stay healthy")
    add("--to", type=values.number(int, 1), metavar="GENERATION", help="apply that generation's stored config")
    add("--batch", type=values.number(int, 1), metavar="N", help="with --nodelist, nodes at a time; default: a quarter")


def reconfigure(channel: Channel, options: argparse.Namespace) -> int:
    from instarctl.deploy_progress import deploy_progress  # `status` has no time for this import.

    asked = {"dryRun": options.dry_run, "ifChanged": options.if_changed, "probationSeconds": options.probation}
    try:
        with deploy_progress(channel, options):
            reply = channel.call("Reconfigure", to=options.to, **asked)
    except (ConnectionLost, KeyboardInterrupt) as error:
        complain(f"{str(error) or 'interrupted'}\nthe verdict is unknown; see `instar history`")
        return VERDICT_UNKNOWN
    except CallError as error:
        if error.name != "io.instar.RolledBack":
            raise
        if options.json:
            print_refusal(error)
        verb = "would roll" if options.dry_run else "rolled"
        complain("{} back in {phase}; generation {generation} still serves\n{message}".format(verb, **error.parameters))
        return 1
    if options.json:
        print_json(reply)
        return 0
    if reply["applied"]:
        print(f"generation {reply['generation']} is applied; clients paused for {_pause(reply)}")
    elif reply["changes"]:
        print(f"dry run: generation {reply['generation']} stays; a reconfigure would change")
    else:
        print(f"nothing has changed; generation {reply['generation']} stays")
    _print_changes(reply["changes"])
    if reply["applied"] and any(change["kind"] in ("start", "replace") for change in reply["changes"]):
        from instarctl.services import warn_about  # `status` has no time for this import.

        try:
            warn_about(channel.call("ListServices")["services"])
        except InstarError as error:  # The verdict stands, whatever has become of the daemon since.
            complain(f"cannot ask for warnings about the services: {error}")
    return 0


def _pause(reply: dict[str, Any]) -> str:
    return format_duration(reply["pauseSeconds"] or 0)


def _print_changes(changes: list[dict[str, Any]]) -> None:
    for line in describe_changes(changes):
        print(f"  {line}")


def describe_changes(changes: list[dict[str, Any]]) -> list[str]:
    forms = {"added": "+ {key} = {new}", "removed": "- {key} = {old}", "changed": "~ {key}: {old} -> {new}"}
    return [printable(forms.get(change["kind"], "{kind} {key}: {new}").format(**change)) for change in changes]


def history_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--limit", type=values.number(int, 1, 1000), default=1000, metavar="N", help="only the latest N"
    )


def history(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("History", limit=options.limit)
    if options.json:
        print_json(reply)
        return
    for attempt in reply["attempts"]:
        who = attempt["trigger"] + ("" if attempt["user"] == "-" else f" by {printable(attempt['user'])}")
        verdict = attempt["verdict"].replace("_", " ") + (f" in {attempt['phase']}" if attempt["phase"] else "")
        pause = "" if attempt["pauseSeconds"] is None else f", paused for {_pause(attempt)}"
        print(f"{moment(attempt['startedAt'])}  {who}: {verdict}, generation {attempt['generation']}{pause}")
        _print_changes(attempt["changes"])
        if attempt["message"]:
            print("  " + lines(attempt["message"]).replace("\n", "\n  "))


def metrics(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("Metrics")
    if options.json:
        print_json(reply)
    else:
        print(reply["text"], end="")


def doctor(channel: Channel, options: argparse.Namespace) -> int:
    reply = channel.call("Doctor")
    if options.json:
        print_json(reply)
    else:
        rows = ((each["level"], each["subject"], each["message"]) for each in reply["findings"])
        print_table(("LEVEL", "SUBJECT", "FINDING"), rows, fit=False)
    return int(any(each["level"] == "error" for each in reply["findings"]))


def shutdown_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kill", action="store_true", help="also end every job and the keeper, and remove cgroups")


def shutdown(channel: Channel, options: argparse.Namespace) -> int:
    socket_file = _identity(channel.path)
    reply = channel.call("Shutdown", kill=options.kill)
    give_up = time.monotonic() + _EXIT_SECONDS
    while not options.host and _identity(channel.path) == socket_file and time.monotonic() < give_up:
        time.sleep(0.005)  # Removing its socket is the last thing that instard does.
    left = reply["jobsLeft"]
    if options.json:
        print_json(reply)
    elif not options.kill:
        print("stopped" + (f"; jobs that run on: {left}" if left else ""))
    if options.kill and left:
        complain(f"stopped, but {left} jobs did not end or could not be recorded; start instard again to see which")
    return int(bool(options.kill and left))


def _identity(path: str) -> tuple[int, int] | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_mtime_ns
