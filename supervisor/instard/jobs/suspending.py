"""The methods Suspend, Resume and VoteResume. They record a wish, and wait until the freezer has acted.

An array is held, so that it starts no task, and the wish goes to each task that has started.
"""

import os
import time
from collections.abc import Callable

from instar import messages as m
from instard.config.model import Jobs
from instard.errors import refusal
from instard.jobs.freezer import Freezer, credit
from instard.jobs.queries import find, find_own
from instard.jobs.record import NOW, Ballot, Record, Suspension
from instard.jobs.table import JobTable, state_topic
from instard.rpc.access import Caller
from instard.rpc.calls import Call, Wait
from instard.store.database import Database

_MAX_CALLERS = 64  # Of one ballot.


class Suspending:
    def __init__(
        self, config: Jobs, database: Database, table: JobTable, freezer: Freezer, poke: Callable[[], None]
    ) -> None:
        self._config = config
        self._db = database
        self._table = table
        self._freezer = freezer
        self._poke = poke

    def _find(self, call: Call, id: str, action: str) -> Record:
        record = find_own(self._table, call.caller, id, action)
        if record.kind == "step":
            raise refusal("WrongState", f"{id} is a step; {action} its job, {record.job.parent}", id=id)
        return record

    def _targets(self, record: Record) -> list[Record]:
        if record.job.array:
            return [task for task in self._table.members(record.job.id) if not task.stop and not task.exit]
        return [record]

    def suspend(self, call: Call, request: m.JobRequest) -> m.Suspended | Wait:
        record, progress = self._find(call, request.id, "suspend"), call.progress
        if "todo" not in progress:
            if (
                record.is_finished
                or record.stop
                or record.exit
                or (record.job.state == "queued" and not record.job.array)
            ):
                hint = "; `instar cancel --grace 0` ends it at once" * (record.job.state == "stopping")
                raise refusal("WrongState", f"job {request.id} is {record.job.state}, not running{hint}", id=request.id)
            with self._db.transaction():
                targets = self._targets(record)
                for each in (record, *targets) if record.job.array else targets:
                    self._hold(each, call.caller)
            self._poke()
            progress.update(todo=[(each.job.id, each.suspensions) for each in targets], processes=0)
        while progress["todo"]:
            id, before = progress["todo"][-1]
            target = find(self._table, id)
            if target.suspension and target.suspension.frozen is None:
                return Wait(state_topic(id))
            has_ended = target.stop or target.exit
            if not target.suspension and target.suspensions == before and not (has_ended and record.job.array):
                why = "it is ending" if has_ended else target.freeze_failure or "it was resumed meanwhile"
                raise refusal("WrongState", f"job {id} was not suspended: {why}", id=id)
            progress["processes"] += target.job.processes or 0
            progress["todo"].pop()
        return m.Suspended(find(self._table, request.id).job, progress["processes"])

    def _hold(self, record: Record, caller: Caller) -> None:
        now, held = time.monotonic(), record.suspension
        if held is None:
            left = max(self._config.max_suspend - record.self_suspended, 0)
            allowance = None if caller.is_admin or left == float("inf") else left
            record.suspension, record.freeze_failure = Suspension(caller.name, caller.is_admin, allowance, now), None
        elif caller.is_admin:  # Nobody can undo it by a vote that is already cast or under way.
            credit(record, now)
            held.user, held.by_admin, held.allowance, held.votes = caller.name, True, None, {}
            if held.ballot:
                held.ballot.rejection = f"{caller.name} has suspended it meanwhile"
            if held.frozen is not None:
                self._freezer.show(record, now)
        elif not held.by_admin:
            held.votes = {}
        if held and held.thawing:  # It may be running already, so it must be frozen anew.
            credit(record, now)
            held.thawing, held.frozen, held.asked = False, None, now
        record.wake = NOW
        self._table.save(record)

    def resume(self, call: Call, request: m.ResumeRequest) -> m.JobReply | Wait:
        if request.force:
            call.caller.require_admin("resume a job by force")
        return self._ask(call, request, thaw=True) or m.JobReply(find(self._table, request.id).job)

    def vote(self, call: Call, request: m.VoteRequest) -> m.Vote | Wait:
        waiting = self._ask(call, m.ResumeRequest(request.id, key=request.key), thaw=False)
        return waiting or m.Vote(call.progress["key"], self._config.vote_ttl)

    def _ask(self, call: Call, request: m.ResumeRequest, *, thaw: bool) -> Wait | None:
        record, progress = self._find(call, request.id, "resume"), call.progress
        key = progress.setdefault("key", request.key or os.urandom(12).hex())
        if "todo" not in progress:
            targets = self._targets(record)
            is_done = thaw and record.job.state in ("starting", "running")
            if not (record.job.array or record.suspension or _ballot(record, key, thaw) or is_done):
                raise refusal("WrongState", f"job {request.id} is {record.job.state}, not suspended", id=request.id)
            with self._db.transaction():
                for each in (record, *targets):
                    if each.suspension and each.suspension.by_admin and not call.caller.is_admin:
                        call.caller.require_admin(f"resume job {each.job.id}, which {each.suspension.user} suspended")
                for each in targets:
                    self._wish(each, call.caller, request, key, thaw=thaw)
                if thaw and record.job.array and record.suspension:
                    record.suspension.thawing = True  # It starts tasks again once none is suspended.
                    self._table.save(record)
            self._poke()
            progress.update(todo=[each.job.id for each in targets], rejections=[])
        while progress["todo"]:
            target = find(self._table, progress["todo"][-1])
            held, closed = target.suspension, _ballot(target, key, thaw)
            if held and (held.thawing or (held.ballot and key in held.ballot.keys)):
                return Wait(state_topic(target.job.id))
            if closed and closed.rejection:
                progress["rejections"].append((target.job.id, closed.rejection))
            elif held and not closed:
                progress["rejections"].append((target.job.id, "it was suspended again meanwhile"))
            progress["todo"].pop()
        if rejections := progress["rejections"]:
            (id, why), others = rejections[-1], f" (and {len(rejections) - 1} more tasks)" * (len(rejections) > 1)
            raise refusal("Rejected", f"job {id}{others} was not resumed: {why}", id=id)
        return None

    def _wish(self, record: Record, caller: Caller, request: m.ResumeRequest, key: str, *, thaw: bool) -> None:
        held, id = record.suspension, record.job.id
        if held is None or held.thawing or _ballot(record, key, thaw):
            return  # It runs, or this is a retry.
        if request.vote is not None and held.votes.get(request.vote, 0) < time.monotonic():
            raise refusal("VoteExpired", f"that vote for job {id} has expired or is void; vote again", id=id)
        if request.force or request.vote is not None:
            held.thawing = True
        else:
            ballot = held.ballot = held.ballot or Ballot([])
            if len(ballot.keys) >= _MAX_CALLERS:
                raise refusal("LimitExceeded", f"{_MAX_CALLERS} calls already wait to resume job {id}")
            ballot.keys, ballot.thaw = [*{*ballot.keys, key}], ballot.thaw or thaw
        record.wake = NOW
        self._table.save(record)


def _ballot(record: Record, key: str, thaw: bool) -> Ballot | None:
    return next((each for each in reversed(record.ballots) if key in each.keys and (each.thaw or not thaw)), None)
