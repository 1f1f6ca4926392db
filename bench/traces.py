"""Workloads for the scheduler: a file in the Standard Workload Format, or a seeded one of the same kind."""

import math
import random
from typing import NamedTuple

from instar._files import decode_text


class Job(NamedTuple):
    arrival: float
    seconds: float
    cpus: int
    limit: float
    uid: int = 0


def read(path):
    """The machine's CPUs, and its jobs. One that never ran, or is too big, is left out. Each has an exact limit."""
    cpus, jobs = {}, []
    with open(path, "rb") as file:
        lines = decode_text(file.read(), "replace").splitlines()
    for number, line in enumerate(lines, 1):
        words = line.replace(";", "; ").split()
        try:
            if words[:2] in ([";", "MaxProcs:"], [";", "MaxNodes:"]):
                cpus[words[1]] = int(words[2])
            elif words and words[0] != ";":
                arrival, seconds, used, asked = (float(words[column]) for column in (1, 3, 4, 7))
                jobs.append(Job(arrival, seconds, int(used if used > 0 else asked), seconds))
        except (ValueError, IndexError):
            raise SystemExit(f"{path}, line {number}: this is not the Standard Workload Format") from None
    size = cpus.get("MaxProcs:") or cpus.get("MaxNodes:") or max((job.cpus for job in jobs), default=0)
    jobs = sorted((job for job in jobs if job.seconds > 0 and 0 < job.cpus <= size), key=lambda job: job.arrival)
    if not jobs:
        raise SystemExit(f"{path} has no job that ran")
    return size, jobs


def generate(seed=1, count=9216, size=256, load=0.9):
    """Sizes are mostly powers of two, times have a short and a long hump, and jobs come in bursts."""
    chance, shapes = random.Random(seed), []
    for _ in range(count):
        power = 0 if chance.random() < 0.25 else chance.uniform(1, math.log2(size))
        cpus = 2 ** round(power) if chance.random() < 0.75 else round(2**power)
        seconds = chance.lognormvariate(*((4, 1.5) if chance.random() < 0.6 else (9, 0.7)))
        shapes.append((max(round(seconds), 1), cpus))
    gap = sum(seconds * cpus for seconds, cpus in shapes) / (size * load * count)
    arrival, jobs = 0.0, []
    for seconds, cpus in shapes:
        arrival += chance.gammavariate(0.3, gap / 0.3)
        jobs.append(Job(round(arrival), seconds, cpus, seconds))
    return size, jobs


def with_loose_limits(jobs, factor, seed=1):
    """Each limit is from 1 to `factor` times the run time, evenly."""
    chance = random.Random(seed)
    return [job._replace(limit=job.seconds * chance.uniform(1, factor)) for job in jobs]
