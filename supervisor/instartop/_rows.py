"""Jobs and services as rows: which are shown, in what order, and what their cells say."""

import math
import re
import shlex
import time
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from instar import messages as m
from instartop import _text as text
from instartop._mirror import Entry, Mirror


class Column(Struct, frozen=True):
    title: str
    least: int = 0
    most: int = 24
    is_number: bool = False


class Row(Struct, frozen=True):
    cells: list[str]
    state: str
    detail: str


JOB_COLUMNS = (
    Column("ID", 3),
    Column("NAME", 8),
    Column("USER", 6),
    Column("STATE", 9),
    Column("TIME", 6, is_number=True),
    Column("CPUS", 6, is_number=True),
    Column("MEMORY", 7, is_number=True),
    Column("GPUS", is_number=True),
)
SERVICE_COLUMNS = (
    Column("NAME", 8),
    Column("STATE", 9),
    Column("READY", is_number=True),
    Column("RESTARTS", is_number=True),
    Column("CPUS", 4, is_number=True),
    Column("MEMORY", is_number=True),
)
_MOST_WORDS = 100


def _number(entry: Entry) -> list[int]:
    """An array or a job comes just before its tasks or steps."""
    return [int(part) for part in re.findall("[0-9]+", entry.job.id)]


def _stage(entry: Entry) -> tuple[int, float]:
    if entry.is_finished:
        return 2, -entry.seen_at
    return (0, 0) if entry.is_started else (1, entry.job.position or math.inf)


# By column, from left to right and round. Amounts have the largest first.
ORDERS: dict[str, Callable[[Entry], Any]] = {
    "STATE": _stage,
    "TIME": lambda entry: -(entry.elapsed(time.monotonic()) or 0),
    "CPUS": lambda entry: -(entry.cpus or 0),
    "MEMORY": lambda entry: -(entry.memory or 0),
    "GPUS": lambda entry: -entry.job.gpus,
    "ID": _number,
    "NAME": lambda entry: entry.job.name.casefold(),
    "USER": lambda entry: entry.job.user,
}


def _matches(words: list[str], fields: Iterable[str]) -> bool:
    haystack = text.safe(" ".join(fields)).casefold()
    return all(word in haystack for word in words)


def _searched(job: m.Job) -> list[str]:
    labels = [f"{name}={value}" for name, value in job.labels.items()]
    return [job.id, job.name, job.user, job.state, job.reason or "", *labels, *job.command[:_MOST_WORDS]]


def jobs(mirror: Mirror, wanted: str, order: str, *, is_inverted: bool) -> dict[str, Entry]:
    entries = [entry for entry in mirror.entries.values() if not entry.job.service]
    if words := wanted.casefold().split():
        entries = [entry for entry in entries if _matches(words, _searched(entry.job))]
    entries.sort(key=_number)
    entries.sort(key=ORDERS[order], reverse=is_inverted)
    return {entry.job.id: entry for entry in entries}


def services(mirror: Mirror, wanted: str) -> dict[str, m.Service]:
    words = wanted.casefold().split()
    found = [each for each in mirror.services if _matches(words, (each.name, each.state, each.reason or ""))]
    found.sort(key=lambda each: (each.state != "failed", not is_in_trouble(each), not rollback_of(each, mirror)))
    return {each.name: each for each in found}


def is_in_trouble(service: m.Service) -> bool:
    if service.state == "starting":  # One that keeps crashing must not change places at each try.
        return any(instance.recent_restarts for instance in service.instances)
    return service.state in ("failed", "backoff", "waiting")


def rollback_of(service: m.Service, mirror: Mirror) -> m.ServiceEvent | None:
    news = mirror.service_news.get(service.name)
    return news if news and not service.deploy and news.what in ("rolled_back", "taken_back") else None


def job_row(entry: Entry, now: float) -> Row:
    job, limits = entry.job, entry.job.limits
    shares = 1
    if job.array and entry.is_started:  # Its usage is that of all its started tasks.
        shares = max(job.array.counts.get("running", 0) + job.array.counts.get("suspended", 0), 1)
    cpus = text.used_of(entry.cpus, (limits.cpus or 0) * shares, text.cpus)
    memory = text.used_of(entry.memory, (limits.memory_bytes or 0) * shares, text.size)
    amounts = [text.age(entry.elapsed(now)), cpus, memory, str(job.gpus * shares or "")]
    return Row([job.id, job.name, job.user, job.state, *amounts], job.state, _job_detail(job))


def command(job: m.Job) -> str:
    return shlex.join(word[:500] for word in job.command[:_MOST_WORDS])


def _array_detail(array: m.ArraySummary) -> str:
    """Failures come first, as a narrow screen cuts the rest."""

    def counts(*states: str) -> list[str]:
        return [f"{array.counts[state]} {state}" for state in states if array.counts.get(state)]

    done = sum(array.counts.get(state, 0) for state in m.FINAL_STATES)
    others = counts("cancelled", "running", "suspended", "queued")
    return ", ".join([*counts(*text.FAILURES), f"{done}/{array.tasks} done", *others])


def _job_detail(job: m.Job) -> str:
    shown = [] if job.reason or (job.array and not job.finished_at) else [command(job)]
    return _place(job) + "; ".join([*_facts(job), *shown])


def _place(job: m.Job) -> str:
    return f"#{job.position} " if job.position and job.state == "queued" else ""


def _facts(job: m.Job) -> list[str]:
    said = [job.reason] if job.reason else []
    if job.array and not job.finished_at:
        said.insert(0, _array_detail(job.array))
    if job.expected_start_at and job.reason and job.state == "queued":
        said.append(f"starts in {text.age(max(job.expected_start_at - time.time(), 1))}")
    if job.run > 1:
        said.append(f"run {job.run}")
    return said


def about_job(job: m.Job) -> str:
    """What its row has no room for."""
    parts = _facts(job)
    if job.time_seconds:
        parts.append(f"limit {text.age(job.time_seconds)}")
    if job.gpu_devices:
        parts.append("on " + ",".join(device.rpartition("/")[2] for device in job.gpu_devices))
    return f"{job.id} {job.name}: {_place(job)}" + "; ".join([*parts, f"$ {command(job)}"])


def service_row(service: m.Service, mirror: Mirror) -> Row:
    ids = [*(instance.id for instance in service.instances), service.proxy_id]
    entries = [entry for id in ids if (entry := mirror.entries.get(id or "")) and entry.is_started]
    rates = [entry.cpus for entry in entries if entry.cpus is not None]
    sizes = [entry.memory for entry in entries if entry.memory is not None]
    cpus, memory = text.cpus(sum(rates)) if rates else "", text.size(sum(sizes)) if sizes else ""
    restarts = sum(instance.restarts for instance in service.instances)
    cells = [service.name, service.state, f"{service.ready}/{service.wanted}", str(restarts), cpus, memory]
    return Row(cells, service.state, service_detail(service, mirror))


def service_detail(service: m.Service, mirror: Mirror) -> str:
    said, deploy, news = [], service.deploy, rollback_of(service, mirror)
    if deploy:
        said.append(f"release {deploy.release}: {deploy.ready}/{deploy.wanted} ready")
    elif news:
        said.append(f"{news.what.replace('_', ' ')}: {text.first_line(news.message)}")
    if service.reason:
        said.append(service.reason)
    if service.release and not deploy:
        said.append(f"release {service.release}")
    return "; ".join(filter(None, [*said, " ".join(service.listen), *service.warnings]))
