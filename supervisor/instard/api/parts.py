"""This node's part of a job on several nodes. Submit books it and holds it, and Release lets it start."""

import time

from instar import messages as m
from instard.api.lookup import find, find_own
from instard.errors import refusal
from instard.jobs.changes import Jobs
from instard.model.events import Release
from instard.model.job import Record
from instard.rpc.calls import Call, Wait
from instard.store import Store, topics


def hold(store: Store, record: Record, part: m.Part) -> None:
    job = record.job
    earlier = store.jobs.get(store.jobs.part_named(job.name, job.uid) or "")
    if earlier and earlier.job.uid == job.uid and not earlier.is_finished:
        raise refusal("CannotStart", f"job {earlier.job.id} is called {job.name} already; choose another --name")
    if store.services.has(job.name) or store.schedules.get(job.name):
        raise refusal("CannotStart", f"{job.name} is the name of a service or a schedule; choose another --name")
    store.jobs.name_part(job.name, job.uid, job.id)
    job.nodes, record.run.hold_until = part.nodes, time.monotonic() + part.hold_seconds


def when_held(store: Store, id: str) -> m.Submitted | Wait:
    record = find(store, id)
    if record.run.launched:
        return m.Submitted(id)
    if record.is_ending or record.is_finished:
        return _when_ended(record)
    return Wait(topics.state_of(id)) if record.run.chain else m.Submitted(id)


def release(store: Store, jobs: Jobs, call: Call, request: m.ReleaseRequest) -> m.JobReply | Wait:
    record, id = find_own(store, call.caller, request.id, "release"), request.id
    if record.job.nodes is None or record.job.rank not in (None, request.rank):
        raise refusal("WrongState", f"job {id} is not a part that is held", id=id)
    if record.run.failure or (not record.run.launched and record.is_ending):
        return _when_ended(record)
    if record.job.rank is None:
        jobs.apply(record, Release(request.rank))
    if not record.run.launched or record.job.state == "starting":
        return Wait(topics.state_of(id))
    return m.JobReply(record.job)


def _when_ended(record: Record) -> Wait:
    if record.is_finished:
        raise refusal("CannotStart", f"job {record.job.id} {record.job.state}: {record.job.reason}")
    return Wait(topics.state_of(record.job.id))
