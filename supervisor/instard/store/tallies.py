"""Numbers that change in the same transaction as what they count, and so survive a crash exactly.

A turn changes the same few many times, so the changes are summed up in memory and written just before the commit.
"""

import functools

from instard.store.database import Database

Changes = list[tuple[str, str, float]]  # Each is a name, a label and an amount.


class Tallies:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._unwritten: dict[tuple[str, str], float] = {}
        database.before_commit = self.write

    def add(self, name: str, label: str, amount: float = 1) -> None:
        self.add_all([(name, label, amount)])

    def add_all(self, changes: Changes) -> None:
        if changes:
            self._db.on_rollback(functools.partial(self._restore, self._unwritten))
            unwritten = self._unwritten = self._unwritten.copy()
            for name, label, amount in changes:
                unwritten[name, label] = unwritten.get((name, label), 0) + amount

    def _restore(self, unwritten: dict[tuple[str, str], float]) -> None:
        self._unwritten = unwritten

    def write(self) -> None:
        if not self._unwritten:
            return
        self._db.on_rollback(functools.partial(self._restore, self._unwritten))
        changes = [(*key, amount) for key, amount in self._unwritten.items() if amount]
        self._unwritten = {}
        sql = """INSERT INTO tallies (name, label, value) VALUES (?, ?, ?)
                 ON CONFLICT (name, label) DO UPDATE SET value = value + excluded.value"""
        self._db.write_each(sql, changes)

    def get(self, name: str, label: str) -> float:
        stored: float = self._db.value("SELECT value FROM tallies WHERE name = ? AND label = ?", name, label) or 0
        return stored + self._visible().get((name, label), 0)

    def all(self, name: str) -> dict[str, float]:
        values = dict(self._db.rows("SELECT label, value FROM tallies WHERE name = ?", name))
        for (its_name, label), amount in self._visible().items():
            if its_name == name:
                values[label] = values.get(label, 0) + amount
        return values

    def _visible(self) -> dict[tuple[str, str], float]:
        return {} if self._db.is_reading_aside else self._unwritten
