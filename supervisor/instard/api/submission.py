"""The method Submit."""

from collections.abc import Callable

import msgspec

from instar import messages as m
from instar._units import format_size
from instard.api import inheritance, parts
from instard.api.admission import admit, admit_step, check_sweep
from instard.api.as_service import as_service
from instard.api.intake import HANDOFF_OVER, Intake
from instard.api.lookup import find_own, outcomes
from instard.config.model import Config
from instard.errors import refusal
from instard.jobs.changes import Jobs
from instard.jobs.room import Room
from instard.model import arrays, placeholders, shares, sweeps
from instard.model.clock import AT_ONCE
from instard.model.job import Record, Run, Spec
from instard.rpc.access import Caller
from instard.rpc.calls import Call, Wait
from instard.scheduler.loop import Scheduler
from instard.scheduler.outlook import Outlook
from instard.store import Store, specs, topics

_STEP_BYTES = 4096


class Submission:
    def __init__(
        self,
        config: Config,
        store: Store,
        jobs: Jobs,
        scheduler: Scheduler,
        intake: Intake,
        room: Room,
        can_notify: Callable[[str], bool],
    ) -> None:
        self._config = config
        self._store = store
        self._jobs = jobs
        self._scheduler = scheduler
        self._queue = scheduler.queue
        self._intake = intake
        self._room = room
        self.can_notify = can_notify

    def submit(self, call: Call, request: m.SubmitRequest) -> m.Submitted | Wait:
        store, caller, essence = self._store, call.caller, _essence(request)
        id = call.progress.get("id") or store.keys.find(caller.uid, "Submit", request.key, essence)
        if id:
            return parts.when_held(store, id) if request.part else m.Submitted(id)
        self._intake.require_open()
        if _bars_downgrade(request) and self._intake.defers_new_features:
            return Wait(HANDOFF_OVER)
        if request.as_service:
            request = as_service(store, call.caller, request)
        parent = find_own(store, caller, request.in_job, "run a step in") if request.in_job else None
        if parent and Outlook(store, self._queue).is_about_to_run(parent):
            return Wait(topics.state_of(parent.job.id))
        record = self._add_step(request, call, parent) if parent else self._add_job(request, call)
        if isinstance(record, Wait):
            return record
        id = call.progress["id"] = record.job.id
        store.keys.record(caller.uid, "Submit", request.key, essence, id)
        return parts.when_held(store, id) if request.part else m.Submitted(id, inheritance.warnings(request, call))

    def _add_job(self, request: m.SubmitRequest, call: Call) -> Record:
        support = self._scheduler.support
        job, spec = admit(request, call.caller, self._config.jobs, support)
        inheritance.inherit(spec, request, call, job.uid, self._config.jobs.rlimits)
        axes = sweeps.axes_of(request.sweep, request.each)
        if request.array is not None or axes:
            job.array = self._array(request, axes)
        if why := self._queue.why_never(job):
            raise refusal("CannotStart", f"this job can never start: it {why}")
        self._queue.reservations.pool.require_enforceable(job.gpus, support)
        awaited = {*job.after_any, *job.after_ok, *job.after_fail}
        dependencies = outcomes(self._store, awaited) if awaited else {}
        job.id = str(self._store.jobs.next_number())
        if job.array and request.numbered:
            job.array.numbered = True
            self._store.jobs.skip_numbers(int(job.id) + job.array.tasks - 1)
        record = Record(job, is_waiting=bool(dependencies), awaits_begin=job.begin_at is not None, has_sweep=bool(axes))
        record.wake = AT_ONCE if dependencies or record.awaits_begin else None
        record.held_by_admin = request.hold and call.caller.is_admin
        if dependencies:
            self._store.waits.add(job.id, dependencies, wants_failure=bool(job.after_fail))
        if request.part:
            parts.hold(self._store, record, request.part)
        skips_the_line = self._scheduler.can_skip_the_line(record)
        self._add(record, spec, request, call.caller, starts_at_once=skips_the_line)
        if axes:
            self._store.sweeps.put(job, axes)
        self._room.require(job.uid, by_admin=call.caller.is_admin)
        if skips_the_line:
            self._scheduler.start(record)
        elif request.now or request.part:
            outlook = Outlook(self._store, self._queue)
            if int(job.id) not in outlook.plan.starts:
                why = outlook.reason(record) or "the queue is being sorted; try again"
                raise refusal("CannotStart", f"this job cannot start now: {why}")
            self._scheduler.start(record, plan=outlook.plan)
        return record

    def _array(self, request: m.SubmitRequest, axes: sweeps.Axes) -> m.ArraySummary:
        text, tasks = request.array or "", sweeps.count(axes)
        if axes and not text.partition("%")[0].strip():
            text = f"0-{tasks - 1}{text}"
        if text.startswith("%"):
            raise refusal(
                "InvalidRequest", f"without --sweep or --each, an array needs its indices, as in 0-99{text[:8]}"
            )
        array = arrays.parse(text, max(self._queue.total()["millicpus"] // 1000, 1))
        if axes and any(span[-1] >= tasks for span in arrays.ranges(array.indices)):
            raise refusal("InvalidRequest", f"the values make the tasks 0-{tasks - 1}, and --array names others")
        if axes:
            check_sweep(request, axes)
        return array

    def _add_step(self, request: m.SubmitRequest, call: Call, parent: Record) -> Record | Wait:
        id = parent.job.id
        if parent.kind in ("array", "step"):
            what = "an array" if parent.job.array else "a step"
            raise refusal("InvalidRequest", f"{id} is {what}; name a job or a task")
        if parent.job.state != "running" or parent.suspension or parent.run.exit:
            raise refusal("WrongState", f"job {id} is {parent.job.state}, so it can take no step", id=id)
        job, spec = admit_step(request, call.caller, parent.job)
        if request.share:
            job.share = shares.take(request.share, parent.job, [step.job for step in self._store.jobs.steps(parent)])
            if job.share is None and request.now:
                raise refusal("CannotStart", f"this step cannot start now: the others of job {id} leave too little")
            if job.share is None:
                return Wait(topics.steps_of(id))
        inheritance.inherit(spec, request, call, job.uid, self._config.jobs.rlimits)
        self._queue.require_room(job.uid, {"slots": 1})
        job.id = self._jobs.next_step_id(parent)
        record = Record(job, Run(parent.run.number))
        self._add(record, spec, request, call.caller, starts_at_once=True)
        self._room.require(job.uid, by_admin=call.caller.is_admin)
        self._scheduler.start(record)
        return record

    def _add(
        self, record: Record, spec: Spec, request: m.SubmitRequest, caller: Caller, *, starts_at_once: bool
    ) -> None:
        if request.notify and not self.can_notify(record.job.user):
            problem = f"this node has no way to notify {record.job.user}"
            raise refusal("InvalidRequest", f"{problem}; drop --notify, or have an admin add a URL in [plugins.notify]")
        if not caller.is_admin:
            self._require_within_caps(record)
        # While a handoff could give the job to the first release, a large environment is stored as that expects it.
        shares_env = specs.is_large(spec) and not self._intake.defers_new_features
        record.bars_downgrade = _bars_downgrade(request) or shares_env
        spec.by_user = not caller.is_admin
        self._jobs.add(record, spec, starts_at_once=starts_at_once)

    def _require_within_caps(self, record: Record) -> None:
        job, caps, bookings = record.job, self._config.queue, self._store.bookings
        jobs = job.array.tasks if job.array else 1
        if bookings.unfinished_of(job.uid) + jobs > caps.max_unfinished_per_user:
            message = f"{job.user} would have over {caps.max_unfinished_per_user} unfinished jobs"
            raise refusal("LimitExceeded", f"{message}; see queue.max_unfinished_per_user")
        if bookings.unfinished() + jobs > caps.max_unfinished:
            message = f"the node would have over {caps.max_unfinished} unfinished jobs"
            raise refusal("LimitExceeded", f"{message}; see queue.max_unfinished")
        if job.parent and len(self._store.jobs.member_ids(job.parent)) >= caps.max_steps_per_job:
            message = f"job {job.parent} has {caps.max_steps_per_job} unfinished steps"
            raise refusal("LimitExceeded", f"{message}; see queue.max_steps_per_job")
        most = _STEP_BYTES * max(caps.max_steps_per_job, 512)  # Whatever happens to a job reads all of its steps.
        if job.parent and self._store.jobs.member_bytes(job.parent) > most:
            message = f"the unfinished steps of job {job.parent} have over {format_size(most)} of commands"
            raise refusal("LimitExceeded", f"{message}; see queue.max_steps_per_job")


def _bars_downgrade(request: m.SubmitRequest) -> bool:
    """Whether a release with a lower `READER` would start it wrongly."""
    waits = request.hold or request.after_fail or request.begin_at is not None or request.begin_seconds is not None
    runs_again = request.retries or request.preemptible
    has_values = request.sweep or request.each is not None
    starts_otherwise = request.rlimits or request.script is not None or request.append or request.warn_to != "main"
    fills_in = request.run_env or any(placeholders.has_named(path or "") for path in (request.output, request.error))
    has_places = request.make_folders or request.numbered or request.share
    return bool(waits or runs_again or has_values or starts_otherwise or fills_in or has_places)


def _essence(request: m.SubmitRequest) -> m.SubmitRequest:
    """What a retry must repeat. The rest comes from the shell that it is sent from."""
    essence = msgspec.structs.replace(request, base_env={}, inherit=[])
    if request.attached and request.error == "/dev/stdout":  # This stands for a `2>&1`.
        essence.error = None
    return essence
