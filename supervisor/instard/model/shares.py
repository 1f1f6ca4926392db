"""Steps that divide their job's CPUs, memory and GPUs between them, and take turns."""

from instar._units import format_size
from instar.messages import Job, Share, StepShare
from instard.errors import refusal

_ROUNDING = 1e-6


def take(wanted: Share, job: Job, steps: list[Job]) -> StepShare | None:
    """None while the job's unfinished steps leave too little. CPUs or memory with no limit never run out."""
    cpus, memory = job.limits.cpus or float("inf"), job.limits.memory_bytes or float("inf")
    for is_too_much, asked, has in (
        (wanted.cpus > cpus, f"{wanted.cpus:g} CPUs", f"{cpus:g}"),
        (wanted.memory_bytes > memory, format_size(wanted.memory_bytes), format_size(job.limits.memory_bytes or 0)),
        (wanted.gpus > job.gpus, f"{wanted.gpus} GPUs", str(job.gpus)),
    ):
        if is_too_much:
            raise refusal("CannotStart", f"the step asks for {asked}, and job {job.id} has {has}")
    taken = [step.share for step in steps if step.share]
    free_gpus = sorted(set(range(job.gpus)).difference(*(share.gpu_positions for share in taken)))
    if (
        wanted.cpus + sum(share.cpus for share in taken) > cpus + _ROUNDING
        or wanted.memory_bytes + sum(share.memory_bytes for share in taken) > memory
        or wanted.gpus > len(free_gpus)
    ):
        return None
    return StepShare(wanted.cpus, wanted.memory_bytes, free_gpus[: wanted.gpus])
