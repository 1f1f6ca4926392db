"""scontrol show."""

from __future__ import annotations

import os
import time

from instar.text import printable
from instarslurm import CLUSTER, PARTITION, SLURM_VERSION, hosts, indices, lookup, shape, values
from instarslurm.failure import NO_SUCH_JOB, BadOption, Failure
from instarslurm.hosts import NODE
from instarslurm.node import Node
from instarslurm.view import UNFINISHED, Step, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from instar._channel import Channel

_ENTITIES = ("jobs", "jobid", "steps", "nodes", "partitions", "config", "hostnames", "hostlist", "hostlistsorted")
_NONE_HERE = ("reservations", "licenses")


def keyword(typed: str, known: Iterable[str]) -> str:
    """The first that it is, or else the first that it begins."""
    word, choices = typed.lower(), list(known)
    found = [each for each in choices if each == word] or [each for each in choices if word and each.startswith(word)]
    if not found:
        raise BadOption(f"there is no keyword {typed!r} here")
    return found[0]


def show(channel: Channel, words: list[str], *, on_one_line: bool) -> None:
    if not words:
        raise BadOption("say what to show, as in `show job 12`")
    typed, _, name = words[0].partition("=")
    entity, name = keyword(typed, (*_ENTITIES, *_NONE_HERE)), ",".join(filter(None, [name, *words[1:]]))
    if entity in _NONE_HERE:
        print(f"No {entity} in the system")
    elif entity.startswith("host"):
        _show_hosts(entity, name or os.environ.get("SLURM_JOB_NODELIST", os.environ.get("SLURM_NODELIST", "")))
    elif entity == "config":
        print(f"Configuration data as of {values.stamp(time.time())}")
        for key, value in _config(Node(channel)).items():
            print(f"{key:<23} = {value}")
    elif records := _records(channel, entity, name):
        for lines in records:
            print(" ".join(lines) if on_one_line else "\n   ".join(lines) + "\n")
    else:
        print(f"No {'job steps' if entity == 'steps' else 'jobs'} in the system")


def _show_hosts(entity: str, text: str) -> None:
    if not (names := hosts.expand(text)):
        raise Failure("give a list of hosts; outside a job there is none to take")
    if entity == "hostlistsorted":
        names = sorted(set(names), key=lambda name: (hosts.stem(name), len(name), name))
    print("\n".join(map(printable, names if entity == "hostnames" else [hosts.compress(names)])))


def _records(channel: Channel, entity: str, name: str) -> list[list[str]]:
    if entity == "partitions":
        return [_partition(Node(channel), name or PARTITION)]
    if entity == "nodes":
        if name and hosts.expand(name) != [NODE]:
            raise Failure(f"there is no node {name}; this one is {NODE}")
        return [_node(Node(channel))]
    ids = list(map(lookup.parse_id, lookup.split_ids(name)))
    if not ids:
        rows = lookup.listed(channel, since=time.time() - lookup.RECENT_SECONDS)
    elif not (rows := lookup.named(channel, [id for id, _ in ids])):
        raise Failure(f"{NO_SUCH_JOB}: there is no job {name}")
    if entity != "steps":
        return list(map(_job, rows))
    wanted = {step for _, step in ids} or {None}
    steps = [step for row in rows for step in lookup.steps(channel, row) if step.state in UNFINISHED]
    return [_step(step) for step in steps if wanted & {None, step.step}]


def _text(text: str) -> str:
    """What a user wrote must not pass for another KEY=VALUE."""
    return printable(text).replace(" ", "_") if "=" in text else printable(text)


def _job(row: View) -> list[str]:
    job, (group, gid) = row.job, row.group()
    array = f" ArrayJobId={row.array_id} ArrayTaskId={row.task_ids}" if row.task_ids else ""
    throttle = f" ArrayTaskThrottle={row.throttle}" if row.throttle else ""
    is_batch, per_task = row.is_batch, _text(row.option("cpus-per-task", "1"))
    memory = f"MinMemory{'CPU' if row.option('mem-per-cpu') else 'Node'}={row.asked_memory}"
    account, qos = _text(row.option("account", "(null)")), _text(row.option("qos", "normal"))
    lines = [
        f"JobId={row.number}{array}{throttle} JobName={_text(row.name)}",
        f"UserId={job['user']}({job['uid']}) GroupId={group}({gid}) MCS_label=N/A",
        f"Priority={job['priority']} Nice={-job['priority']} Account={account} QOS={qos}",
        f"JobState={row.state} Reason={row.reason} Dependency={row.dependency}",
        f"Requeue={int(row.may_requeue)} Restarts={job['run'] - 1} BatchFlag={int(is_batch)} Reboot=0"
        + " ExitCode={}:{}".format(*row.exit),
        f"RunTime={values.duration(row.elapsed)} TimeLimit={values.duration(job['timeSeconds'])} TimeMin=N/A",
        f"SubmitTime={values.stamp(job['submittedAt'])} EligibleTime={values.stamp(row.eligible)}",
        f"StartTime={values.stamp(row.start)} EndTime={values.stamp(row.end)} Deadline=N/A",
        f"Partition={_text(row.partition)}",
        "ReqNodeList=(null) ExcNodeList=(null)",
        f"NodeList={row.node}",
        *([f"BatchHost={NODE}"] if row.has_started else []),
        f"NumNodes=1 NumCPUs={row.cpus} NumTasks={_text(row.tasks)} CPUs/Task={per_task} ReqB:S:C:T=0:0:*:*",
        f"TRES={row.tres}",
        f"MinCPUsNode={per_task} {memory} MinTmpDiskNode=0",
        f"Features={_text(row.option('constraint', '(null)'))} DelayBoot=00:00:00",
        "OverSubscribe=OK Contiguous=0 Licenses=(null) Network=(null)",
        f"Command={_text(row.command)}",
        f"WorkDir={_text(job['cwd'] or '(null)')}",
    ]
    if row.option("comment"):
        lines.append(f"Comment={_text(row.option('comment'))}")
    if is_batch:
        lines += [f"StdErr={_text(row.file('error'))}", f"StdIn={os.devnull}", f"StdOut={_text(row.file('output'))}"]
    for key, option in (("TresPerJob", "gpus"), ("TresPerNode", "gpus-per-node"), ("TresPerTask", "gpus-per-task")):
        if row.gres(option) != "N/A":
            lines.append(f"{key}={_text(row.gres(option))}")
    return lines


def _step(step: Step) -> list[str]:
    job = step.job
    start, limit = values.stamp(job["startedAt"]), values.duration(job["timeSeconds"])
    return [
        f"StepId={step.id} UserId={job['uid']} StartTime={start} TimeLimit={limit}",
        f"State={step.state} Partition={_text(step.partition)} NodeList={NODE}",
        f"Nodes=1 CPUs={step.cpus} Tasks={_text(step.tasks)} Name={_text(step.name)} Network=(null)",
        f"TRES={step.tres}",
    ]


def _tres(cpus: int, memory: int, gpus: int, **more: int) -> str:
    amounts = {"cpu": cpus, "mem": memory and values.size(memory * values.MIB), **more, "gres/gpu": gpus}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def _node(node: Node) -> list[str]:
    state = {"drained": "IDLE+DRAIN", "draining": "MIXED+DRAIN"}.get(node.state, node.state.upper())
    system = os.uname()
    return [
        f"NodeName={NODE} Arch={system.machine} CoresPerSocket=1",
        f"CPUAlloc={node.used_cpus} CPUEfctv={node.cpus} CPUTot={node.cpus} CPULoad={node.load}",
        "AvailableFeatures=(null)",
        "ActiveFeatures=(null)",
        f"Gres={node.gres}",
        f"NodeAddr={NODE} NodeHostName={NODE} Version={SLURM_VERSION}",
        f"OS={system.sysname} {system.release} {system.version}",
        f"RealMemory={node.memory} AllocMem={node.used_memory} FreeMem={node.free_memory} Sockets={node.cpus} Boards=1",
        f"State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A",
        f"Partitions={PARTITION}",
        f"CfgTRES={_tres(node.cpus, node.memory, node.gpus, billing=node.cpus)}",
        f"AllocTRES={_tres(node.used_cpus, node.used_memory, node.used_gpus)}",
        *([f"Reason={_text(node.drained)}"] if node.drained else []),
    ]


def _partition(node: Node, name: str) -> list[str]:
    default_time = "NONE" if node.default_time is None else values.duration(node.default_time)
    return [
        f"PartitionName={_text(name)}",
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if name == PARTITION else 'NO'} QoS=N/A",
        f"DefaultTime={default_time} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO",
        f"MaxNodes=1 MaxTime={values.duration(node.max_time)} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED",
        f"Nodes={NODE}",
        f"State=UP TotalCPUs={node.cpus} TotalNodes=1 SelectTypeParameters=NONE",
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED",
        f"TRES={_tres(node.cpus, node.memory, node.gpus, node=1, billing=node.cpus)}",
    ]


def _config(node: Node) -> dict[str, object]:
    return {
        "AccountingStorageEnforce": "none",
        "AccountingStoreFlags": "job_comment",
        "ClusterName": CLUSTER,
        "GresTypes": "gpu" if node.gpus else "(null)",
        "MaxArraySize": indices.MAX_TASKS + 1,
        "MaxTasksPerNode": shape.MAX_TASKS,
        "MinJobAge": f"{lookup.RECENT_SECONDS} sec",
        "MpiDefault": "none",
        "SLURM_VERSION": SLURM_VERSION,
        "SlurmctldHost[0]": NODE,
    }
