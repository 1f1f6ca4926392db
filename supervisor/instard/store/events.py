"""The event log. A cursor is the number of an event, and numbers have no gaps."""

import time

import msgspec

from instar.messages import Attempt, Event, Job
from instard.store import topics
from instard.store.database import Database

KEPT = 100_000
_PRUNE_EVERY = 256


class EventLog:
    def __init__(self, database: Database) -> None:
        self._db = database

    def append(self, subject: Job | Attempt) -> None:
        cursor = self.latest() + 1
        if isinstance(subject, Job):
            uid, event = subject.uid, Event(cursor, "job", time.time(), job=subject)
        else:
            uid, event = None, Event(cursor, "reconfigure", time.time(), reconfigure=subject)
        self._db.write(
            "INSERT INTO events (cursor, uid, body) VALUES (?, ?, ?)", cursor, uid, msgspec.json.encode(event)
        )
        if cursor % _PRUNE_EVERY == 0:
            self._db.write("DELETE FROM events WHERE cursor <= ?", cursor - KEPT)
        self._db.announce(topics.EVENTS)

    def latest(self) -> int:
        return self._db.value("SELECT max(cursor) FROM events") or 0

    def oldest(self) -> int:
        """The lowest cursor that can still be read on from."""
        return (self._db.value("SELECT min(cursor) FROM events") or 1) - 1

    def after(self, cursor: int, limit: int) -> list[tuple[int, int | None, bytes]]:
        """Cursor, owner (None for admins only) and JSON."""
        sql = "SELECT cursor, uid, body FROM events WHERE cursor > ? ORDER BY cursor LIMIT ?"
        return self._db.rows(sql, cursor, limit)
