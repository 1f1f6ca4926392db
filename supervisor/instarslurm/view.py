"""A job of instar's, in Slurm's words."""

from __future__ import annotations

import math
import os
import re
import time

from instarslurm import PARTITION, indices, labels, patterns, values
from instarslurm.failure import Failure
from instarslurm.hosts import NODE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STATES = {
    "queued": "PENDING",
    "starting": "RUNNING",
    "running": "RUNNING",
    "suspended": "SUSPENDED",
    "stopping": "COMPLETING",
    "succeeded": "COMPLETED",
    "failed": "FAILED",
    "cancelled": "CANCELLED",
    "timeout": "TIMEOUT",
    "oom": "OUT_OF_MEMORY",
    "lost": "NODE_FAIL",
}
_CODES = """
    PENDING=PD RUNNING=R SUSPENDED=S COMPLETING=CG COMPLETED=CD FAILED=F CANCELLED=CA TIMEOUT=TO OUT_OF_MEMORY=OOM
    NODE_FAIL=NF BOOT_FAIL=BF CONFIGURING=CF DEADLINE=DL PREEMPTED=PR REQUEUED=RQ REQUEUE_FED=RF REQUEUE_HOLD=RH
    RESIZING=RS RESV_DEL_HOLD=RD REVOKED=RV SIGNALING=SI SPECIAL_EXIT=SE STAGE_OUT=SO STOPPED=ST
"""
CODES = dict(pair.split("=") for pair in _CODES.split())
UNFINISHED = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}
# Slurm's reason for the last is OutOfMemory, on which PSI/J fails its poll of all jobs.
_ENDINGS = {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit", "NODE_FAIL": "NodeDown"}
_ENDINGS["OUT_OF_MEMORY"] = "NonZeroExitCode"
_WAITS = {  # By how the daemon's own reason begins.
    "waits for job": "Dependency",
    "begins at": "BeginTime",
    "its array runs": "JobArrayTaskLimit",
    "behind job": "Priority",
    "waits for its user's": "QOSResourceLimit",
    "waits for": "Resources",
    "waits": "BeginTime",
    "its array is suspended": "JobHeldAdmin",
}


def states_named(names: list[str]) -> set[str]:
    by_code = {code: state for state, code in CODES.items()}
    states = {by_code.get(name.upper(), name.upper()) for name in names}
    if "ALL" in states:
        return set(CODES)
    if unknown := states - CODES.keys():
        raise Failure(f"{min(unknown)} is no state; choose from {', '.join(dict.fromkeys(_STATES.values()))}")
    return states


class View:
    """With `waiting`, it stands for those tasks of the array `job`, which have never started."""

    def __init__(self, job: dict[str, Any], waiting: indices.Spans | None = None) -> None:
        self.array, self.waiting = job["array"], waiting
        self.job = job if waiting is None else _unstarted(job)
        self.state = _STATES.get(self.job["state"], "RUNNING")

    def option(self, name: str, default: str = "") -> str:
        return str(self.job["labels"].get(f"{labels.KIND}.{name}") or default)

    def each_task(self) -> list[View]:
        if self.waiting is None:
            return [self]
        return [View(self.job, [range(index, index + 1)]) for span in self.waiting for index in span]

    @property
    def kind(self) -> str:
        return str(self.job["labels"].get(labels.KIND, ""))

    @property
    def array_id(self) -> str:
        return str(self.job["id"].partition("_")[0])

    @property
    def throttle(self) -> int | None:
        return self.array["limit"] if self.array and self.array["limit"] < indices.NO_THROTTLE else None

    @property
    def task_ids(self) -> str | None:
        if self.waiting is None:
            return None if self.job["arrayIndex"] is None else str(self.job["arrayIndex"])
        has_throttle = self.throttle and indices.count(self.waiting) > 1
        return indices.text_of(self.waiting) + (f"%{self.throttle}" if has_throttle else "")

    @property
    def id(self) -> str:
        if self.waiting is None:
            return str(self.job["id"])
        tasks = f"[{self.task_ids}]" if indices.count(self.waiting) > 1 else self.task_ids
        return f"{self.array_id}_{tasks}"

    @property
    def number(self) -> str:
        return str(self.job.get("number") or self.job["id"])

    @property
    def order(self) -> tuple[int, int]:
        return int(self.array_id), self.waiting[0][0] if self.waiting else self.job["arrayIndex"] or 0

    @property
    def name(self) -> str:
        return str(self.job["name"])

    @property
    def partition(self) -> str:
        return self.option("partition", PARTITION)

    @property
    def is_batch(self) -> bool:
        """No srun or salloc waits for it. instar's own jobs count too."""
        return self.kind not in ("srun", "salloc")

    @property
    def may_requeue(self) -> bool:
        return self.is_batch and f"{labels.KIND}.no-requeue" not in self.job["labels"]

    @property
    def has_started(self) -> bool:
        return self.job["startedAt"] is not None or self.job["state"] == "starting"

    @property
    def node(self) -> str:
        return NODE if self.has_started else ""

    @property
    def reason(self) -> str:
        job, why = self.job, self.job["reason"] or ""
        if self.state != "PENDING":
            return "JobLaunchFailure" if self.state == "FAILED" and job["signal"] else _ENDINGS.get(self.state, "None")
        if why.startswith("held by "):
            return "JobHeldUser" if why.partition(";")[0] == f"held by {job['user']}" else "JobHeldAdmin"
        if self.array and not why and (running := self.array["counts"].get("running")):
            return "JobArrayTaskLimit" if running >= self.array["limit"] else "Resources"
        return (
            next((word for start, word in _WAITS.items() if why.startswith(start)), why and "ReqNodeNotAvail") or "None"
        )

    @property
    def node_or_reason(self) -> str:
        return f"({self.reason})" if self.state == "PENDING" or self.state in _ENDINGS else self.node

    @property
    def cpus(self) -> int:
        return math.ceil(self.job["limits"]["cpus"] or 1)

    @property
    def tasks(self) -> str:
        return self.option("ntasks", "1")

    @property
    def memory(self) -> int:
        return int(self.job["limits"]["memoryBytes"] or 0)

    @property
    def asked_memory(self) -> str:
        per_cpu = self.option("mem-per-cpu")
        return values.size(int(per_cpu) * values.MIB if values.is_number(per_cpu) else self.memory)

    def resources(self, unit: str | None = None) -> dict[str, str]:
        found = {"cpu": str(self.cpus), "mem": self.memory and values.size(self.memory, unit), "node": "1"}
        found |= {"billing": str(self.cpus), "gres/gpu": self.job["gpus"]}
        return {name: str(amount) for name, amount in found.items() if amount}

    @property
    def tres(self) -> str:
        return ",".join(f"{name}={amount}" for name, amount in self.resources().items())

    def gres(self, option: str) -> str:
        """The GPUs, if they were asked for with that option. Those of instar's own jobs are for each node."""
        if option == "gpus-per-node" and not (self.option("gpus") or self.option("gpus-per-task")):
            asked = self.option("gres").removeprefix("gpu:") or self.option(option) or str(self.job["gpus"])
            return f"gres:gpu:{asked}" if self.job["gpus"] else "N/A"
        return f"gres:gpu:{self.option(option)}" if self.option(option) else "N/A"

    @property
    def elapsed(self) -> float:
        return float(self.job["elapsedSeconds"] or 0)

    @property
    def time_left(self) -> float | None:
        limit = self.job["timeSeconds"]
        return limit and max(limit - int(self.elapsed), 0)

    @property
    def start(self) -> float | None:
        """Or when it is expected."""
        start: float | None = self.job["startedAt"] or self.job["expectedStartAt"]
        return start

    @property
    def end(self) -> float | None:
        """Or when its time limit will end it."""
        if self.job["finishedAt"] or self.start is None or self.time_left is None:
            return self.job["finishedAt"] or None
        return self.start + float(self.job["timeSeconds"] + self.job["suspendedSeconds"])

    @property
    def eligible(self) -> float | None:
        is_blocked = self.reason.startswith(("JobHeld", "Dependency"))
        return None if is_blocked else max(self.job["beginAt"] or 0, self.job["submittedAt"])

    @property
    def pending_seconds(self) -> int:
        return int((self.job["startedAt"] or self.job["finishedAt"] or time.time()) - self.job["submittedAt"])

    @property
    def exit(self) -> tuple[int, int]:
        """The status and the signal."""
        return (0, 125) if self.state == "OUT_OF_MEMORY" else (self.job["exitCode"] or 0, self.job["signal"] or 0)

    @property
    def dependency(self) -> str:
        if self.reason != "Dependency" and "waits for job" not in (self.job["reason"] or ""):
            return "(null)"
        kinds = {"afterok": "afterOk", "afterany": "afterAny", "afternotok": "afterFail"}
        return ",".join(f"{kind}:{id}(unfulfilled)" for kind, field in kinds.items() for id in self.job[field])

    @property
    def command(self) -> str:
        words = self.job["command"]
        if self.kind == "batch":
            return " ".join([self.option("script"), *words[1:]]) if self.option("script") else "(null)"
        return " ".join(words[1:] if self.kind else words) or "(null)"

    def file(self, stream: str) -> str:
        """Until a job starts, the daemon has not filled in its names."""
        index = self.task_ids if values.is_number(self.task_ids or "") else patterns.NO_INDEX
        path, known = self.job[stream], {"number": self.number, "array": self.array_id, "index": str(index)}
        if path and not self.has_started and self.job["run"] == 1:
            path = re.sub(r"%%|%\{(number|array|index):?([0-9]{0,2})\}", lambda m: _filled(m, known), path)
        return os.path.join(self.job["cwd"] or "", path) if path else "(null)"

    def group(self) -> tuple[str, str]:
        """The name and the id of its user's primary group."""
        import grp
        import pwd

        try:
            group = grp.getgrgid(pwd.getpwuid(self.job["uid"]).pw_gid)
        except KeyError:
            return "nobody", "65534"
        return group.gr_name, str(group.gr_gid)


def _filled(match: re.Match[str], known: dict[str, str]) -> str:
    return known[match[1]].zfill(int(match[2] or 0)) if match[1] else "%"


def _unstarted(array: dict[str, Any]) -> dict[str, Any]:
    is_cancelled = array["finishedAt"] is not None or array["state"] in ("stopping", "cancelled")
    blank = dict.fromkeys(("startedAt", "elapsedSeconds", "exitCode", "signal"))
    usage = dict.fromkeys(array["usage"])
    return {**array, **blank, "usage": usage, "state": "cancelled" if is_cancelled else "queued"}


class Step(View):
    """`job` is the step, or else the job whose own process Slurm counts as one."""

    def __init__(self, job: dict[str, Any], owner: View, step: str) -> None:
        super().__init__(job)
        self.owner, self.step = owner, step
        if (self.state == "TIMEOUT" and job is owner.job) or (self.state == "FAILED" and job["signal"]):
            self.state = "CANCELLED"

    @property
    def id(self) -> str:
        return f"{self.owner.id}.{self.step}"

    @property
    def number(self) -> str:
        return f"{self.owner.number}.{self.step}"

    @property
    def name(self) -> str:
        return "batch" if self.step == "batch" else super().name

    @property
    def partition(self) -> str:
        return self.owner.partition

    @property
    def tasks(self) -> str:
        return "1" if self.step == "batch" else super().tasks

    @property
    def cpus(self) -> int:
        share = self.job.get("share")
        return math.ceil(share["cpus"]) if share and share["cpus"] else self.owner.cpus

    def resources(self, unit: str | None = None) -> dict[str, str]:
        found = self.owner.resources(unit) | {"cpu": str(self.cpus)}
        return {name: amount for name, amount in found.items() if name != "billing"}
