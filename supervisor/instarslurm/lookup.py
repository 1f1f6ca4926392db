"""Finding jobs by Slurm's ids, and listing them as its rows."""

from __future__ import annotations

import functools
import os
import re

from instar.errors import NoSuchJob
from instarslurm import indices, labels, values
from instarslurm.failure import NO_SUCH_JOB, Failure
from instarslurm.variables import OWNER_VARIABLE
from instarslurm.view import Step, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from instar._channel import Channel

    Job = dict[str, Any]

RECENT_SECONDS = 300  # For how long squeue and scontrol list a finished job that is not named.
_ID = r"([0-9]{1,18}(?:_(?:[0-9]{1,9}|\[[0-9,:%-]+\]|\*))?)(?:\.(batch|extern|[0-9]{1,9}))?"
_PAGE = 1000


def split_ids(text: str) -> list[str]:
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)


def parse_id(text: str) -> tuple[str, str | None]:
    """The job or the tasks, and the step."""
    if (match := re.fullmatch(_ID, text)) is None:
        raise Failure(f"{NO_SUCH_JOB}: {text!r}; write 12, 12_3 or 12_[3-7]")
    return re.sub(r"%[0-9]*|_\*", "", match[1]), match[2]


def job_ids(text: str) -> list[str]:
    ids = list(map(parse_id, split_ids(text)))
    if steps := [f"{id}.{step}" for id, step in ids if step]:
        raise Failure(f"{steps[0]} is a step; name its job")
    return [id for id, _ in ids]


def pages(channel: Channel, **wanted: object) -> Iterator[Job]:
    after = None
    while True:
        page = channel.call("ListJobs", limit=_PAGE, after=after, **wanted)
        yield from page["jobs"]
        if (after := page["next"]) is None:
            return


def own_job(number: str) -> str | None:
    """The job or task that we run in, if that is its number."""
    id = os.environ.get("INSTAR_JOB_ID")
    return id if number == os.environ.get("SLURM_JOB_ID") and id == os.environ.get(OWNER_VARIABLE) else None


def instar_id(channel: Channel, text: str) -> str:
    """A task's number becomes ARRAY_INDEX."""
    (id,) = job_ids(text) or [""]
    if not values.is_number(id):
        return id
    try:
        return str(channel.call("GetJob", id=id)["job"]["id"])
    except NoSuchJob:
        return _task_numbered(channel, id) or id


def _task_numbered(channel: Channel, number: str) -> str | None:
    if not values.is_number(number):
        return None
    if (own := own_job(number)) and "_" in own:
        return own
    for array in _numbered_arrays(channel):
        if 0 < (place := int(number) - int(array["id"])) < array["array"]["tasks"]:
            return f"{array['id']}_{index_at(array, place - 1)}"
    return None


def index_at(array: Job, place: int) -> int:
    return indices.after(indices.parse(array["array"]["indices"]), place)[0][0]


@functools.cache
def _numbered_arrays(channel: Channel) -> list[Job]:
    batch = pages(channel, all=True, labels={labels.KIND: "batch"})
    return [job for job in batch if job["array"] and job["array"].get("numbered")]


def _named(channel: Channel, ids: list[str]) -> list[Job]:
    """With the tasks of arrays. An id that names nothing is left out."""
    if len(ids) > _PAGE:
        return [*_named(channel, ids[:_PAGE]), *_named(channel, ids[_PAGE:])]
    while ids:
        try:
            return list(pages(channel, ids=ids, tasks=True))
        except NoSuchJob as error:
            missing = error.parameters["id"]
        task = _task_numbered(channel, missing)
        rest = [task if id == missing else id for id in ids if not id.startswith(f"{missing}_[")]
        ids = [id for id in rest if id]
    return []


def named(channel: Channel, ids: list[str]) -> list[View]:
    return _rows(channel, list({job["id"]: job for job in _named(channel, ids)}.values()), has_all_tasks=True)


def listed(channel: Channel, *, since: float | None = None, **wanted: object) -> list[View]:
    """The unfinished jobs, and those that ended `since` then."""
    jobs = pages(channel, tasks=True, all=since is not None, sinceAt=since and max(since, 0), **wanted)
    return _rows(channel, list(jobs), has_all_tasks=False)


def _rows(channel: Channel, jobs: list[Job], *, has_all_tasks: bool) -> list[View]:
    """An array has a row for each task that has a record, and one for all the others."""
    rows, recorded = [], dict[str, set[int]]()
    for job in jobs:
        if job["arrayIndex"] is not None:
            recorded.setdefault(job["parent"], set()).add(job["arrayIndex"])
    for job in jobs:
        if job["service"] or "." in job["id"]:
            continue
        if (array := job["array"]) is None:
            rows.append(View(job))
        elif (reached := array.get("reached") or 0) < array["tasks"]:
            others = recorded.get(job["id"], set())
            if not has_all_tasks and "cancelled" in array["counts"]:  # Some may have been cancelled before their turn.
                others = {task["arrayIndex"] for task in _named(channel, [job["id"]]) if task["parent"]}
            if rest := indices.without(indices.after(indices.parse(array["indices"]), reached), others):
                rows.append(View(job, rest))
    return rows


def steps(channel: Channel, row: View) -> list[Step]:
    """Those of its current run. A batch job's script counts as one, and so does the command of an srun's own job."""
    job = row.job
    if job["startedAt"] is None:
        return []
    own = {"salloc": [], "srun": [Step(job, row, "0")]}.get(row.kind, [Step(job, row, "batch")])
    ids = [f"{job['id']}.{number + 1}" for number in range(job.get("steps") or 0)]
    found = (step for step in _named(channel, ids) if step["run"] == job["run"])
    return [*own, *(Step(step, row, step_number(step["id"], row.kind)) for step in found)]


def step_number(id: str, kind_of_job: str) -> str:
    """Slurm counts steps from 0, and instar from 1. In an srun's own job, its command has taken 0."""
    return str(int(id.partition(".")[2]) - (kind_of_job != "srun"))
