"""Who waits for room, and who waits for other jobs."""

from collections.abc import Iterator

from msgspec import Struct

from instar.messages import Job
from instard.model import arrays
from instard.model.amounts import Amounts, lane, needs
from instard.model.job import Record
from instard.store.database import Database
from instard.worker import Alarm


class Entry(Struct):
    number: int
    lane: str
    priority: int
    uid: int
    quota: int  # How many may start: more than 1 for an array.
    needs: Amounts


class QueueTable:
    def __init__(self, database: Database) -> None:
        self._db = database
        self.alarm = Alarm()  # It rings when a job may be able to start.

    def follow(self, record: Record) -> None:
        """Put a job or an array in the queue, or take it out, as its record says."""
        job = record.job
        quota = arrays.quota(record) if job.array else int(job.state == "queued")
        self.alarm.ring()  # Also when it leaves, as it may have kept others waiting.
        if quota <= 0 or record.is_waiting or record.is_finished:
            self._db.write("DELETE FROM queue WHERE number = ?", int(job.id))
            return
        sql = """REPLACE INTO queue (number, lane, priority, uid, quota, millicpus, memory, gpus)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?)"""
        wanted = needs(job)
        millicpus, memory = wanted["millicpus"], wanted["memory"]
        self._db.write(sql, int(job.id), lane(job), job.priority, job.uid, quota, millicpus, memory, job.gpus)

    def is_empty(self) -> bool:
        return not self._db.value("SELECT 1 FROM queue LIMIT 1")

    def lanes(self) -> list[str]:
        lanes, name = [], ""
        while name := self._db.value("SELECT min(lane) FROM queue WHERE lane > ?", name):
            lanes.append(name)
        return lanes

    def entries(self, lane: str, most: Amounts) -> Iterator[Entry]:
        """In their order, those that need no more than `most`. They are read as they are asked for."""
        sql = """SELECT number, priority, uid, quota, millicpus, memory, gpus FROM queue
                 WHERE lane = ? AND millicpus <= ? AND memory <= ? AND gpus <= ?
                 ORDER BY priority DESC, number LIMIT ? OFFSET ?"""
        seen, page = 0, 2
        while rows := self._db.rows(sql, lane, most["millicpus"], most["memory"], most["gpus"], page, seen):
            for number, priority, uid, quota, millicpus, memory, gpus in rows:
                wanted = {"millicpus": millicpus, "memory": memory, "gpus": gpus, "slots": 1}
                yield Entry(number, lane, priority, uid, quota, wanted)
            if len(rows) < page:
                return
            seen, page = seen + page, page * 4

    def add_wait(self, id: str, dependency: Job) -> None:
        outcome = None if dependency.finished_at is None else dependency.state
        self._db.write("REPLACE INTO waits (id, dependency, outcome) VALUES (?, ?, ?)", id, dependency.id, outcome)

    def waits(self, id: str) -> dict[str, str | None]:
        return dict(self._db.rows("SELECT dependency, outcome FROM waits WHERE id = ?", id))

    def drop_waits(self, id: str) -> None:
        self._db.write("DELETE FROM waits WHERE id = ?", id)

    def end_waits_for(self, job: Job) -> list[str]:
        """Returns the jobs whose wait may be over."""
        ids = self._end_waits("dependency = ?", job.state, job.id)
        if job.array:  # Its tasks that never left the queue have ids in this range.
            which = "outcome IS NULL AND dependency > ? AND dependency < ?"
            ids += self._end_waits(which, "cancelled", f"{job.id}_", f"{job.id}`")
        return ids

    def _end_waits(self, which: str, outcome: str, *parameters: str) -> list[str]:
        ids = [id for (id,) in self._db.rows(f"SELECT id FROM waits WHERE {which}", *parameters)]
        if ids:
            self._db.write(f"UPDATE waits SET outcome = ? WHERE {which}", outcome, *parameters)
        if outcome != "succeeded":
            return ids
        return [id for id in ids if not self._db.value("SELECT 1 FROM waits WHERE id = ? AND outcome IS NULL", id)]
