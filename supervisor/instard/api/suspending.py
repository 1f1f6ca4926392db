"""The methods Suspend, Resume and VoteResume. They record a wish, and wait until it has been acted on.

An array starts no task while it is suspended, and the wish goes to each task that has started.
"""

import math
import os

from instar import messages as m
from instard.api import tasks
from instard.api.lookup import find, find_own
from instard.errors import refusal
from instard.jobs.changes import Jobs
from instard.model.events import Resume, Suspend
from instard.model.job import Record
from instard.model.suspension import closed_ballot
from instard.rpc.calls import Call, More, Wait
from instard.scheduler.queue import Queue
from instard.store import Store, topics
from instard.worker import Slice

_PENDING = "todo"  # The key in a call's progress, as the first release spells it.


class Suspending:
    def __init__(self, store: Store, jobs: Jobs, queue: Queue, vote_ttl: float) -> None:
        self._queue = queue
        self._store = store
        self._jobs = jobs
        self._vote_ttl = vote_ttl

    def _find(self, call: Call, id: str, action: str) -> Record:
        record = find_own(self._store, call.caller, id, action)
        if record.kind == "step":
            raise refusal("WrongState", f"{id} is a step; {action} its job, {record.job.parent}", id=id)
        return record

    def _targets(self, record: Record) -> list[Record]:
        if record.job.array:
            started = map(self._store.jobs.get, self._store.jobs.started_member_ids(record.job.id))
            return [task for task in started if task and not task.is_ending]
        return [record]

    def suspend(self, call: Call, request: m.JobRequest) -> m.Suspended | More | Wait:
        record, progress = self._find(call, request.id, "suspend"), call.progress
        wish, share = Suspend(call.caller.name, call.caller.is_admin), Slice()
        if _PENDING not in progress:
            self._wish_suspension(call, record, wish)
        if more := tasks.go_on(self._store, call, lambda each: self._jobs.apply(each, wish, ticks=False)):
            return more
        while progress[_PENDING]:
            id, suspensions_before = progress[_PENDING][-1]
            target = find(self._store, id)
            if target.suspension and target.suspension.frozen is None:
                return Wait(topics.state_of(id))
            was_suspended = target.suspension or target.suspensions != suspensions_before
            is_ending = target.is_ending or target.job.state == "queued"
            if not was_suspended and not (is_ending and record.job.array):
                why = "it is ending" if is_ending else target.freeze_failure or "it was resumed meanwhile"
                raise refusal("WrongState", f"job {id} was not suspended: {why}", id=id)
            progress["processes"] += target.job.processes or 0
            progress[_PENDING].pop()
            if share.is_over():
                return More([])
        return m.Suspended(find(self._store, request.id).job, progress["processes"])

    def _wish_suspension(self, call: Call, record: Record, wish: Suspend) -> None:
        job = record.job
        if record.is_finished or record.is_ending or (job.state == "queued" and not job.array):
            hint = "; `instar cancel --grace 0` ends it at once" if job.state == "stopping" else ""
            raise refusal("WrongState", f"job {job.id} is {job.state}, not running{hint}", id=job.id)
        targets = self._targets(record)
        if not wish.by_admin and (first := self._queue.whom_it_would_delay(targets, math.inf)):
            why = f"it started ahead of job {first} as its time limit allowed, and a pause would delay that"
            raise refusal("WrongState", f"job {job.id} cannot be suspended: {why}", id=job.id)
        call.progress.update({_PENDING: [(each.job.id, each.suspensions) for each in targets], "processes": 0})
        self._jobs.apply(record, wish)
        if job.array:
            tasks.begin(call, [each.job.id for each in targets])

    def resume(self, call: Call, request: m.ResumeRequest) -> m.JobReply | More | Wait:
        if request.force:
            call.caller.require_admin("resume a job by force")
        wish = Resume(_key(call, request.key), True, request.force, request.vote)
        return self._ask(call, request.id, wish) or m.JobReply(find(self._store, request.id).job)

    def vote(self, call: Call, request: m.VoteRequest) -> m.Vote | More | Wait:
        wish = Resume(_key(call, request.key), False)
        return self._ask(call, request.id, wish) or m.Vote(wish.key, self._vote_ttl)

    def _ask(self, call: Call, id: str, wish: Resume) -> More | Wait | None:
        record, progress = self._find(call, id, "resume"), call.progress
        if _PENDING not in progress:
            self._wish_resumption(call, record, wish)
        if more := tasks.go_on(self._store, call, lambda each: self._resume_task(call, each, wish)):
            return more
        share = Slice()
        while progress[_PENDING]:
            target = find(self._store, progress[_PENDING][-1])
            suspension, closed = target.suspension, closed_ballot(target, wish.key, thaw=wish.thaw)
            if suspension and (suspension.thawing or (suspension.ballot and wish.key in suspension.ballot.keys)):
                return Wait(topics.state_of(target.job.id))
            if closed and closed.rejection:
                progress["rejections"].append((target.job.id, closed.rejection))
            elif suspension and not closed:
                progress["rejections"].append((target.job.id, "it was suspended again meanwhile"))
            progress[_PENDING].pop()
            if share.is_over():
                return More([])
        if rejections := progress["rejections"]:
            id, why = rejections[-1]
            others = f" (and {len(rejections) - 1} more tasks)" if len(rejections) > 1 else ""
            raise refusal("Rejected", f"job {id}{others} was not resumed: {why}", id=id)
        return None

    def _wish_resumption(self, call: Call, record: Record, wish: Resume) -> None:
        job, targets = record.job, self._targets(record)
        is_done = wish.thaw and job.state in ("starting", "running")
        if not (job.array or record.suspension or closed_ballot(record, wish.key, thaw=wish.thaw) or is_done):
            raise refusal("WrongState", f"job {job.id} is {job.state}, not suspended", id=job.id)
        for each in (record, *targets):
            _require_right_to_resume(call, each)
        self._jobs.apply(record, wish)
        if job.array:
            tasks.begin(call, [each.job.id for each in targets])
        call.progress.update({_PENDING: [each.job.id for each in targets], "rejections": []})

    def _resume_task(self, call: Call, task: Record, wish: Resume) -> None:
        _require_right_to_resume(call, task)  # An admin may have suspended it since the call began.
        self._jobs.apply(task, wish, ticks=False)


def _require_right_to_resume(call: Call, record: Record) -> None:
    if record.suspension and record.suspension.by_admin:
        call.caller.require_admin(f"resume job {record.job.id}, which {record.suspension.user} suspended")


def _key(call: Call, given: str | None) -> str:
    key: str = call.progress.setdefault("key", given or os.urandom(12).hex())
    return key
