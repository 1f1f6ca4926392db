"""Numbers that change in the same transaction as what they count, and so survive a crash exactly."""

from instard.store.database import Database


class Tallies:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, name: str, label: str, amount: float = 1) -> None:
        self.add_all([(name, label, amount)])

    def add_all(self, amounts: list[tuple[str, str, float]]) -> None:
        """Each is a name, a label and an amount. One statement costs much less than several."""
        if amounts:
            rows = ", ".join(["(?, ?, ?)"] * len(amounts))
            sql = f"""INSERT INTO tallies (name, label, value) VALUES {rows}
                      ON CONFLICT (name, label) DO UPDATE SET value = value + excluded.value"""
            self._db.write(sql, *(value for row in amounts for value in row))

    def get(self, name: str, label: str) -> float:
        return self._db.value("SELECT value FROM tallies WHERE name = ? AND label = ?", name, label) or 0

    def all(self, name: str) -> dict[str, float]:
        return dict(self._db.rows("SELECT label, value FROM tallies WHERE name = ?", name))
