"""The environment of a job."""

import os

from instar._environ import own_environment, parse_environ
from instar.text import to_wire
from instarslurm import CLUSTER, PARTITION
from instarslurm.failure import Failure
from instarslurm.hosts import NODE
from instarslurm.options import Given, listed

OWNER_VARIABLE = "INSTAR_SLURM_JOB"  # The job that the SLURM_* variables describe. `instar submit` passes those on.
_OF_OPTIONS = {
    "account": "SLURM_JOB_ACCOUNT",
    "constraint": "SLURM_JOB_CONSTRAINTS",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "gpu-bind": "SLURM_GPU_BIND",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
    "ntasks": "SLURM_NTASKS",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "reservation": "SLURM_JOB_RESERVATION",
}
# These describe the job or the step that the caller is in, and would mislead a new job.
_STALE_PREFIXES = ("SLURM_ARRAY_", "SLURM_STEP", "SLURM_JOB")
_STALE_ENDS = "GPUS_ON_NODE GTIDS LOCALID NODEID NPROCS OPEN_MODE OVERCOMMIT PROCID RESTART_COUNT TASK_PID"
_STALE = {*_OF_OPTIONS.values(), *(f"SLURM_{end}" for end in _STALE_ENDS.split())}
_NEEDED = ("SLURM_", "SLURMD_", "INSTAR_")
_LOGIN_SECONDS = 30


def of_job(name: str, user: str, uid: int, options: Given, cpus: int, gpus: int) -> dict[str, str]:
    """Those that are known before it starts. `options` are those in its labels."""
    per_task = options.get("cpus-per-task", "1")
    room_for = max(cpus // int(per_task), 1) if per_task.isdecimal() and int(per_task) else 1
    found = {
        "SLURM_CLUSTER_NAME": CLUSTER,
        "SLURM_CPUS_ON_NODE": str(cpus),
        "SLURM_JOB_CPUS_PER_NODE": str(cpus),
        "SLURM_JOB_NAME": name,
        "SLURM_JOB_NODELIST": NODE,
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_JOB_PARTITION": options.get("partition", PARTITION).partition(",")[0],
        "SLURM_JOB_QOS": options.get("qos", "normal"),
        "SLURM_JOB_UID": str(uid),
        "SLURM_JOB_USER": user,
        "SLURM_NNODES": "1",
        "SLURM_NODELIST": NODE,
        "SLURM_SUBMIT_HOST": NODE,
        "SLURM_TASKS_PER_NODE": options.get("ntasks", str(room_for)),
    }
    found |= {variable: options[option] for option, variable in _OF_OPTIONS.items() if option in options}
    if "ntasks" in options:
        found["SLURM_NPROCS"] = options["ntasks"]
    if "overcommit" in options:
        found["SLURM_OVERCOMMIT"] = "1"
    if gpus:
        found["SLURM_GPUS_ON_NODE"] = str(gpus)
    return found


def of_task(rank: int, tasks: int) -> dict[str, str]:
    return {
        "SLURMD_NODENAME": NODE,
        "SLURM_GTIDS": ",".join(map(str, range(tasks))),
        "SLURM_LOCALID": str(rank),
        "SLURM_NODEID": "0",
        "SLURM_PROCID": str(rank),
    }


def without_stale(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _STALE and not name.startswith(_STALE_PREFIXES)}


def exported(given: Given, *, logs_in: bool) -> dict[str, str]:
    """What --export passes on. Unless that is all, a batch job starts from a fresh login's environment."""
    ours, chosen = own_environment(), listed(given, "export") or ["ALL"]
    words = {each.upper() for each in chosen}
    env = _of_a_login() if logs_in and "NIL" not in words and ("ALL" not in words or "get-user-env" in given) else {}
    env |= {name: value for name, value in ours.items() if "ALL" in words or name.startswith(_NEEDED)}
    if "ALL" not in words and not logs_in and "PATH" in ours:
        env["PATH"] = ours["PATH"]
    for each in _assignments(given.get("export", "")):
        name, equals, value = to_wire(each).partition("=")
        if equals or name in ours:
            env[name] = value if equals else ours[name]
    return env


def _assignments(text: str) -> list[str]:
    """A comma inside quotes is part of the value, and so are the quotes."""
    import re

    return re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text) if text else []


def _of_a_login() -> dict[str, str]:
    import pwd
    import shutil
    import subprocess

    try:
        account = pwd.getpwuid(os.geteuid())
    except KeyError:
        return {}
    shell = account.pw_shell if account.pw_shell.endswith("sh") else "/bin/sh"
    start = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name, "SHELL": shell}
    try:  # A profile may print, so a NUL marks where the variables begin.
        shown = subprocess.run(
            [f"-{os.path.basename(shell)}", "-c", r"/usr/bin/printf '\0'; /usr/bin/env -0"],
            executable=shell,
            env={**start, "PATH": os.defpath},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LOGIN_SECONDS,
            start_new_session=True,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"cannot get the environment of a login, which this --export needs: {error}") from None
    env = start | parse_environ(shown.partition(b"\0")[2])
    if srun := shutil.which("srun"):  # The script must find our commands, wherever they were linked.
        env["PATH"] = f"{env.get('PATH', os.defpath)}:{to_wire(os.path.dirname(os.path.abspath(srun)))}"
    return env
