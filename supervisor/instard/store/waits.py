"""Who waits for other jobs.

A million waits can end at once. So an end tells a batch of them, and leaves a row in `endings` if there are more.
"""

from instar.messages import Job
from instard.store.database import Database
from instard.store.jobs import JobTable

_BATCH = 250
_Position = tuple[str, str]  # A dependency, and a job that waits for it.


class Waits:
    def __init__(self, database: Database, jobs: JobTable) -> None:
        self._db = database
        self._jobs = jobs
        self.may_have_endings = True  # This spares most turns a query.

    def add(self, id: str, outcomes: dict[str, str | None], *, wants_failure: bool = False) -> None:
        if wants_failure:
            self._db.write("INSERT INTO waits_for_failure (id) VALUES (?)", id)
        rows = [(id, dependency, outcome) for dependency, outcome in sorted(outcomes.items())]
        self._db.write_each("REPLACE INTO waits (id, dependency, outcome) VALUES (?, ?, ?)", rows)

    def of(self, id: str) -> dict[str, str | None]:
        return dict(self._db.rows("SELECT dependency, outcome FROM waits WHERE id = ?", id))

    def unmet(self, id: str, limit: int) -> list[str]:
        sql = "SELECT dependency FROM waits WHERE id = ? AND outcome IS NULL LIMIT ?"
        return [dependency for (dependency,) in self._db.rows(sql, id, limit)]

    def drop(self, id: str) -> None:
        self._db.write("DELETE FROM waits WHERE id = ?", id)
        self._db.write("DELETE FROM waits_for_failure WHERE id = ?", id)

    def _wants_failure(self, id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM waits_for_failure WHERE id = ?", id))

    def end(self, job: Job) -> None:
        if reached := self._tell((job.id, ""), job.id, job.state, 0):
            self._leave(reached, job.id, job.state)
        # Its tasks that never left the queue have ids in this range. It comes after the endings of those that did.
        if job.array and self._next((f"{job.id}_", ""), f"{job.id}`", 1):
            self._leave((f"{job.id}_", ""), f"{job.id}`", "cancelled")

    def _leave(self, after: _Position, last: str, outcome: str) -> None:
        self._db.write("INSERT INTO endings (first, told, last, outcome) VALUES (?, ?, ?, ?)", *after, last, outcome)
        self.may_have_endings = True
        self._jobs.alarm.ring()

    def tell_more(self) -> None:
        rows = self._db.rows("SELECT seq, first, told, last, outcome FROM endings ORDER BY seq LIMIT 1")
        self.may_have_endings = bool(rows)
        for seq, first, told, last, outcome in rows:
            if reached := self._tell((first, told), last, outcome, _BATCH):
                self._db.write("UPDATE endings SET first = ?, told = ? WHERE seq = ?", *reached, seq)
            else:
                self._db.write("DELETE FROM endings WHERE seq = ?", seq)
            self._jobs.alarm.ring()

    def _next(self, after: _Position, last: str, limit: int) -> list[_Position]:
        sql = """SELECT dependency, id FROM waits WHERE (dependency, id) > (?, ?) AND dependency <= ?
                 ORDER BY dependency, id LIMIT ?"""
        return self._db.rows(sql, *after, last, limit)

    def _tell(self, after: _Position, last: str, outcome: str, behind: int) -> _Position | None:
        """Wakes those whose wait may be over. Returns how far it has come, if there may be more to tell."""
        waits = self._next(after, last, _BATCH)
        if waits:
            sql = "UPDATE waits SET outcome = ? WHERE dependency = ? AND id = ? AND outcome IS NULL"
            self._db.write_each(sql, [(outcome, *wait) for wait in waits])
        for position, id in enumerate(sorted({id for _, id in waits}, key=int), behind + 1):
            if outcome != "succeeded" or not self.unmet(id, 1) or self._wants_failure(id):
                self._jobs.wake(id, position)
        return waits[-1] if len(waits) == _BATCH else None
