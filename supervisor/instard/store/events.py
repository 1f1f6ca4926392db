"""The event log. A cursor is the number of an event, and numbers have no gaps."""

import time

import msgspec

from instar.messages import Attempt, Event, Job, NodeEvent, ServiceEvent
from instard.store import topics
from instard.store.bodies import encode
from instard.store.bulk import ABRIDGED, Bulk, for_an_event
from instard.store.database import Database

KEPT = 100_000
_PRUNE_EVERY = 256
_BATCH_BYTES = 1 << 16
_ABRIDGED = encode(ABRIDGED)


class EventLog:
    def __init__(self, database: Database, bulk: Bulk) -> None:
        self._db = database
        self._bulk = bulk
        self._last = 0  # The cursor of the last event in this transaction.

    def append(self, subject: Job | Attempt | ServiceEvent | NodeEvent) -> None:
        cursor = self._last + 1 if self._last else self._first_of_the_commit()
        self._db.on_rollback(self._forget_last)
        self._last = cursor
        if isinstance(subject, Job):
            uid, event = subject.uid, Event(cursor, "job", time.time(), job=for_an_event(subject))
        elif isinstance(subject, ServiceEvent):
            uid, event = None, Event(cursor, "service", time.time(), service=subject)
        elif isinstance(subject, NodeEvent):
            uid, event = None, Event(cursor, "node", time.time(), node=subject)
        else:
            uid, event = None, Event(cursor, "reconfigure", time.time(), reconfigure=subject)
        self._db.write("INSERT INTO events (cursor, uid, body) VALUES (?, ?, ?)", cursor, uid, encode(event))
        if cursor % _PRUNE_EVERY == 0:
            self._db.write("DELETE FROM events WHERE cursor <= ?", cursor - KEPT)
            self._bulk.drop_remains(cursor - KEPT)

    def _first_of_the_commit(self) -> int:
        self._db.after_commit(self._forget_last)
        self._db.announce(topics.EVENTS)
        return self.latest() + 1

    def _forget_last(self) -> None:
        self._last = 0

    def latest(self) -> int:
        return self._db.value("SELECT max(cursor) FROM events") or 0

    def oldest(self) -> int:
        """The lowest cursor that can still be read on from."""
        return (self._db.value("SELECT min(cursor) FROM events") or 1) - 1

    def after(self, cursor: int, limit: int, uid: int | None = None) -> list[tuple[int, bytes | None]]:
        """The cursor and the JSON of the next few. With `uid`, there is no JSON for what is not that user's."""
        sql = """SELECT cursor, CASE WHEN ?1 IS NULL OR uid = ?1 THEN body END FROM events
                 WHERE cursor > ?2 ORDER BY cursor LIMIT ?3"""
        events, size = [], 0
        for number, stored in self._db.rows(sql, uid, cursor, limit):
            body = self._whole(stored) if stored and _ABRIDGED in stored else stored
            events.append((number, body))
            size += len(body or b"")
            if size > _BATCH_BYTES:
                break
        return events

    def _whole(self, body: bytes) -> bytes | None:
        try:
            event = msgspec.json.decode(body, type=Event)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        return encode(event) if event.job and self._bulk.restore(event.job) else body
