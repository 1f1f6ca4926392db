"""The methods Hold, Unhold and Requeue."""

from instar import messages as m
from instard.api import tasks
from instard.api.control import grace_for
from instard.api.intake import HANDOFF_OVER, Intake
from instard.api.lookup import find, find_own
from instard.config import model
from instard.errors import refusal
from instard.jobs.changes import Jobs
from instard.model import outcome, stopping
from instard.model.events import Hold, Requeue, Unhold
from instard.model.job import Record
from instard.rpc.calls import Call, More, Wait
from instard.runner import clock
from instard.scheduler.queue import Queue
from instard.store import Store, topics


class Queueing:
    def __init__(self, config: model.Jobs, store: Store, jobs: Jobs, queue: Queue, intake: Intake) -> None:
        self._config = config
        self._store = store
        self._jobs = jobs
        self._queue = queue
        self._intake = intake

    def _find(self, call: Call, id: str, action: str) -> Record:
        record = find_own(self._store, call.caller, id, action)
        job = record.job
        if record.kind in ("step", "instance") or job.nodes:
            what = {"step": "a step", "instance": "part of a service"}.get(record.kind, "a job that started at once")
            raise refusal("InvalidRequest", f"{id} is {what}, and has no place in the queue")
        if record.is_finished:
            hint = f"; `instar rerun {id}` submits it anew" if action == "requeue" else ""
            raise refusal("WrongState", f"job {id} has ended as {job.state}{hint}", id=id)
        return record

    def hold(self, call: Call, request: m.JobRequest) -> m.JobReply | Wait:
        record, id = self._find(call, request.id, "hold"), request.id
        if record.job.state != "queued" and not record.job.array:
            message = f"job {id} is {record.job.state}; use `instar suspend`, or `instar requeue --hold`"
            raise refusal("WrongState", message, id=id)
        if self._intake.defers_new_features:
            return Wait(HANDOFF_OVER)
        self._jobs.apply(record, Hold(call.caller.name, call.caller.is_admin))
        return m.JobReply(record.job)

    def unhold(self, call: Call, request: m.JobRequest) -> m.JobReply | More | Wait:
        """A job that is not held is no error, so that the call can be sent again."""
        record = find_own(self._store, call.caller, request.id, "unhold")
        job = record.job

        def lift(target: Record) -> None:
            if target.held_by_admin:
                call.caller.require_admin(f"unhold job {target.job.id}, which {target.job.held_by} holds")
            if target.job.held_by is not None:
                self._jobs.apply(target, Unhold())

        if not tasks.has_begun(call):
            array = self._store.jobs.get(job.parent) if job.parent and job.state == "queued" else None
            if job.held_by is None and array and array.job.held_by is not None:
                raise refusal("WrongState", f"task {job.id} is held with its array; unhold {job.parent}", id=job.id)
            lift(record)
            if job.held_by is not None:  # It is on its way back to the queue.
                return Wait(topics.state_of(job.id))
            members = self._store.jobs.member_ids(job.id) if record.deferred_tasks else []
            tasks.begin(call, sorted(members, key=lambda id: (len(id), id)))
        return tasks.go_on(self._store, call, lift) or m.JobReply(find(self._store, job.id).job)

    def requeue(self, call: Call, request: m.RequeueRequest) -> m.JobReply | More | Wait:
        store, uid, id = self._store, call.caller.uid, request.id
        if not tasks.has_begun(call) and store.keys.find(uid, "Requeue", request.key, request):
            return m.JobReply(find(store, id).job)
        if self._intake.defers_new_features:
            return Wait(HANDOFF_OVER)
        if not tasks.has_begun(call):
            record = self._find(call, id, "requeue")
            self._require_another_run(record)
            if request.hold and (record.job.array or record.job.state == "queued"):
                self._jobs.apply(record, Hold(call.caller.name, call.caller.is_admin))
            if request.key:
                store.keys.make_room(uid, "Requeue")
                store.keys.record(uid, "Requeue", request.key, request, id)
            tasks.begin(call, store.jobs.target_ids(record))

        def send_back(target: Record) -> None:
            if target.suspension and target.suspension.by_admin:
                call.caller.require_admin(f"requeue job {target.job.id}, which {target.suspension.user} suspended")
            grace = grace_for(call.caller, target, request.grace_seconds, self._config)
            hold = Hold(call.caller.name, call.caller.is_admin) if request.hold and target.job.id == id else None
            wish = Requeue(f"requeued by {call.caller.name}", grace, self._queue.last_turn(), hold)
            self._jobs.apply(target, wish, ticks=target.job.id == id)

        return tasks.go_on(store, call, send_back) or m.JobReply(find(store, id).job)

    def _require_another_run(self, record: Record) -> None:
        id = record.job.id
        if stopping.is_cancelled(record):
            raise refusal("WrongState", f"job {id} is being cancelled; once it has ended, use `instar rerun`", id=id)
        if record.run.epilog_begun and not outcome.cause_of_next_run(record, clock.boot()):
            raise refusal("WrongState", f"job {id} runs its last epilog; once it has ended, use `instar rerun`", id=id)
        if record.job.labels.get("salvaged"):
            raise refusal(
                "WrongState", f"job {id} was found after the store was lost, so its command is unknown", id=id
            )
        spec = self._store.specs.get(record)
        if spec.stdin or spec.terminal:
            raise refusal("InvalidRequest", f"job {id} reads its input from a client, which a later run would lack")
