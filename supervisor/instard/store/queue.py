"""Who waits for room. Every release writes `queue`, triggers copy that to `line`, and we read `line`.

A job that no longer fits the node at all is parked in a lane of its own, so that no plan has to step over it. The first
release reads such a lane like any other.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from instard.model import arrays
from instard.model.amounts import Amounts
from instard.model.job import Record
from instard.model.line import Entry, entry_of
from instard.store.database import Database
from instard.worker import Alarm

_PARKED = "+"  # Before the name of a lane. It sorts before the digits, and `int` takes it.
_LAST_PARKED = "/"
_SHAPE = "gpus, millicpus, memory, priority"
_LOWEST = -(2**62)


def _waits_alike(before: Record, after: Record) -> bool:
    old, new = before.job, after.job
    is_same_size = old.limits == new.limits and old.time_seconds == new.time_seconds
    return is_same_size and old.priority == new.priority and before.turn == after.turn


class QueueTable:
    def __init__(self, database: Database) -> None:
        self._db = database
        self.alarm = Alarm()  # It rings when a job may be able to start.

    def follow(self, record: Record, before: Record | None = None) -> None:
        """Put a job or an array in the queue, or take it out, as its record says."""
        quota = arrays.quota(record) if record.job.array else int(record.job.state == "queued")
        if quota <= 0 or record.is_deferred or record.is_finished:
            self.leave(record.job.id)
        elif not (record.job.array and before and _waits_alike(before, record) and self._set_quota(record, quota)):
            self.enter(entry_of(record, quota))

    def _set_quota(self, array: Record, quota: int) -> bool:
        """An array changes so with each task, and this leaves the indexes alone. Returns whether it is in the queue."""
        self.alarm.ring()
        return bool(self._db.write("UPDATE queue SET quota = ? WHERE number = ?", quota, array.job.id).rowcount)

    def enter(self, entry: Entry) -> None:
        sql = """REPLACE INTO queue (number, lane, priority, uid, quota, millicpus, memory, gpus)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?)"""
        wanted = (entry.needs[resource] for resource in ("millicpus", "memory", "gpus"))
        self._db.write(sql, entry.number, entry.lane, entry.priority, entry.uid, entry.quota, *wanted)
        sql = "UPDATE line SET seconds = ?, turn = ? WHERE number = ?"
        self._db.write(sql, entry.seconds, entry.turn, entry.number)
        self.alarm.ring()

    def leave(self, id: str) -> None:
        self._db.write("DELETE FROM queue WHERE number = ?", id)
        self.alarm.ring()  # It may have kept others waiting.

    def follow_task(self, task: Record) -> None:
        if arrays.standing(task) == "ready":
            self._db.write("INSERT OR IGNORE INTO ready_tasks (id, parent) VALUES (?, ?)", task.job.id, task.job.parent)
        else:
            self._db.write("DELETE FROM ready_tasks WHERE id = ?", task.job.id)

    def first_ready_task(self, array: str) -> str | None:
        id: str | None = self._db.value("SELECT id FROM ready_tasks WHERE parent = ? ORDER BY seq LIMIT 1", array)
        return id

    def is_empty(self) -> bool:
        return not self._db.value("SELECT 1 FROM queue LIMIT 1")

    def get(self, number: int) -> Entry | None:
        """None also if it is parked."""
        return next(iter(self._select("number = ? AND lane > ?", number, _LAST_PARKED)), None)

    def lanes(self) -> list[str]:
        sql = """WITH RECURSIVE lanes (name) AS (
                     SELECT min(lane) FROM line WHERE lane > ?
                     UNION ALL SELECT (SELECT min(lane) FROM line WHERE lane > name) FROM lanes WHERE name IS NOT NULL
                 ) SELECT name FROM lanes WHERE name IS NOT NULL"""
        return [name for (name,) in self._db.rows(sql, _LAST_PARKED)]

    def in_order(self, lane: str) -> Iterator[Entry]:
        return self._pages("lane = ? ORDER BY priority DESC, turn", [lane])

    def by_shape(self, lane: str, most: Amounts, depth: int) -> Iterator[Iterator[Entry]]:
        """It leaps through the index from one size to the next, however many jobs have each."""
        condition = f"lane = ? AND ({_SHAPE}) >= (?, ?, ?, ?) ORDER BY {_SHAPE}, seconds, turn LIMIT 1"
        start = 0, 0, 0, _LOWEST
        for _ in range(depth):
            head = next(iter(self._select(condition, lane, *start)), None)
            if head is None or head.needs["gpus"] > most["gpus"]:
                return
            gpus, cpus, memory = head.needs["gpus"], head.needs["millicpus"], head.needs["memory"]
            if cpus > most["millicpus"]:
                start = gpus + 1, 0, 0, _LOWEST
            elif memory > most["memory"]:
                start = gpus, cpus + 1, 0, _LOWEST
            else:
                start = gpus, cpus, memory, head.priority + 1
                same = "lane = ? AND gpus = ? AND millicpus = ? AND memory = ? AND priority = ? ORDER BY seconds, turn"
                yield itertools.chain([head], self._pages(same, [lane, gpus, cpus, memory, head.priority], seen=1))

    def _pages(self, condition: str, parameters: Sequence[object], seen: int = 0) -> Iterator[Entry]:
        page = 2
        while entries := self._select(f"{condition} LIMIT ? OFFSET ?", *parameters, page, seen):
            yield from entries
            if len(entries) < page:
                return
            seen, page = seen + page, page * 4

    def _select(self, condition: str, *parameters: object) -> list[Entry]:
        columns = "number, lane, priority, uid, quota, millicpus, memory, gpus, seconds, turn"
        rows = self._db.rows(f"SELECT {columns} FROM line WHERE {condition}", *parameters)
        entries = []
        for number, lane, priority, uid, quota, cpus, memory, gpus, seconds, turn in rows:
            needs = {"millicpus": cpus, "memory": memory, "gpus": gpus, "slots": 1}
            entries.append(Entry(number, lane, priority, uid, quota, needs, seconds or math.inf, turn))
        return entries

    def count_above(self, priority: int) -> int:
        sql = "SELECT count(*) FROM line WHERE lane = ? AND priority > ?"
        return sum(self._db.value(sql, lane, priority) for lane in self.lanes())

    def count_between(self, lanes: Sequence[str], priority: int, first: float, end: float) -> int:
        """Of that priority, from the turn `first` up to `end`."""
        sql = "SELECT count(*) FROM line WHERE lane = ? AND priority = ? AND turn >= ? AND turn < ?"
        return sum(self._db.value(sql, lane, priority, first, end) for lane in lanes)

    def untimed(self, after: int, limit: int) -> tuple[list[int], int | None]:
        """Among so many entries, those that the first release wrote. Also where to go on, or None at the end."""
        rows = self._db.rows("SELECT number, seconds FROM line WHERE number > ? ORDER BY number LIMIT ?", after, limit)
        return [number for number, seconds in rows if seconds is None], rows[-1][0] if len(rows) == limit else None

    def set_seconds(self, number: int, seconds: float) -> None:
        self._db.write("UPDATE line SET seconds = ? WHERE number = ?", seconds, number)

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
