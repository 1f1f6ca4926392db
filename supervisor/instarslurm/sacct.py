"""usage: sacct [OPTION...]

List your jobs and their steps since midnight, or those that --jobs names, with what they used.
"""

from __future__ import annotations

import os
import pwd
import time

from instarslurm import CLUSTER, filters, lookup, tables, values
from instarslurm.failure import Failure
from instarslurm.hosts import NODE
from instarslurm.options import Syntax, listed
from instarslurm.tables import Report, Text
from instarslurm.view import Step, View, states_named

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel
    from instarslurm.options import Given

SYNTAX = Syntax(
    """A:account|accounts= X:allocations a:allusers b:brief delimiter= D:duplicates E:endtime= o:format|fields=
    e:helpformat j:jobs= l:long name= N:nodelist= n:noheader p:parsable P:parsable2 r:partition= q:qos= S:starttime=
    s:state= u:user|uid= units= W:wckey|wckeys=""",
    "L:allclusters M:clusters|cluster= c:completion federation local noconvert use-local-uid v:verbose whole-hetjob?",
    """x:associations= B:batch-script C:constraints= env-vars f:file= F:flags= g:gid|group= json I:ncpus= i:nnodes=
    R:reason= K:timelimit-max= k:timelimit-min= T:truncate yaml""",
    repeated="account format jobs name partition qos state user",
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_LONG = """JobID,JobIDRaw,JobName,Partition,MaxRSS,AveRSS,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,
    MaxDiskRead,MaxDiskWrite,ReqTRES,AllocTRES"""
_SETS = ("brief", "long", "format")
_NOT_MEASURED = """
    AdminComment:15 AssocID:7 AveCPUFreq:10 AvePages:10 AveVMSize:10 ConsumedEnergy:14 ConsumedEnergyRaw:17 Flags:19
    Layout:9 MaxPages:8 MaxVMSize:10 MinCPU:10 SystemComment:15 SystemCPU:10 UserCPU:10 TRESUsageInAve:14
    TRESUsageInMax:14 TRESUsageInTot:14 SubmitLine:20
"""


def _of_job(value: tables.Value) -> tables.Value:
    return lambda row: "" if isinstance(row, Step) else value(row)


def _of_step(value: tables.Value) -> tables.Value:
    return lambda row: value(row) if isinstance(row, Step) else ""


def _option(name: str, default: str = "") -> tables.Value:
    return _of_job(lambda row: Text(row.option(name, default)))


def _state(row: View) -> str:
    """As in Slurm's accounts, a job that is ending still runs."""
    return "RUNNING" if row.state == "COMPLETING" else row.state


def _state_with_user(row: View) -> str:
    reason = row.job["reason"] or ""
    if row.state != "CANCELLED" or isinstance(row, Step) or not reason.startswith("cancelled by "):
        return _state(row)
    user = reason.removeprefix("cancelled by ").partition(":")[0]
    try:
        return f"CANCELLED by {user if values.is_number(user) else pwd.getpwnam(user).pw_uid}"
    except KeyError:
        return "CANCELLED"


def _exit(row: View) -> str:
    was_stopped = row.state in ("CANCELLED", "TIMEOUT", "REQUEUED") and not isinstance(row, Step)
    return "0:0" if was_stopped else "{}:{}".format(*row.exit)


def _cpu_time(seconds: float | None) -> str:
    if not seconds or seconds >= 3600:
        return values.duration(seconds or 0)
    return f"{int(seconds) // 60:02}:{int(seconds) % 60:02}.{int(seconds % 1 * 1000):03}"


def _columns(unit: str | None) -> dict[str, tables.Value]:
    def used(field: str, usual_unit: str) -> tables.Value:
        def amount(row: View) -> str:
            found = row.job["usage"][field]
            return "" if found is None else values.size(found // 1024 * 1024, unit or usual_unit)

        return _of_step(amount)

    def resources(row: View) -> str:
        return ",".join(f"{name}={amount}" for name, amount in sorted(row.resources(unit).items()))

    def minutes(row: View) -> object:
        return "UNLIMITED" if row.job["timeSeconds"] is None else int(row.job["timeSeconds"] // 60)

    def start(row: View) -> str:
        return values.stamp(row.job["startedAt"], "None" if row.job["finishedAt"] else "Unknown")

    columns: dict[str, tables.Value] = {
        "Account 10": lambda row: Text((row.owner if isinstance(row, Step) else row).option("account")),
        "AllocCPUS 10": lambda row: row.cpus,
        "AllocNodes 10": lambda row: int(row.has_started),
        "AllocTRES 10": lambda row: resources(row) if row.has_started else "",
        "AveCPU 10": _of_step(lambda row: values.duration(row.job["usage"]["cpuSeconds"] or 0)),
        "AveDiskRead 14": used("readBytes", "M"),
        "AveDiskWrite 14": used("writeBytes", "M"),
        "AveRSS 10": used("peakMemoryBytes", "K"),
        "Cluster 10": lambda row: CLUSTER,
        "Comment 14": _option("comment"),
        "Constraints 19": _option("constraint"),
        "CPUTime 10": lambda row: values.duration(int(row.elapsed) * row.cpus),
        "CPUTimeRAW 10": lambda row: int(row.elapsed) * row.cpus,
        "DerivedExitCode 15": _of_job(_exit),
        "Elapsed 10": lambda row: values.duration(row.elapsed),
        "ElapsedRaw 10": lambda row: int(row.elapsed),
        "Eligible 19": lambda row: values.stamp(row.eligible),
        "End 19": lambda row: values.stamp(row.job["finishedAt"]),
        "ExitCode 8": _exit,
        "GID 6": _of_job(lambda row: row.group()[1]),
        "Group 9": _of_job(lambda row: row.group()[0]),
        "JobID -12": lambda row: row.id,
        "JobIDRaw -12": lambda row: row.number,
        "JobName 10": lambda row: Text(row.name),
        "MaxDiskRead 12": used("readBytes", "M"),
        "MaxDiskWrite 12": used("writeBytes", "M"),
        "MaxRSS 10": used("peakMemoryBytes", "K"),
        "MaxRSSNode 10": _of_step(lambda row: NODE),
        "MaxRSSTask 10": _of_step(lambda row: 0),
        "NCPUS 10": lambda row: row.cpus,
        "NNodes 8": lambda row: 1,
        "NodeList 15": lambda row: row.node or "None assigned",
        "NTasks 8": _of_step(lambda row: Text(row.tasks)),
        "Partition 10": _of_job(lambda row: Text(row.partition)),
        "Priority 10": _of_job(lambda row: row.job["priority"]),
        "QOS 10": _option("qos", "normal"),
        "Reason 22": _of_job(lambda row: row.reason if row.state == "PENDING" else "None"),
        "ReqCPUS 8": lambda row: row.cpus,
        "ReqMem 10": _of_job(lambda row: values.size(row.memory, unit)),
        "ReqNodes 8": lambda row: 1,
        "ReqTRES 10": _of_job(resources),
        "Reservation 20": _option("reservation"),
        "Reserved 10 Planned": _of_job(lambda row: values.duration(max(row.pending_seconds, 0))),
        "Start 19": start,
        "State 10": _state_with_user,
        "Submit 19": lambda row: values.stamp(row.job["submittedAt"]),
        "Suspended 10": lambda row: values.duration(row.job["suspendedSeconds"]),
        "Timelimit 10": _of_job(lambda row: values.duration(row.job["timeSeconds"])),
        "TimelimitRaw 10": _of_job(minutes),
        "TotalCPU 10": lambda row: _cpu_time(row.job["usage"]["cpuSeconds"]),
        "UID 6": _of_job(lambda row: row.job["uid"]),
        "User 9": _of_job(lambda row: Text(row.job["user"])),
        "WCKey 10": _option("wckey"),
        "WorkDir 20": _of_job(lambda row: Text(row.job["cwd"] or "")),
    }
    return columns | {pair.replace(":", " "): lambda row: "" for pair in _NOT_MEASURED.split()}


def main(channel: Channel, words: list[str]) -> None:
    given = SYNTAX.parse_options_only(words)
    if (unit := given.get("units", "").upper() or None) not in (None, *"KMGTP"):
        raise Failure("--units takes K, M, G, T or P")
    columns = _columns(unit)
    if "helpformat" in given:
        names = tables.titles(columns)
        for first in range(0, len(names), 4):
            print(" ".join(f"{name:<19}" for name in names[first : first + 4]))
        return
    wanted = [
        _BRIEF if name == "brief" else _LONG if name == "long" else given[name] for name in given if name in _SETS
    ]
    report = Report(columns, ",".join(wanted) or os.environ.get("SACCT_FORMAT") or _DEFAULT, given)
    ids = list(map(lookup.parse_id, lookup.split_ids(given.get("jobs", ""))))
    rows = []
    for row in _fetch(channel, given, [id for id, _ in ids]):
        named_steps = [step for id, step in ids if id in (row.id, row.array_id, row.number)]
        is_whole = not named_steps or None in named_steps
        if is_whole:
            rows += [*(_earlier_runs(channel, row) if "duplicates" in given else ()), row]
        if "allocations" not in given:
            rows += [step for step in lookup.steps(channel, row) if is_whole or step.step in named_steps]
    report.print(rows)


def _fetch(channel: Channel, given: Given, ids: list[str]) -> list[View]:
    if "allusers" in given:
        given.pop("user", None)
    elif "user" not in given and not ids and os.geteuid():
        given["user"] = str(os.geteuid())
    since = values.moment(given.get("starttime", "today"), is_past=True) if "starttime" in given or not ids else 0
    until = values.moment(given["endtime"], is_past=True) if "endtime" in given else None
    if "starttime" in given and since > (until or time.time()) + 1:
        raise Failure("--starttime is after the end, which is now unless you give --endtime")
    rows = lookup.named(channel, ids) if ids else lookup.listed(channel, since=since, **filters.for_the_daemon(given))
    states = states_named(listed(given, "state"))
    rows = [
        row
        for row in filters.chosen(rows, given)
        if (not states or _state(row) in states)
        and (row.job["finishedAt"] or since) >= since
        and row.job["submittedAt"] <= (until or row.job["submittedAt"])
    ]
    return sorted(rows, key=lambda row: row.order)


def _earlier_runs(channel: Channel, row: View) -> list[View]:
    runs = list(map(View, channel.call("ListRuns", id=row.id)["runs"][:-1])) if row.job["run"] > 1 else []
    for run in runs:
        run.state = "REQUEUED" if run.state == "CANCELLED" else run.state
    return runs
