"""What a job books."""

from instar._units import format_size
from instar.messages import Job

Amounts = dict[str, int]
RESOURCES = ("millicpus", "memory", "gpus", "slots")


def needs(job: Job) -> Amounts:
    if job.parent and job.array_index is None:  # A step lives on its job's booking.
        return {"slots": 1}
    if job.service:  # An instance does not queue, and has a twin during a deploy.
        return {"instances": 1, "gpus": job.gpus}
    millicpus = round((job.limits.cpus or 0) * 1000)
    return {"millicpus": millicpus, "memory": job.limits.memory_bytes or 0, "gpus": job.gpus, "slots": 1}


def lane(job: Job) -> str:
    """The jobs of one user that book the same kinds of resource wait in one lane."""
    booked = [resource for resource, amount in needs(job).items() if amount]
    return " ".join([str(job.uid), *booked])


def describe(resource: str, amount: int) -> str:
    if resource == "memory":
        return f"{format_size(amount)} of memory"
    count = amount / 1000 if resource == "millicpus" else amount
    noun = {"millicpus": "CPU", "gpus": "GPU"}.get(resource, "job")
    return f"{count:g} {noun}" if count == 1 else f"{count:g} {noun}s"
