"""The ids by which the keeper knows its children, and the names of cgroups.

    12   12_3   12.1     the first run of a job, of a task and of a step
    12:run-2             a later run
    12:hook-1            a hook
    12:probe-N           a probe

A first run keeps the job's own id and cgroup, because the first release knows no other.
"""

import re
from collections.abc import Iterable

from instard.model.job import Record

_OURS = re.compile(r"([0-9]+)[0-9_.]*(:(hook|run)-[0-9]+)?")


def run_id(job: str, number: int) -> str:
    return job if number == 1 else f"{job}:run-{number}"


def child_of(record: Record) -> str:
    return run_id(record.job.id, record.run.number)


def hook_id(job: str, number: int) -> str:
    return f"{job}:hook-{number}"


def probe_id(job: str, number: int) -> str:
    return f"{job}:probe-{number}"


def job_of(child: str) -> str:
    return child.partition(":")[0]


def run_number_of(child: str) -> int:
    return int(child.partition(":run-")[2] or 1)


def is_hook(child: str) -> bool:
    return ":hook-" in child


def is_probe(child: str) -> bool:
    return ":probe-" in child


def probes_among(children: Iterable[str]) -> set[str]:
    return {child for child in children if ":probe-" in child}


def number_of(child: str) -> int:
    """The number of its job, or 0 for a child that only a later release knows."""
    match = _OURS.fullmatch(child)
    return int(match[1]) if match else 0


def cgroup_of(record: Record) -> str:
    """A step's lies inside its job's, and the step shares that run's number."""
    job, _, step = record.job.id.partition(".")
    name = f"job-{job}" if record.run.number == 1 else f"job-{job}-run-{record.run.number}"
    return f"{name}/step-{step}" if step else name
