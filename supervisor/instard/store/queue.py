"""Who waits for room.

A job that no longer fits the node at all is parked in a lane of its own, so that no plan has to step over it. The first
release reads such a lane like any other.
"""

from collections.abc import Callable, Iterator

from msgspec import Struct

from instard.model import arrays
from instard.model.amounts import Amounts, lane, needs
from instard.model.job import Record
from instard.store.database import Database
from instard.worker import Alarm

_PARKED = "+"  # Before the name of a lane. It sorts before the digits, and `int` takes it.
_LAST_PARKED = "/"


class Entry(Struct):
    number: int
    lane: str
    priority: int
    uid: int
    quota: int  # How many may start: more than 1 for an array.
    needs: Amounts

    def fits(self, most: Amounts) -> bool:
        return all(amount <= most[resource] for resource, amount in self.needs.items())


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
            self.leave(job.id)
            return
        sql = """REPLACE INTO queue (number, lane, priority, uid, quota, millicpus, memory, gpus)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?)"""
        wanted = needs(job)
        millicpus, memory = wanted["millicpus"], wanted["memory"]
        self._db.write(sql, int(job.id), lane(job), job.priority, job.uid, quota, millicpus, memory, job.gpus)

    def leave(self, id: str) -> None:
        self._db.write("DELETE FROM queue WHERE number = ?", id)
        self.alarm.ring()

    def is_empty(self) -> bool:
        return not self._db.value("SELECT 1 FROM queue LIMIT 1")

    def lanes(self) -> list[str]:
        lanes, name = [], _LAST_PARKED
        while name := self._db.value("SELECT min(lane) FROM queue WHERE lane > ?", name):
            lanes.append(name)
        return lanes

    def entries(self, lane: str) -> Iterator[Entry]:
        """In their order. They are read as they are asked for."""
        seen, page = 0, 2
        while entries := self._select("lane = ? ORDER BY priority DESC, number LIMIT ? OFFSET ?", lane, page, seen):
            yield from entries
            if len(entries) < page:
                return
            seen, page = seen + page, page * 4

    def _select(self, condition: str, *parameters: object) -> list[Entry]:
        sql = f"SELECT number, lane, priority, uid, quota, millicpus, memory, gpus FROM queue WHERE {condition}"
        return [
            Entry(number, lane, priority, uid, quota, {"millicpus": cpus, "memory": memory, "gpus": gpus, "slots": 1})
            for number, lane, priority, uid, quota, cpus, memory, gpus in self._db.rows(sql, *parameters)
        ]

    def park(self, entry: Entry) -> None:
        self._db.write("UPDATE queue SET lane = ? WHERE number = ?", _PARKED + entry.lane, entry.number)

    def any_parked(self) -> bool:
        return bool(self._db.value("SELECT 1 FROM queue WHERE lane < ? LIMIT 1", _LAST_PARKED))

    def unpark(self, after: int, limit: int, most_for: Callable[[str], Amounts]) -> int | None:
        """Looks at so many entries, and lets back those that fit. Returns where to go on, or None at the end."""
        entries = self._select("number > ? ORDER BY number LIMIT ?", after, limit)
        for entry in entries:
            lane = entry.lane.removeprefix(_PARKED)
            if lane != entry.lane and entry.fits(most_for(lane)):
                self._db.write("UPDATE queue SET lane = ? WHERE number = ?", lane, entry.number)
        return entries[-1].number if len(entries) == limit else None
