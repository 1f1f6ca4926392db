"""usage: srun [OPTION...] COMMAND [ARGUMENT...]

Run tasks, and wait for them. Inside a job, or with --jobid, they are a step of it. Otherwise they get a new job.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import math
import os
import threading
import time

from instar.errors import CannotStart, WrongState
from instar.text import to_wire
from instarslurm import allocation, job_options, labels, launch, lookup, values, variables
from instarslurm.failure import BadOption, Failure, say
from instarslurm.options import refusal
from instarslurm.shape import Shape
from instarslurm.streams import spawn
from instarslurm.tasks import Tasks
from instarslurm.view import View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel
    from instarslurm.options import Given

_FOR_JOBS_ONLY = ("begin", "dependency", "hold", "immediate", "nice", "priority", "signal", "uid")
_RETRY_SECONDS = 3.0
_RESUME_LOOK_SECONDS = 1.0


def main(channel: Channel, words: list[str]) -> int:
    syntax = job_options.syntax("srun")
    typed, command = syntax.parse(words)
    if not command:
        raise Failure("give a command to run")
    if ":" in command[:1]:
        raise refusal("heterogeneous jobs", "run each part by itself")
    number = typed.get("jobid") or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    given = job_options.merged(job_options.from_variables("srun", syntax, is_step=bool(number)), typed)
    if given.get("mpi", "none") != "none":
        raise refusal(f"--mpi={given['mpi']}", "start MPI programs with mpirun")
    if given.get("wait", "0") != "0":
        raise refusal(f"--wait={given['wait']}", "give 0, or --kill-on-bad-exit")
    if given.get("kill-on-bad-exit", "") not in ("", "0", "1"):
        raise BadOption("--kill-on-bad-exit takes 0 or 1")
    session = launch.Launch("srun", channel)
    session.kills_on_failure = given.get("kill-on-bad-exit", "0") != "0"
    if number:
        if unusable := typed.keys() & set(_FOR_JOBS_ONLY):
            raise refusal(f"--{min(unusable)} for a step", "give it to the job")
        _run_step(channel, session, number, given, command)
    else:
        _run_job(channel, session, given, command)
    return session.finish()


def _run_job(channel: Channel, session: launch.Launch, given: Given, command: list[str]) -> None:
    own = allocation.Allocation(channel, "srun", given, os.path.basename(command[0]))
    tasks = Tasks(given, command, own.shape.tasks or 1)
    id, has_started = session.allocate(own, command, given)
    if has_started:
        job = View(channel.call("GetJob", id=id)["job"])
        session.run(tasks.make(job, "0", list(range(job.job["gpus"])), own.request["cwd"], session.streams))


def _run_step(channel: Channel, session: launch.Launch, number: str, given: Given, command: list[str]) -> None:
    own_id = lookup.own_job(number)
    if own_id:
        channel.patience = math.inf  # A script must not fail because the daemon is stopped between two of its steps.
    job = _running(channel, own_id or lookup.instar_id(channel, number))
    if own_id:
        given = _with_defaults_of_the_job(given)
    default_tasks = values.count({"ntasks": os.environ.get("SLURM_NTASKS", "1")}, "ntasks") if own_id else None
    shape = Shape(given, default_tasks=default_tasks, default_gpus=job.job["gpus"])
    tasks = Tasks(given, command, shape.tasks or 1)
    env = variables.exported(given, logs_in=False)
    request: dict[str, Any] = allocation.process(given) | {
        **session.program(command),
        "name": to_wire(given.get("job-name") or os.path.basename(command[0]))[:256],
        "labels": labels.of("step", {"ntasks": str(tasks.count)}),
        "inJob": job.id,
        "baseEnv": env if own_id else variables.without_stale(env),
        "env": session.variable | {"INSTAR_SOCKET": to_wire(channel.path)} | ({} if own_id else _variables(job)),
    }
    share = _share(given, shape, job)
    # One that runs inside a task, or comes from outside to look, would wait for the work that it belongs to.
    takes_turns = own_id and "overlap" not in given and "SLURM_STEP_ID" not in os.environ
    id = _submit_in_turn(channel, request | {"share": share}, job, given) if takes_turns else _submit(channel, request)
    gpus = list(range(share["gpus"]))
    if takes_turns and share["gpus"]:
        gpus = channel.call("GetJob", id=id)["job"]["share"]["gpuPositions"]
    step = lookup.step_number(id, job.kind)
    session.is_beside_tasks = bool(own_id) and job.job["pid"] != os.getpid()
    session.watch(id, f"step {job.id}.{step}")
    if session.await_start(job.job["uid"]):
        session.run(tasks.make(job, step, gpus, request["cwd"], session.streams))


def _running(channel: Channel, id: str) -> View:
    job = channel.call("GetJob", id=id)["job"]
    if job["array"] and job["array"].get("numbered"):  # Its last task has its number.
        job = channel.call("GetJob", id=f"{id}_{lookup.index_at(job, job['array']['tasks'] - 1)}")["job"]
    if job["finishedAt"] is not None:
        raise Failure(f"job {id} has ended, so it can take no step; if SLURM_JOB_ID names it, unset that")
    return View(job)


def _with_defaults_of_the_job(given: Given) -> Given:
    if given.keys() & {"gpus", "gpus-per-node", "gpus-per-task", "gres", "ntasks-per-gpu"}:
        return given
    if "SLURM_GPUS_PER_TASK" in os.environ:
        return {"gpus-per-task": os.environ["SLURM_GPUS_PER_TASK"]} | given
    if "SLURM_NTASKS_PER_GPU" in os.environ:
        return {"gpu-bind": f"single:{os.environ['SLURM_NTASKS_PER_GPU']}"} | given
    return given


def _share(given: Given, shape: Shape, job: View) -> dict[str, Any]:
    cpus: float = shape.cpus
    limit = job.job["limits"]["cpus"] or math.inf
    per_task = job.option("cpus-per-task")
    if "cpus-per-task" not in given and values.is_number(per_task) and cpus * int(per_task) <= limit:
        cpus *= int(per_task)
    if cpus == 1:
        cpus = min(cpus, limit)
    memory, gpus = (shape.memory or 0) * values.MIB, job.job["gpus"] if shape.gpus is None else shape.gpus
    for asked, has, what in ((cpus, limit, "CPUs"), (gpus, job.job["gpus"], "GPUs")):
        if asked > has:
            raise Failure(f"the step needs {asked} {what}, and job {job.id} has {has:g}; ask for more in the job")
    if memory > (job.memory or math.inf):
        raise Failure(f"the step needs {values.size(memory)} of memory, and job {job.id} has {values.size(job.memory)}")
    return {"cpus": cpus, "memoryBytes": memory, "gpus": gpus}


def _variables(row: View) -> dict[str, str]:
    """For a step that is started from outside its job."""
    job = row.job
    found = variables.of_job(row.name, job["user"], job["uid"], labels.options(job["labels"]), row.cpus, job["gpus"])
    found |= {"SLURM_JOB_ID": row.number, "SLURM_JOBID": row.number, variables.OWNER_VARIABLE: row.id}
    return found | ({"SLURM_ARRAY_JOB_ID": row.array_id, "SLURM_ARRAY_TASK_ID": row.task_ids} if row.task_ids else {})


def _submit_in_turn(channel: Channel, request: dict[str, Any], job: View, given: Given) -> str:
    """Of the steps that wait, only the first holds a connection. The others may be smaller, so they try at times."""
    is_first, is_done = threading.Event(), threading.Event()
    try:
        for tries in itertools.count():
            with contextlib.suppress(CannotStart):
                return _submit(channel, request | {"now": True})
            channel.close()
            if not tries:
                spawn(_stand_in_line, job.job["pid"], is_first, is_done)
            if not tries and "quiet" not in given:
                say(
                    "srun",
                    f"this step waits for others of job {job.id} to end; with --overlap it would run beside them",
                )
            if is_first.wait(_RETRY_SECONDS):
                break
        return _submit(channel, request)
    finally:
        is_done.set()


def _stand_in_line(pid: int, is_first: threading.Event, is_done: threading.Event) -> None:
    """The lock is on a folder that all steps of the job share, and that no other user can open."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # In a container, the job's process may be out of sight.
            stack.callback(os.close, line := os.open(f"/proc/{pid}/fd", os.O_RDONLY))
            fcntl.flock(line, fcntl.LOCK_EX)
        is_first.set()
        is_done.wait()


def _submit(channel: Channel, request: dict[str, Any]) -> str:
    """A job may be suspended while its step is on the way. Then we are frozen too, or are about to be."""
    job_id = request["inJob"]
    while True:
        try:
            return str(channel.call("Submit", **request)["id"])
        except WrongState:
            if job_id != os.environ.get("INSTAR_JOB_ID") or _running(channel, job_id).state == "COMPLETING":
                raise
        time.sleep(_RESUME_LOOK_SECONDS)
