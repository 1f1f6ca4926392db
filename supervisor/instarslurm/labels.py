"""The labels that hold what Slurm knows of a job, and instar does not.

`slurm` is batch, srun, salloc or step. `slurm.NAME` is the value of that option, with memory in MiB.
"""

from instar.text import to_wire
from instarslurm.failure import Failure
from instarslurm.options import Given

KIND = "slurm"
_MAX_LENGTH = 1024
_KEPT = """
    account comment constraint cpus-per-gpu cpus-per-task gpu-bind gpus gpus-per-node gpus-per-task gres mem
    mem-per-cpu mem-per-gpu no-requeue ntasks ntasks-per-gpu ntasks-per-node overcommit partition qos reservation
    script wckey
"""


def of(kind: str, given: Given) -> dict[str, str]:
    kept = {name: to_wire(given[name]) for name in _KEPT.split() if name in given}
    for name, value in kept.items():
        if len(value) > _MAX_LENGTH and name != "script":
            raise Failure(f"--{name} takes at most {_MAX_LENGTH} characters")
    return {KIND: kind} | {f"{KIND}.{name}": value[-_MAX_LENGTH:] for name, value in kept.items()}


def options(labels: dict[str, str]) -> Given:
    """Anyone can set a label, so a value may be any text."""
    return {name[len(KIND) + 1 :]: value for name, value in labels.items() if name.startswith(f"{KIND}.")}
