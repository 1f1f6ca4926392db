"""ps, show, pids, usage and events."""

from __future__ import annotations

import argparse
import csv
import shlex
import sys
import time

from instar._units import format_duration, format_size
from instar.errors import CallError
from instar.text import printable, to_wire
from instarctl import values
from instarctl.output import describe_counts, moment, print_fields, print_json, print_table
from instarctl.services import show_service

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from instar._channel import Channel

_LIMITS: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("memoryBytes", "memory", format_size),
    ("swapBytes", "swap", format_size),
    ("cpus", "cpus", "{:g}".format),
    ("cpuset", "cpuset", str),
    ("maxPids", "pids", str),
    ("deniedDevices", "denied", " ".join),
)
_USAGE: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("cpuSeconds", "cpu", format_duration),
    ("memoryBytes", "memory", format_size),
    ("cacheBytes", "page cache", format_size),
    ("peakMemoryBytes", "peak", format_size),
    ("readBytes", "read", format_size),
    ("writeBytes", "written", format_size),
    ("oomKills", "OOM kills", str),
)
_SUMS: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("jobs", "jobs", str),
    ("wallSeconds", "wall", format_duration),
    *(column for column in _USAGE if column[0] not in ("memoryBytes", "cacheBytes")),
)


def _maybe(show: Callable[[Any], str], value: object) -> str | None:
    return None if value is None else show(value)


def _elapsed(job: dict[str, Any]) -> str | None:
    if "elapsedSeconds" in job or not job["startedAt"]:
        return _maybe(format_duration, job.get("elapsedSeconds"))
    # A daemon of the first release tells only the dates.
    return format_duration(max((job["finishedAt"] or time.time()) - job["startedAt"] - job["suspendedSeconds"], 0))


def ps_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-a", "--all", action="store_true", help="finished jobs too")
    parser.add_argument("--tasks", action="store_true", help="an array's tasks too, once they have left the queue")
    parser.add_argument(
        "--state", type=to_wire, action="append", default=[], metavar="STATE", help="such as running,queued"
    )
    parser.add_argument("--user", type=to_wire, help="only this user's")
    parser.add_argument("--label", type=values.pair, action="append", default=[], metavar="K=V", help="only with it")


def ps(channel: Channel, options: argparse.Namespace) -> None:
    states = [state for listed in options.state for state in listed.split(",")]
    filters = {"all": options.all, "states": states, "user": options.user, "labels": dict(options.label)}
    filters["tasks"] = options.tasks
    first = page = channel.call("ListJobs", **filters)
    while page["next"]:
        page = channel.call("ListJobs", after=page["next"], **filters)
        first["jobs"] += page["jobs"]
    if options.json:
        print_json({**first, "next": None})
    else:
        print_table(("ID", "NAME", "USER", "STATE", "TIME", "CPU", "MEMORY", "DETAIL"), map(_row, first["jobs"]))


def _row(job: dict[str, Any]) -> tuple[object, ...]:
    usage = job["usage"]
    memory = usage["peakMemoryBytes"] if job["finishedAt"] else usage["memoryBytes"]
    used = _maybe(format_duration, usage["cpuSeconds"]), _maybe(format_size, memory)
    detail = job["reason"] or shlex.join(job["command"])
    if job["array"] and not job["finishedAt"]:
        detail = "; ".join(filter(None, (describe_counts(job["array"]["counts"]), job["reason"])))
    return job["id"], job["name"], job["user"], job["state"], _elapsed(job), *used, detail


def show_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=to_wire, metavar="ID")


def show(channel: Channel, options: argparse.Namespace) -> None:
    try:
        job = channel.call("GetJob", id=options.id)["job"]
    except CallError as error:
        if error.name != "io.instar.InvalidRequest":
            raise
        show_service(channel, options)
        return
    if options.json:
        print_json(job)
        return
    summaries = {
        field: ", ".join(
            f"{label} {show(job[field][key])}" for key, label, show in table if job[field][key] is not None
        )
        for field, table in (("limits", _LIMITS), ("usage", _USAGE))
    }
    dropped = job["droppedOutputBytes"]
    warning = f"{format_size(dropped)} of output could not be stored" if dropped else None
    print_fields(
        [
            *((field, job[field]) for field in ("id", "name", "user", "state", "reason")),
            ("command", shlex.join(job["command"])),
            ("labels", " ".join(f"{name}={value}" for name, value in job["labels"].items())),
            *((field, job[field]) for field in ("cwd", "output", "error", "pid", "cgroup", "signal")),
            ("exit code", job["exitCode"]),
            *((field, _maybe(moment, job[f"{field}At"])) for field in ("submitted", "started", "finished")),
            ("ran for", _elapsed(job)),
            ("time limit", _maybe(format_duration, job["timeSeconds"])),
            *summaries.items(),
            ("rlimits", " ".join(f"{name}={value}" for name, value in job.get("rlimits", {}).items())),
            *_batch_fields(job),
            ("leftovers", _maybe("{} killed after the main process exited".format, job.get("killedLeftovers") or None)),
            ("warning", warning),
        ]
    )


def _batch_fields(job: dict[str, Any]) -> Iterator[tuple[str, object]]:
    if array := job["array"]:
        yield "array", f"{array['indices']}, {array['limit']} at once: {describe_counts(array['counts'])}"
    yield "part of", job["parent"]
    yield "nodes", job["nodes"]
    yield "rank", job["rank"]
    yield "priority", job["priority"] or None
    yield "gpus", " ".join(job["gpuDevices"]) or job["gpus"] or None
    yield "after any", " ".join(job["afterAny"])
    yield "after ok", " ".join(job["afterOk"])
    if job["warnSignal"]:
        yield "warn", f"signal {job['warnSignal']}, {format_duration(job['warnSeconds'])} before"
    yield "frozen", _maybe("{} processes".format, job["processes"])
    yield "paused for", _maybe(format_duration, job["suspendedSeconds"] or None)
    for hook in job["hooks"]:
        yield hook["event"], f"{hook['name']}: {hook['outcome']}" + (f": {hook['message']}" if hook["message"] else "")


pids_arguments = show_arguments


def pids(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("ListProcesses", id=options.id)
    if options.json:
        print_json(reply)
    else:
        rows = ((each["pid"], each["parentPid"], each["state"], each["name"]) for each in reply["processes"])
        print_table(("PID", "PARENT", "S", "NAME"), rows)


def usage_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", type=values.finite_duration, metavar="D", help="jobs that finished this recently")
    parser.add_argument("--by", choices=("user", "name", "state"), default="user", help="default: user")
    parser.add_argument("--csv", action="store_true", help="print CSV, in seconds and bytes")


def usage(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("GetUsage", sinceSeconds=options.since, by=options.by)
    if options.json:
        print_json(reply)
    elif options.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([options.by, *(key for key, _, _ in _SUMS)])
        writer.writerows([_csv_text(row["key"]), *(row[key] for key, _, _ in _SUMS)] for row in reply["rows"])
    else:
        rows = ([row["key"], *(show(row[key]) for key, _, show in _SUMS)] for row in reply["rows"])
        print_table([options.by.upper(), *(label.upper() for _, label, _ in _SUMS)], rows)


def _csv_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def events_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cursor", type=values.number(int, 0), metavar="N", help="start after this event, not now")


def events(channel: Channel, options: argparse.Namespace) -> None:
    start = channel.call("Status")["cursor"] if options.cursor is None else options.cursor
    for event in channel.stream("Events", cursor=start):
        if options.json:
            print_json(event)
        else:
            print(event["cursor"], moment(event["at"]), printable(_describe(event)), flush=True)


def _describe(event: dict[str, Any]) -> str:
    if job := event.get("job"):
        notes = [job["reason"]]
        if job["processes"]:
            notes.append(f"{job['processes']} processes")
        if job["state"] == "suspended" and job["hooks"] and job["hooks"][-1]["outcome"] != "accepted":
            notes.append("last hook: {event} {name} {outcome}: {message}".format(**job["hooks"][-1]))
        return ": ".join(filter(None, (f"job {job['id']} ({job['name']}) {job['state']}", *notes)))
    if attempt := event.get("reconfigure"):
        return f"reconfigure ({attempt['trigger']}) {attempt['verdict']}: generation {attempt['generation']}"
    if service := event.get("service"):
        message = (service["message"] or "").partition("\n")[0]
        release = f" (release {service['release']})" if service["release"] else ""
        return ": ".join(filter(None, (f"service {service['name']} {service['what']}{release}", message)))
    return str(event["type"])
