"""Single values by name, as JSON."""

from typing import TypeVar

import msgspec

from instard.store.database import Database

T = TypeVar("T")


class Facts:
    def __init__(self, database: Database) -> None:
        self._db = database

    def get(self, name: str, kind: type[T], default: T) -> T:
        stored = self._db.value("SELECT value FROM facts WHERE name = ?", name)
        return default if stored is None else msgspec.json.decode(stored, type=kind)

    def put(self, name: str, value: object) -> None:
        sql = "INSERT INTO facts (name, value) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
        self._db.write(sql, name, msgspec.json.encode(value))

    def delete(self, name: str) -> None:
        self._db.write("DELETE FROM facts WHERE name = ?", name)
