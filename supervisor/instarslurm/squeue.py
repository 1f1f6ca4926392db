"""usage: squeue [OPTION...]

List the jobs that wait or run. With --states, also those that ended in the last five minutes.
"""

from __future__ import annotations

import os
import time

from instarslurm import CLUSTER, filters, lookup, tables, values
from instarslurm.failure import NO_SUCH_JOB, BadOption, Failure
from instarslurm.options import Syntax, listed
from instarslurm.tables import Fields, Format, Text
from instarslurm.view import CODES, UNFINISHED, View, states_named

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel
    from instarslurm.options import Given

SYNTAX = Syntax(
    """A:account|accounts= r:array o:format= O:Format= i:iterate= j:jobs= l:long me n:name= w:nodelist|nodes=
    h:noheader p:partition|partitions= q:qos= R:reservation= S:sort= start t:states= s:steps?
    u:user|users=""",
    """a:all array-unique M:clusters|cluster= federation hide local noconvert only-job-state P:priority sibling
    v:verbose""",
    "json L:licenses= yaml",
)
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_STEPS = "%.15i %.8j %.9P %.8u %.9M %N"
_NULL = "(null)"


def _short(seconds: float | None) -> str:
    return values.duration(seconds, is_short=True)


def _option(name: str, default: str = _NULL) -> tables.Value:
    return lambda row: Text(row.option(name, default))


_COLUMNS: dict[str, tables.Value] = {
    "a:account ACCOUNT": _option("account"),
    "b:tres-per-node|gres TRES_PER_NODE": lambda row: Text(row.gres("gpus-per-node")),
    "c:mincpus MIN_CPUS": _option("cpus-per-task", "1"),
    "d:mintmpdisk MIN_TMP_DISK": lambda row: 0,
    "e:endtime END_TIME": lambda row: values.stamp(row.end, "NONE" if row.start else "N/A"),
    "f:feature FEATURES": _option("constraint"),
    "g:groupname GROUP": lambda row: row.group()[0],
    "h:oversubscribe OVER_SUBSCRIBE": lambda row: "OK",
    "i:jobarrayid JOBID": lambda row: row.id,
    "j:name|stepname NAME": lambda row: Text(row.name),
    "k:comment COMMENT": _option("comment"),
    "l:timelimit TIME_LIMIT": lambda row: _short(row.job["timeSeconds"]),
    "m:minmemory MIN_MEMORY": lambda row: row.asked_memory,
    "n:reqnodes REQ_NODES": lambda row: "",
    "o:command COMMAND": lambda row: Text(row.command),
    "p:priority PRIORITY": lambda row: f"{row.job['priority'] / 0xFFFFFFFF:.14f}",
    "q:qos QOS": _option("qos", "normal"),
    "r:reason REASON": lambda row: row.reason,
    "t:statecompact ST": lambda row: CODES[row.state],
    "u:username USER": lambda row: Text(row.job["user"]),
    "v:reservation RESERVATION": _option("reservation"),
    "w:wckey WCKEY": _option("wckey"),
    "x:excnodes EXC_NODES": lambda row: "",
    "y:nice NICE": lambda row: -row.job["priority"],
    "z:sct S:C:T": lambda row: "*:*:*",
    "A:jobid JOBID": lambda row: row.number,
    "B:batchhost EXEC_HOST": lambda row: row.node or "n/a",
    "C:numcpus CPUS": lambda row: row.cpus,
    "D:numnodes NODES": lambda row: 1,
    "E:dependency DEPENDENCY": lambda row: row.dependency,
    "F:arrayjobid ARRAY_JOB_ID": lambda row: row.array_id,
    "G:groupid GROUP": lambda row: row.group()[1],
    "H:sockets SOCKETS_PER_NODE": lambda row: "*",
    "I:cores CORES_PER_SOCKET": lambda row: "*",
    "J:threads THREADS_PER_CORE": lambda row: "*",
    "K:arraytaskid ARRAY_TASK_ID": lambda row: row.task_ids or "N/A",
    "L:timeleft TIME_LEFT": lambda row: _short(row.time_left),
    "M:timeused TIME": lambda row: _short(row.elapsed),
    "N:nodelist|nodes NODELIST": lambda row: row.node,
    "O:contiguous CONTIGUOUS": lambda row: 0,
    "P:partition PARTITION": lambda row: Text(row.partition),
    "Q:prioritylong PRIORITY": lambda row: row.job["priority"],
    "R:reasonlist NODELIST(REASON)": lambda row: row.node_or_reason,
    "S:starttime START_TIME": lambda row: values.stamp(row.start, "N/A"),
    "T:state STATE": lambda row: row.state,
    "U:userid UID": lambda row: row.job["uid"],
    "V:submittime SUBMIT_TIME": lambda row: values.stamp(row.job["submittedAt"]),
    "W:licenses LICENSES": lambda row: _NULL,
    "X:corespec CORE_SPEC": lambda row: "N/A",
    "Y:schednodes SCHEDNODES": lambda row: _NULL,
    "Z:workdir WORK_DIR": lambda row: Text(row.job["cwd"] or _NULL),
    "batchflag BATCH_FLAG": lambda row: int(row.is_batch),
    "cluster CLUSTER": lambda row: CLUSTER,
    "cpus-per-task CPUS_PER_TASK": _option("cpus-per-task", "1"),
    "eligibletime ELIGIBLE_TIME": lambda row: values.stamp(row.eligible, "N/A"),
    "exit_code EXIT_CODE": lambda row: row.exit[0] << 8 | row.exit[1],
    "numtasks TASKS": lambda row: Text(row.tasks),
    "pendingtime PENDING_TIME": lambda row: row.pending_seconds,
    "requeue REQUEUE": lambda row: int(row.may_requeue),
    "restartcnt RESTART_COUNT": lambda row: row.job["run"] - 1,
    "stderr STDERR": lambda row: Text(row.file("error")),
    "stdin STDIN": lambda row: os.devnull,
    "stdout STDOUT": lambda row: Text(row.file("output")),
    "tres-alloc|tres TRES_ALLOC": lambda row: row.tres,
    "tres-per-job TRES_PER_JOB": lambda row: Text(row.gres("gpus")),
    "tres-per-task TRES_PER_TASK": lambda row: Text(row.gres("gpus-per-task")),
}
_SORT_KEYS: dict[str, tables.Value] = {
    **dict.fromkeys("iAF", lambda row: row.order),
    **dict.fromkeys("pQ", lambda row: (not row.reason.startswith("JobHeld"), row.job["priority"])),
    "t": lambda row: list(CODES).index(row.state),
    "M": lambda row: row.elapsed,
    "l": lambda row: row.job["timeSeconds"] or float("inf"),
    "L": lambda row: float("inf") if row.time_left is None else row.time_left,
    "m": lambda row: row.memory,
    "S": lambda row: row.start or float("inf"),
}


def main(channel: Channel, words: list[str]) -> None:
    given = _options(words)
    fields, default = Fields(_COLUMNS), _START if "start" in given else _LONG if "long" in given else _DEFAULT
    if "steps" in given:
        fields, default = Fields(_COLUMNS | {"i:stepid STEPID": lambda row: row.id}), _STEPS
    layout = Format(fields, given, default)
    states = states_named(listed(given, "states")) or ({"PENDING"} if "start" in given else UNFINISHED)

    def show() -> None:
        rows = [row for row in filters.chosen(_fetch(channel, given, states), given) if row.state in states]
        rows = _sorted([task for row in rows for task in row.each_task()] if "array" in given else rows, given, fields)
        if "clusters" in given and "noheader" not in given:
            print(f"CLUSTER: {CLUSTER}")
        layout.print(_steps(channel, rows, given) if "steps" in given else rows, has_header="noheader" not in given)

    tables.repeat(given, show, has_date="long" in given)


def _options(words: list[str]) -> Given:
    typed, others = SYNTAX.parse(words, anywhere=True)
    if others and "steps" in typed and len(others) == 1:
        typed["steps"] = others[0]
    elif others:
        raise BadOption(f"{others[0]!r} is no option; name jobs with --jobs")
    inherited = {"account": "ACCOUNT", "name": "NAMES", "partition": "PARTITION", "qos": "QOS", "user": "USERS"}
    inherited |= {"sort": "SORT", "states": "STATES", "array": "ARRAY"}
    if not {"format", "Format", "long", "start", "steps"} & typed.keys():
        inherited |= {"format": "FORMAT", "Format": "FORMAT2"}
    given = {name: os.environ[f"SQUEUE_{end}"] for name, end in inherited.items() if f"SQUEUE_{end}" in os.environ}
    return given | typed | ({"user": str(os.geteuid())} if "me" in typed else {})


def _fetch(channel: Channel, given: Given, states: set[str]) -> list[View]:
    if ids := [lookup.parse_id(id)[0] for id in lookup.split_ids(f"{given.get('jobs', '')},{given.get('steps', '')}")]:
        rows = lookup.named(channel, ids)
        if not rows and len(ids) == 1:
            raise Failure(f"{NO_SUCH_JOB}: there is no job {ids[0]}")
        return rows
    since = None if states <= UNFINISHED else time.time() - lookup.RECENT_SECONDS
    return lookup.listed(channel, since=since, **filters.for_the_daemon(given))


def _sorted(rows: list[View], given: Given, fields: Fields) -> list[View]:
    rows.sort(key=lambda row: row.order)
    for term in reversed(listed(given, "sort") or (["S"] if "start" in given else ["P", "t", "-p"])):
        letter = term.strip("+-% ")
        if letter not in fields.by_letter:
            raise Failure(f"--sort takes the letters of --format, as in P,-t, and there is no {term!r}")
        rows.sort(key=_SORT_KEYS.get(letter) or fields.by_letter[letter][1], reverse=term[0] == "-")  # type: ignore[arg-type]
    return rows


def _steps(channel: Channel, rows: list[View], given: Given) -> list[View]:
    named = [id for id in lookup.split_ids(given["steps"]) if "." in id]
    steps = [step for row in rows for step in lookup.steps(channel, row) if step.state in UNFINISHED]
    steps.sort(key=lambda step: (step.owner.order, step.step == "batch"))
    return [step for step in steps if not named or step.id in named or step.number in named]
