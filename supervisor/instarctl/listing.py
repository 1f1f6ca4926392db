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
from instarctl.selection import add_selectors, filters, list_jobs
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
_HOURS: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("cpuSeconds", "cpu hours", lambda seconds: f"{seconds / 3600:.2f}"),
    ("gpuSeconds", "gpu hours", lambda seconds: f"{seconds / 3600:.2f}"),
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
    add_selectors(parser)


def ps(channel: Channel, options: argparse.Namespace) -> None:
    page = list_jobs(channel, all=options.all, tasks=options.tasks, ids=options.ids or None, **filters(options))
    if options.json:
        print_json(page)
    else:
        print_table(("ID", "NAME", "USER", "STATE", "TIME", "CPU", "MEMORY", "GPUS", "DETAIL"), map(_row, page["jobs"]))


def _row(job: dict[str, Any]) -> tuple[object, ...]:
    usage = job["usage"]
    memory = usage["peakMemoryBytes"] if job["finishedAt"] else usage["memoryBytes"]
    used = _maybe(format_duration, usage["cpuSeconds"]), _maybe(format_size, memory)
    detail = job["reason"] or shlex.join(job["command"])
    if job["array"] and not job["finishedAt"]:
        detail = "; ".join(filter(None, (describe_counts(job["array"]["counts"]), job["reason"])))
    return job["id"], job["name"], job["user"], job["state"], _elapsed(job), *used, _gpus(job), _notes(job) + detail


def _gpus(job: dict[str, Any]) -> int | None:
    """An array has those of its started tasks, and until there are any, what each asks for."""
    counts = job["array"]["counts"] if job["array"] else {}
    return job["gpus"] * max(counts.get("running", 0) + counts.get("suspended", 0), 1) or None


def _notes(job: dict[str, Any]) -> str:
    notes = [f"run {job['run']}"] if job.get("run", 1) > 1 else []
    if job.get("position"):
        start = job["expectedStartAt"]
        when = f", in {format_duration(max(round(start - time.time()), 1))}" if start and job["reason"] else ""
        notes.append(f"#{job['position']}{when}")
    return "".join(f"{note}: " for note in notes)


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
    if job.get("run", 1) > 1 and "." not in job["id"]:
        print()
        heads = ("RUN", "STATE", "STARTED", "TIME", "CPU", "MEMORY", "DETAIL")
        print_table(heads, map(_run_row, channel.call("ListRuns", id=job["id"])["runs"]), fit=False)


def _run_row(run: dict[str, Any]) -> tuple[object, ...]:
    used = _maybe(format_duration, run["usage"]["cpuSeconds"]), _maybe(format_size, run["usage"]["peakMemoryBytes"])
    return run["run"], run["state"], _maybe(moment, run["startedAt"]), _elapsed(run), *used, run["reason"]


def _batch_fields(job: dict[str, Any]) -> Iterator[tuple[str, object]]:
    if array := job["array"]:
        yield "array", f"{array['indices']}, {array['limit']} at once: {describe_counts(array['counts'])}"
    yield "position", job.get("position")
    yield "expected", _maybe(moment, job.get("expectedStartAt"))
    yield "held by", job.get("heldBy")
    yield "begin", _maybe(moment, job.get("beginAt"))
    yield "schedule", job.get("schedule")
    yield "values", " ".join(f"{name}={shlex.quote(value)}" for name, value in job.get("variables", {}).items())
    if job.get("retries"):
        yield "retries", f"{job['retries']}, each after {format_duration(job['retryDelaySeconds'])}"
    yield "preemptible", "yes" if job.get("preemptible") else None
    yield "notify", "yes" if job.get("notify") else None
    yield "part of", job["parent"]
    yield "nodes", job["nodes"]
    yield "rank", job["rank"]
    yield "priority", job["priority"] or None
    yield "gpus", " ".join(job["gpuDevices"]) or job["gpus"] or None
    yield "after any", " ".join(job["afterAny"])
    yield "after ok", " ".join(job["afterOk"])
    yield "after fail", " ".join(job.get("afterFail", ()))
    if job["warnSignal"]:
        whom = "" if job.get("warnTo", "main") == "main" else f", to {job['warnTo']}"
        yield "warn", f"signal {job['warnSignal']}, {format_duration(job['warnSeconds'])} before{whom}"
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
    parser.add_argument(
        "--by", choices=("user", "name", "state"), default="user", help="what to group by; default: user"
    )
    parser.add_argument("--csv", action="store_true", help="print CSV, in seconds and bytes")


def usage(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("GetUsage", sinceSeconds=options.since, by=options.by)
    if options.json:
        print_json(reply)
    elif options.csv:
        writer, keys = csv.writer(sys.stdout, lineterminator="\n"), [*(key for key, _, _ in _SUMS), "gpuSeconds"]
        writer.writerow([options.by, *keys])
        writer.writerows([_csv_text(row["key"]), *map(row.get, keys)] for row in reply["rows"])
    else:
        columns = (*_SUMS, *_HOURS)
        rows = ([row["key"], *(_maybe(show, row.get(key)) for key, _, show in columns)] for row in reply["rows"])
        print_table([options.by.upper(), *(label.upper() for _, label, _ in columns)], rows, fit=False)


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
    if node := event.get("node"):
        return str(node["message"])
    return str(event["type"])
