"""usage: scontrol [OPTION...] COMMAND

show job|step|node|partition|config|hostnames|hostlist|reservation [NAME]
hold|release|requeue|requeuehold|suspend|resume JOB,...
update JobId=JOB [TimeLimit=[+|-]TIME] [JobName=] [ArrayTaskThrottle=] [MinMemoryNode=] [Nice=] [Priority=]
update NodeName=NODE State=DRAIN|RESUME [Reason=]
listpids JOB, ping, reconfigure, version
"""

from __future__ import annotations

import contextlib
import math
import os

from instar.errors import CallError, WrongState
from instar.text import to_wire
from instarslurm import hosts, indices, lookup, show, values
from instarslurm.failure import NO_SUCH_JOB, BadOption, Failure, explain, say
from instarslurm.options import Asked, Syntax, refusal
from instarslurm.scancel import outlive_own_job
from instarslurm.view import View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel

SYNTAX = Syntax(
    "o:oneliner",
    "a:all M:clusters|cluster= d:details federation F:future hide local Q:quiet sibling v:verbose",
    "u:uid=",
)
_METHODS = {
    "hold": "Hold",
    "uhold": "Hold",
    "release": "Unhold",
    "requeue": "Requeue",
    "requeuehold": "Requeue",
    "suspend": "Suspend",
    "resume": "Resume",
}
_ACTIONS = ("show", "update", "listpids", "ping", "reconfigure", "version", "help", *_METHODS)
_REFUSED = ("create", "delete", "notify", "reboot", "setdebug", "shutdown", "token", "top", "wait_job", "write")
_KEYS = ("timelimit", "jobname", "name", "arraytaskthrottle", "minmemorynode", "nice", "priority")


def main(channel: Channel, words: list[str]) -> int:
    given, others = SYNTAX.parse(words, anywhere=True)
    if not others:
        raise BadOption("give a command, such as `show job 12`")
    action, rest = show.keyword(others[0], (*_ACTIONS, *_REFUSED)), others[1:]
    if action in _REFUSED:
        raise refusal(f"scontrol {action}", "see `scontrol --help` for what it has")
    if action in _METHODS:
        return _act_on_jobs(channel, action, rest)
    if action == "show":
        show.show(channel, rest, on_one_line="oneliner" in given)
    elif action == "update":
        _update(channel, rest)
    elif action == "listpids":
        _list_pids(channel, rest)
    elif action == "ping":
        channel.call("Status")
        print(f"Slurmctld(primary) at {hosts.NODE} is UP")
    elif action == "reconfigure":
        channel.call("Reconfigure")
    else:
        raise Asked(action, SYNTAX)
    return 0


def _targets(channel: Channel, words: list[str]) -> list[str]:
    """The ids that the daemon knows them by."""
    ids: list[str] = []
    for word in words:
        key, _, value = word.partition("=") if "=" in word else ("jobid", "", word)
        if key.lower() not in ("name", "jobname", "job", "jobid"):
            raise BadOption(f"name jobs by id, or with JobId= or Name=, and not with {key}=")
        if key.lower() in ("name", "jobname"):
            ids += _named(channel, to_wire(value))
            continue
        for id in lookup.job_ids(value):
            array, bracket, tasks = id.partition("_[")
            ids += (
                [f"{array}_{index}" for index in indices.expand(tasks)] if bracket else [lookup.instar_id(channel, id)]
            )
    if not ids:
        raise Failure(f"{NO_SUCH_JOB}: {' '.join(words) or 'name one'}")
    return ids


def _named(channel: Channel, name: str) -> list[str]:
    """An array as a whole, unless some of its tasks have another name."""
    rows = lookup.listed(channel, controllable=True)
    mixed = {row.array_id for row in rows if row.name != name}
    ids: list[str] = []
    for row in (row for row in rows if row.name == name):
        ids += [task.id for task in row.each_task()] if row.array_id in mixed else [row.array_id]
    return list(dict.fromkeys(ids))


def _act_on_jobs(channel: Channel, action: str, words: list[str]) -> int:
    method, status = _METHODS[action], 0
    if method == "Requeue":
        outlive_own_job()
        # The last task has its array's number, and means itself by it.
        words = [lookup.own_job(word) or word for word in words]
    for id in _targets(channel, words):
        try:
            if method == "Requeue":
                _require_requeue(View(channel.call("GetJob", id=id)["job"]))
            channel.call(method, id=id, hold=action == "requeuehold" or None)
        except (CallError, Failure) as error:
            say("scontrol", f"error: {explain(error)}")
            status = 1
    return status


def _require_requeue(row: View) -> None:
    if not row.may_requeue:
        why = f"an {row.kind} waits for it" if row.kind != "batch" else "it was submitted with --no-requeue"
        raise Failure(f"job {row.id} cannot be requeued, as {why}")


def _update(channel: Channel, words: list[str]) -> None:
    if len(words) > 1 and "=" not in words[0]:  # As in `update job 12 TimeLimit=60`.
        words = [f"{words[0]}={words[1]}", *words[2:]]
    changes = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise BadOption(f"update takes KEY=VALUE, not {word!r}")
        changes[key.lower().rstrip("+-")] = (key[-1] if key.endswith(("+", "-")) else "") + value
    if node := changes.pop("nodename", changes.pop("node", None)):
        _update_node(channel, node, changes)
    elif jobs := changes.pop("jobid", changes.pop("job", None)):
        is_for_array = any(key.startswith("array") for key in changes)
        for id in _targets(channel, [jobs if is_for_array else lookup.own_job(jobs) or jobs]):
            _update_job(channel, id, changes)
    else:
        raise BadOption("update needs JobId= or NodeName=")


def _update_job(channel: Channel, id: str, changes: dict[str, str]) -> None:
    """Update changes the tasks of an array that have yet to start, and Slurm changes all."""
    job = channel.call("Update", id=id, **_job_changes(channel, id, changes))["job"]
    changes = {key: value for key, value in changes.items() if not key.startswith("array")}
    if not job["array"] or not changes:
        return
    for task in lookup.pages(channel, ids=[id], tasks=True, states=["queued", "starting", "running", "suspended"]):
        request = _job_changes(channel, task["id"], changes) if task["id"] != id else {}
        if task["state"] == "queued":  # It was held or requeued, and takes its array's limits when it starts.
            request = {key: value for key, value in request.items() if key == "name"}
        if request:
            with contextlib.suppress(WrongState):  # It has just ended.
                channel.call("Update", id=task["id"], **request)


def _job_changes(channel: Channel, id: str, changes: dict[str, str]) -> dict[str, Any]:
    request: dict[str, Any] = {}
    if not changes:
        raise BadOption("say what to change, as in TimeLimit=2:00:00")
    for typed, value in changes.items():
        key = next((key for key in _KEYS if len(typed) >= 4 and key.startswith(typed)), None)
        if key is None:
            raise Failure(f"instar cannot change a job's {typed}; cancel the job, and submit it anew")
        if key == "timelimit":
            seconds = _time_limit(channel, id, value)
            request |= {"unlimitedTime": True} if seconds == math.inf else {"timeSeconds": seconds}
        elif key in ("jobname", "name"):
            request["name"] = to_wire(value)
        elif key == "minmemorynode":
            request["memoryBytes"] = values.mebibytes(value) * values.MIB
        elif not values.is_number(value.removeprefix("-")):
            raise Failure(f"{typed} takes a whole number, not {value!r}")
        elif key == "arraytaskthrottle":
            request["arrayLimit"] = int(value) or indices.NO_THROTTLE
        elif key == "priority" and not int(value):
            raise refusal("Priority=0, which is a hold in Slurm", "use `scontrol hold`")
        else:
            request["priority"] = -int(value) if key == "nice" else int(value)
    return request


def _time_limit(channel: Channel, id: str, text: str) -> float:
    if text == "-1" or not text.startswith(("+", "-")):
        return values.time_limit(text)
    now, change = channel.call("GetJob", id=id)["job"]["timeSeconds"], values.time_limit(text[1:])
    if now is None or change == math.inf or (text[0] == "-" and change >= now):
        raise Failure(f"the time limit of job {id} is {values.duration(now)}, and cannot be changed by {text}")
    return float(now + change if text[0] == "+" else now - change)


def _update_node(channel: Channel, name: str, changes: dict[str, str]) -> None:
    if name.upper() != "ALL" and hosts.expand(name) != [hosts.NODE]:
        raise Failure(f"there is no node {name}; this one is {hosts.NODE}")
    state, reason = changes.pop("state", "").upper(), changes.pop("reason", None)
    if changes or state not in ("DRAIN", "RESUME", "UNDRAIN", "IDLE"):
        raise refusal("that change to a node", "give State=DRAIN or State=RESUME")
    if state == "DRAIN":
        channel.call("Drain", reason=reason and to_wire(reason))
    else:
        channel.call("Undrain")


def _list_pids(channel: Channel, words: list[str]) -> None:
    ids = _targets(channel, words or [os.environ.get("SLURM_JOB_ID", "")])
    print("PID      JOBID    STEPID   LOCALID GLOBALID")
    for row in lookup.named(channel, ids):
        owners: dict[int, str] = {}
        for step in lookup.steps(channel, row):  # The job's own comes first, and has the processes of the others too.
            processes = channel.call("ListProcesses", id=step.job["id"])["processes"]
            owners |= {process["pid"]: step.step for process in processes}
        for pid, step_name in owners.items():
            print(f"{pid:<8} {row.number:<8} {step_name:<8} {'-':<7} {'-':<8}")
