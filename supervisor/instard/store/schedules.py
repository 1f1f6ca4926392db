"""The timetable of each schedule."""

import logging

import msgspec

from instard.model.timetable import Timetable
from instard.store.bodies import encode
from instard.store.database import Database

log = logging.getLogger(__name__)


class ScheduleTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def get(self, name: str) -> Timetable | None:
        body = self._db.value("SELECT body FROM schedules WHERE name = ?", name)
        try:
            return None if body is None else msgspec.json.decode(body, type=Timetable)
        except (TypeError, ValueError) as error:
            log.error("the timetable of schedule %s is bad, so it begins anew: %s", name, error)
            return None

    def names(self) -> list[str]:
        return [name for (name,) in self._db.rows("SELECT name FROM schedules")]

    def save(self, table: Timetable) -> None:
        self._db.write("REPLACE INTO schedules (name, body) VALUES (?, ?)", table.name, encode(table))

    def delete(self, name: str) -> None:
        self._db.write("DELETE FROM schedules WHERE name = ?", name)
