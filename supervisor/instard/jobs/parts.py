"""This node's part of a job on several nodes. Submit books it and holds it, and Release lets it start."""

import time
from collections.abc import Callable

from instar import messages as m
from instard.errors import refusal
from instard.jobs.lifecycle import Lifecycle
from instard.jobs.queries import find, find_own
from instard.jobs.record import Record
from instard.jobs.table import JobTable, state_topic
from instard.rpc.calls import Call, Wait
from instard.store.database import Database


class JobParts:
    def __init__(self, database: Database, table: JobTable, lifecycle: Lifecycle, poke: Callable[[], None]) -> None:
        self._db = database
        self._table = table
        self._lifecycle = lifecycle
        self._poke = poke

    def named(self, name: str, uid: int) -> str | None:
        """The caller's own latest, or else anyone's."""
        sql = "SELECT id FROM parts WHERE name = ? ORDER BY uid = ? DESC, rowid DESC LIMIT 1"
        id: str | None = self._db.value(sql, name, uid)
        return id

    def add(self, record: Record, part: m.Part) -> None:
        job = record.job
        earlier = self._table.get(self.named(job.name, job.uid) or "")
        if earlier and earlier.job.uid == job.uid and not earlier.is_finished:
            raise refusal("CannotStart", f"job {earlier.job.id} is called {job.name} already; choose another --name")
        if self._db.value("SELECT 1 FROM services WHERE name = ?", job.name):
            raise refusal("CannotStart", f"{job.name} is the name of a service; choose another --name")
        self._db.write("REPLACE INTO parts VALUES (?, ?, ?)", job.name, job.uid, job.id)
        job.nodes, record.hold_until = part.nodes, time.monotonic() + part.hold_seconds

    def when_held(self, id: str) -> m.Submitted | Wait:
        record = find(self._table, id)
        if not record.launched and (record.stop or record.exit or record.is_finished):
            return _when_ended(record)
        return Wait(state_topic(id)) if record.chain and not record.launched else m.Submitted(id)

    def release(self, call: Call, request: m.ReleaseRequest) -> m.JobReply | Wait:
        record, id = find_own(self._table, call.caller, request.id, "release"), request.id
        if record.job.nodes is None or record.job.rank not in (None, request.rank):
            raise refusal("WrongState", f"job {id} is not a part that is held", id=id)
        if record.failure or (not record.launched and (record.stop or record.exit)):
            return _when_ended(record)
        if record.job.rank is None:
            with self._db.transaction():
                record.job.rank = request.rank
                self._lifecycle.release(record)
            self._poke()
        return Wait(state_topic(id)) if record.job.state == "starting" else m.JobReply(record.job)


def _when_ended(record: Record) -> Wait:
    if record.is_finished:
        raise refusal("CannotStart", f"job {record.job.id} {record.job.state}: {record.job.reason}")
    return Wait(state_topic(record.job.id))
