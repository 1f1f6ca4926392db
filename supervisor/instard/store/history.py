"""Starts and reconfigures, and the config of each generation. A verdict is one transaction here."""

import time

import msgspec

from instar.messages import Attempt, Change
from instard.config.changes import Settings
from instard.config.sources import Sources
from instard.metrics.registry import bucket_of
from instard.store.database import Database
from instard.store.events import EventLog
from instard.store.facts import Facts
from instard.store.keys import RetryKeys
from instard.store.tallies import Tallies

RECONFIGURE_TRIGGERS = ("rpc", "sighup")
DURATION_BUCKETS = (0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 300.0)
PAUSE_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.0)
KEPT = 1000


class History:
    def __init__(self, database: Database, facts: Facts, events: EventLog, tallies: Tallies, keys: RetryKeys) -> None:
        self._db = database
        self._facts = facts
        self._events = events
        self._tallies = tallies
        self._keys = keys

    def generation(self) -> int:
        return self._db.value("SELECT max(number) FROM generations") or 0

    def settings(self) -> Settings:
        stored = self._db.value("SELECT settings FROM generations ORDER BY number DESC LIMIT 1")
        return msgspec.json.decode(stored or b"{}", type=Settings)

    def sources(self, generation: int) -> Sources | None:
        stored = self._db.value("SELECT sources FROM generations WHERE number = ?", generation)
        return stored and msgspec.structs.replace(msgspec.json.decode(stored, type=Sources), stored=True)

    def get(self, id: int) -> Attempt | None:
        return next(iter(self._select("WHERE id = ?", id)), None)

    def latest(self, limit: int, before: int | None = None) -> list[Attempt]:
        return self._select("WHERE id < ? ORDER BY id DESC LIMIT ?", before or 2**62, limit)[::-1]

    def pending(self) -> list[Attempt]:
        return self._select("WHERE pending")

    def _select(self, condition: str, *parameters: object) -> list[Attempt]:
        rows = self._db.rows(f"SELECT body FROM attempts {condition}", *parameters)
        return [msgspec.json.decode(body, type=Attempt) for (body,) in rows]

    def begin(self, user: str, trigger: str) -> Attempt:
        id = (self._db.value("SELECT max(id) FROM attempts") or 0) + 1
        attempt = Attempt(id, time.time(), user, trigger, "pending", self.generation(), [])
        self._save(attempt)
        self._db.write("DELETE FROM attempts WHERE id <= ?", id - KEPT)
        self._keys.forget(key_result(id - KEPT))
        return attempt

    def discard(self, attempt: Attempt) -> None:
        """For a run that found nothing to change."""
        self._db.write("DELETE FROM attempts WHERE id = ?", attempt.id)
        self._keys.forget(key_result(attempt.id))
        self._facts.put("last_reload", (True, time.time()))

    def apply(self, attempt: Attempt, changes: list[Change], settings: Settings, sources: Sources) -> None:
        attempt.verdict, attempt.generation, attempt.changes = "applied", self.generation() + 1, changes
        sql = "INSERT INTO generations (number, settings, sources) VALUES (?, ?, ?)"
        self._db.write(sql, attempt.generation, msgspec.json.encode(settings), msgspec.json.encode(sources))
        self._db.write("DELETE FROM generations WHERE number <= ?", attempt.generation - KEPT)
        if attempt.trigger != "restart":  # That says nothing about the config on disk.
            self._facts.put("last_reload", (True, time.time()))
        self._conclude(attempt, "success")

    def roll_back(self, attempt: Attempt, phase: str, reason: str, message: str) -> None:
        attempt.verdict = "rolled_back"
        attempt.phase, attempt.reason, attempt.message = phase, reason, message
        self._facts.put("last_reload", (False, self.last_reload()[1]))
        self._tallies.add("handoff_failures", f"{phase} {reason}")
        self._conclude(attempt, "rolled_back")

    def last_reload(self) -> tuple[bool, float]:
        """Whether the last load succeeded, and when one last did."""
        return self._facts.get("last_reload", tuple[bool, float], (False, 0.0))

    def _conclude(self, attempt: Attempt, result: str) -> None:
        self._save(attempt)
        self._events.append(attempt)
        if attempt.trigger not in RECONFIGURE_TRIGGERS:
            self._tallies.add("starts", attempt.trigger)
            return
        self._tallies.add("handoffs", f"{result} {attempt.trigger}")
        for name, buckets, seconds in (
            ("handoff_duration", DURATION_BUCKETS, attempt.duration_seconds),
            ("handoff_pause", PAUSE_BUCKETS, attempt.pause_seconds),
        ):
            if seconds is not None:
                self._tallies.add(name, bucket_of(seconds, buckets))
                self._tallies.add(name, "sum", seconds)

    def _save(self, attempt: Attempt) -> None:
        sql = """INSERT INTO attempts (id, pending, body) VALUES (?, ?, ?)
                 ON CONFLICT (id) DO UPDATE SET pending = excluded.pending, body = excluded.body"""
        self._db.write(sql, attempt.id, attempt.verdict == "pending", msgspec.json.encode(attempt))


def key_result(attempt_id: int) -> str:
    return f"reconfigure {attempt_id}"
