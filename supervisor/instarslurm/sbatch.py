"""usage: sbatch [OPTION...] [SCRIPT [ARGUMENT...]]

Queue a script, which is read from stdin if none is named. Its #SBATCH lines, the SBATCH_* variables and the command
line give options, each overriding those before it.
"""

from __future__ import annotations

import binascii
import math
import os
import sys

from instar._units import MAX_SCRIPT_BYTES
from instar.text import to_wire
from instarslurm import CLUSTER, directives, indices, job_options, patterns, values, variables
from instarslurm.allocation import Allocation, here
from instarslurm.failure import Failure, say
from instarslurm.hosts import NODE
from instarslurm.options import refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel
    from instarslurm.options import Given

_STDIN = (None, "/dev/stdin")
_MAX_ARRAY_TEXT = 4000


def main(channel: Channel, words: list[str]) -> int:
    syntax = job_options.syntax("sbatch")
    typed, command = syntax.parse(words)
    if command[:1] == [":"]:
        raise refusal("heterogeneous jobs", "submit each part by itself")
    name, script = _script(typed, command)
    text = "" if "wrap" in typed else _checked(directives.text_of(script))
    given = job_options.merged(directives.read(text, syntax), job_options.from_variables("sbatch", syntax), typed)
    _refuse_what_would_be_dropped(given, text)
    if command:
        given["script"] = os.path.join(here(), command[0])
    if "test-only" in given:
        given["hold"] = ""
    allocation = Allocation(channel, "batch", given, name)
    _add_batch_variables(allocation, given)
    _add_array(allocation, given)
    _add_files(allocation, given)
    allocation.request["script"] = binascii.b2a_base64(script, newline=False).decode()
    allocation.request["command"] = [to_wire(each) for each in (name, *command[1:])]
    id = allocation.submit()
    if "test-only" in given:
        channel.call("Cancel", id=id)
        channel.call("Wait", id=id)
        channel.call("Prune", ids=[id])
        say("sbatch", f"Job {id} would be accepted, with {allocation.shape.cpus} CPUs on {NODE}")
        return 0
    if "parsable" in given:
        print(f"{id};{CLUSTER}" if "clusters" in given else id)
    elif "quiet" not in given:
        print(f"Submitted batch job {id}" + (f" on cluster {CLUSTER}" if "clusters" in given else ""))
    sys.stdout.flush()
    return _wait(channel, id) if "wait" in given else 0


def _script(typed: Given, command: list[str]) -> tuple[str, bytes]:
    """Its name and its text."""
    if "wrap" in typed:
        if command:
            raise Failure(f"--wrap takes the whole command as one word, so put {command[0]!r} inside its quotes")
        return "wrap", b"#!/bin/sh\n" + os.fsencode(typed["wrap"]) + b"\n"
    path = command[0] if command else None
    if path and not os.path.exists(path):
        import shutil

        command[0] = path = shutil.which(path, os.R_OK) or path
    try:
        with open(0 if path in _STDIN else str(path), "rb", closefd=path not in _STDIN) as file:
            script = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise Failure(f"cannot read the script {path or 'from stdin'}: {error.strerror}") from None
    if len(script) > MAX_SCRIPT_BYTES:
        raise Failure(f"a script has at most {MAX_SCRIPT_BYTES >> 20} MiB; run it from a short one, or with --wrap")
    return os.path.basename(path) if path else "sbatch", script


def _checked(text: str) -> str:
    if not text.strip():
        raise Failure("the script is empty")
    if not text.startswith("#!"):
        raise Failure("the first line of a script must name its interpreter, as in #!/bin/bash")
    return text


def _refuse_what_would_be_dropped(given: Given, text: str) -> None:
    if given.get("input", "none") not in ("none", os.devnull):
        raise refusal("--input in sbatch", "put `exec <FILE` at the start of the script")
    if given.get("kill-on-invalid-dep", "yes").lower() != "yes":
        raise refusal("--kill-on-invalid-dep=no", "a job whose dependency can never be met is always cancelled")
    prefixes = {line.split()[0] for _, line in directives.header(text)}
    if "ignore-pbs" not in given and (others := prefixes & {"#PBS", "#BSUB"}):
        if "#SBATCH" not in prefixes:
            raise refusal(f"{min(others)} lines", "write them as #SBATCH lines, or give --ignore-pbs")
        say("sbatch", f"warning: the {min(others)} lines are not read, only the #SBATCH lines")


def _add_batch_variables(allocation: Allocation, given: Given) -> None:
    allocation.variables |= variables.of_task(0, 1) | {"ENVIRONMENT": "BATCH", "HOSTNAME": NODE}
    allocation.request["baseEnv"].setdefault("TMPDIR", "/tmp")
    if "export" in given:  # srun reads this. The values may be secrets, so it is not among those that are kept.
        allocation.request["baseEnv"]["SLURM_EXPORT_ENV"] = to_wire(given["export"])
    if "open-mode" in given:
        allocation.variables["SLURM_OPEN_MODE"] = given["open-mode"][:1].lower()


def _add_array(allocation: Allocation, given: Given) -> None:
    if "array" not in given:
        return
    text, percent, throttle = given["array"].replace("]", "").partition("%")
    if percent and not values.is_number(throttle):
        raise Failure("after the % of --array comes how many tasks run at once, as in 0-99%4")
    tasks = indices.spans_of(sorted(set(indices.expand(text))))
    short = indices.text_of(tasks)
    limit = min(int(throttle or 0) or indices.NO_THROTTLE, indices.NO_THROTTLE)
    allocation.request["array"] = f"{short if len(short) < _MAX_ARRAY_TEXT else text.lstrip('[')}%{limit}"
    allocation.request["numbered"] = True
    allocation.filled_in |= {"SLURM_ARRAY_JOB_ID": "%{array}", "SLURM_ARRAY_TASK_ID": "%{index}"}
    facts = {"COUNT": indices.count(tasks), "MIN": tasks[0][0], "MAX": tasks[-1][-1], "STEP": tasks[0].step}
    allocation.variables |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in facts.items()}


def _add_files(allocation: Allocation, given: Given) -> None:
    is_array = "array" in given
    named = {"output": given.get("output") or ("slurm-%A_%a.out" if is_array else "slurm-%j.out")}
    named |= {"error": given["error"]} if given.get("error") else {}
    for pattern in named.values():
        patterns.require_no_shell_word(pattern, allocation.request["cwd"])
    files = {
        stream: patterns.for_batch(to_wire(pattern), allocation.name, allocation.user, is_array=is_array)
        for stream, pattern in named.items()
    }
    # Tasks that share a file would wipe each other's output.
    is_shared = is_array and any(
        path != os.devnull and "%{number" not in path and "%{index" not in path for path in files.values()
    )
    allocation.request |= {**files, "append": patterns.appends(given) or is_shared, "makeFolders": True}


def _wait(channel: Channel, id: str) -> int:
    channel.patience = math.inf  # The job goes on however long the daemon is away.
    job = channel.call("Wait", id=id)["job"]
    if job["state"] != "succeeded" and not job["reason"].startswith("exited"):  # Its output does not say why.
        say("sbatch", f"job {id}: {job['reason']}")
    if job["state"] == "succeeded" or not job["array"]:
        return _status(job)
    from instarslurm import lookup

    return max(map(_status, lookup.pages(channel, ids=[id], tasks=True)))


def _status(job: dict[str, Any]) -> int:
    """As Slurm's: 1 for a signal. It is never 0 unless the job succeeded."""
    return 0 if job["state"] == "succeeded" else job["exitCode"] or 1
