"""The methods Cancel, Signal and Update."""

import contextlib
import math
import signal
import time

from msgspec.structs import replace

from instar import messages as m
from instar._units import format_duration
from instard.api import tasks
from instard.api.lookup import find, find_own
from instard.config import model
from instard.errors import refusal
from instard.jobs.changes import Jobs
from instard.model.amounts import needs
from instard.model.events import Amend, AskStop
from instard.model.job import Record
from instard.rpc.access import Caller
from instard.rpc.calls import Call, More, Wait
from instard.runner import limits
from instard.runner.groups import Groups
from instard.scheduler.outlook import Outlook
from instard.scheduler.queue import Queue
from instard.store import Store, StoreUnwritable, topics


class Control:
    def __init__(self, config: model.Jobs, store: Store, jobs: Jobs, queue: Queue, groups: Groups) -> None:
        self._config = config
        self._store = store
        self._jobs = jobs
        self._queue = queue
        self._groups = groups

    def cancel(self, call: Call, request: m.CancelRequest) -> m.JobReply | More:
        record, id = find_own(self._store, call.caller, request.id, "cancel"), request.id
        if not tasks.has_begun(call):
            if record.kind == "step" and record.suspension:
                raise refusal("WrongState", f"step {id} is suspended with its job; resume or cancel that", id=id)
            tasks.begin(call, self._store.jobs.member_ids(id) if record.job.array else [])
            self._jobs.apply(record, replace(self._stop(call, request, record), tasks_too=False))

        def stop(task: Record) -> None:
            self._jobs.apply(task, replace(self._stop(call, request, task), hangs_up=False), ticks=False)

        return tasks.go_on(self._store, call, stop) or m.JobReply(find(self._store, id).job)

    def _stop(self, call: Call, request: m.CancelRequest, record: Record) -> AskStop:
        grace = grace_for(call.caller, record, request.grace_seconds, self._config)
        return AskStop("cancelled", f"cancelled by {call.caller.name}", grace, hangs_up=request.hang_up)

    def signal(self, call: Call, request: m.SignalRequest) -> m.JobReply | More | Wait:
        store, id = self._store, request.id
        record = find_own(store, call.caller, id, "signal")
        if not tasks.has_begun(call):
            if store.keys.find(call.caller.uid, "Signal", request.key, request):
                return m.JobReply(record.job)
            if Outlook(store, self._queue).is_about_to_run(record):
                return Wait(topics.state_of(id))
            self._begin_signal(call, request, record)

        def send(target: Record) -> None:
            if _has_process(target):
                self._groups.signal(target, request.signal, everyone=request.all)

        try:
            return tasks.go_on(store, call, send) or m.JobReply(record.job)
        except PermissionError:
            raise refusal("PermissionDenied", f"job {id} has changed to a user that we cannot signal") from None

    def _begin_signal(self, call: Call, request: m.SignalRequest, record: Record) -> None:
        store, id = self._store, request.id
        targets = list(filter(_has_process, filter(None, map(store.jobs.get, store.jobs.target_ids(record)))))
        if not targets:
            raise refusal("WrongState", f"job {id} has no process: it is {record.job.state}", id=id)
        if request.signal == signal.SIGCONT and any(each.suspension for each in targets):
            raise refusal("WrongState", f"job {id} is suspended; use instar resume", id=id)
        # It has a commit of its own, which may fail: a signal ends a job also when nothing can be recorded.
        with contextlib.suppress(StoreUnwritable), store.transaction():
            if request.key:
                store.keys.make_room(call.caller.uid, "Signal")
                store.keys.record(call.caller.uid, "Signal", request.key, request, id)
        tasks.begin(call, [each.job.id for each in targets])

    def update(self, call: Call, request: m.UpdateRequest) -> m.JobReply | More | Wait:
        """Of an array, it changes the tasks that have yet to start."""
        record = find_own(self._store, call.caller, request.id, "update")
        if not tasks.has_begun(call):
            if wait := self._amend(call, request, record):
                return wait
            # A task with a lower priority than its array's could be preempted, only to take the room straight back.
            follow = record.job.array and record.job.preemptible and request.priority is not None
            tasks.begin(call, self._store.jobs.started_member_ids(request.id) if follow else [])

        def reprioritise(task: Record) -> None:
            priority = record.job.priority if call.caller.is_admin else min(record.job.priority, task.job.priority)
            self._jobs.apply(task, Amend(task.job.limits, task.job.time_seconds, priority))

        return tasks.go_on(self._store, call, reprioritise) or m.JobReply(record.job)

    def _amend(self, call: Call, request: m.UpdateRequest, record: Record) -> Wait | None:
        job = record.job
        if job.service:
            raise refusal("InvalidRequest", f"job {request.id} is {job.name}; change its limits in the config")
        if job.state == "starting":
            return Wait(topics.state_of(job.id))
        if record.is_finished or record.is_ending:
            raise refusal("WrongState", f"job {job.id} is {job.state}, so its limits no longer matter", id=job.id)
        only_renames = record.is_set_back and request == m.UpdateRequest(job.id, name=request.name)
        if record.kind == "task" and job.state == "queued" and not only_renames:
            raise refusal("WrongState", f"task {job.id} has not started; update its array, {job.parent}", id=job.id)
        priority = job.priority if request.priority is None else request.priority
        if priority > job.priority:
            call.caller.require_admin("raise a job's priority")
        wanted, seconds = limits.amend(job.limits, job.time_seconds, request, self._config.maxima)
        if wanted != job.limits and record.kind == "step":
            raise refusal("InvalidRequest", f"a step has the limits of its job; update {job.parent}")
        if seconds is not None and seconds <= (job.warn_seconds or 0):
            raise refusal("InvalidRequest", f"job {job.id} is to be warned earlier than that before its limit")
        if request.name and job.nodes:
            raise refusal("InvalidRequest", f"job {job.id} is known by its name on other nodes, so it keeps that")
        if request.array_limit and not job.array:
            raise refusal("InvalidRequest", f"job {job.id} is no array, so it has no number of tasks at once")
        extra_seconds = (seconds or math.inf) - job.time_seconds if job.time_seconds else 0
        if extra_seconds > 0 and (first := self._queue.whom_it_would_delay([record], extra_seconds)):
            why = f"it started ahead of job {first} as its time limit allowed, and more time would delay that"
            raise refusal("CannotStart", f"job {job.id} cannot have more time: {why}, unless it is held")
        if wanted != job.limits:
            self._resize(record, wanted)
        self._jobs.apply(record, Amend(wanted, seconds, priority, request.array_limit, request.name))
        return None

    def _resize(self, record: Record, wanted: m.Limits) -> None:
        job, trees = record.job, self._groups.trees
        resized = replace(job, limits=wanted)
        limits.require_enforceable(wanted, trees.support_of(record.run.tree or trees.current.key))
        if job.state == "queued" or job.array:
            if why := self._queue.why_never(resized):
                raise refusal("CannotStart", f"job {job.id} could never start: it {why}")
            return
        booked = needs(job)
        extra = {resource: amount - booked[resource] for resource, amount in needs(resized).items()}
        self._queue.require_room(job.uid, extra)
        self._queue.require_no_claim(extra)
        self._groups.limit(record, wanted)


def grace_for(caller: Caller, record: Record, asked: float | None, config: model.Jobs) -> float:
    """A user's long grace must not get around a suspension, a time limit or a preemption."""
    grace = config.grace if asked is None else asked
    if caller.is_admin:
        return grace
    if grace > max(config.max_grace, config.grace):
        raise refusal("LimitExceeded", f"the grace is at most jobs.max_grace, {format_duration(config.max_grace)}")
    if record.suspension or record.job.preemptible:  # A suspended job is thawed for its grace, with no hook asked.
        grace = min(grace, config.grace)
    if record.deadline:
        grace = min(grace, max(record.deadline - time.monotonic(), 0) + config.grace)
    return grace


def _has_process(record: Record) -> bool:
    return bool(record.leader and not record.run.exit)
