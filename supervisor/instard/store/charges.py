"""What each user has in the store and in the logs of finished jobs.

Triggers keep the sums, and so keep them right also when an older release finishes or prunes a job.
"""

from instard.model.job import Record
from instard.store.bodies import encode
from instard.store.bulk import abridge
from instard.store.database import Database
from instard.store.tallies import Tallies

STORED, FINISHED, LOGS = "stored", "stored for finished jobs", "logs of finished jobs"  # Tallies, by uid.
_ROW_BYTES = 1024  # What a job gains as it runs, and its entries in the indexes.
_WAIT_BYTES = 64
_LOG_BYTES = 8192  # A folder and a file take a block each.


def size_of(record: Record, tasks: int) -> int:
    """An estimate of its rows, with those of so many tasks."""
    job = record.job
    own = len(encode(job))
    task = len(encode(abridge(job))) if tasks else 0
    waits = len(job.after_any + job.after_ok + job.after_fail)
    return own + _ROW_BYTES + tasks * (task + _ROW_BYTES // 2) + _WAIT_BYTES * waits


class Charges:
    def __init__(self, database: Database, tallies: Tallies) -> None:
        self._db = database
        self._tallies = tallies

    def add(self, record: Record, spec_bytes: int) -> None:
        job = record.job
        size = size_of(record, job.array.tasks if job.array else 0)
        self._db.write(
            "INSERT INTO charges (job, uid, size, spec) VALUES (?, ?, ?, ?)", job.id, job.uid, size, spec_bytes
        )

    def settle(self, array: Record) -> None:
        """The tasks that were cancelled with it before they started have no rows."""
        assert array.job.array
        tasks = self._db.value("SELECT count(*) FROM jobs WHERE parent = ?", array.job.id)
        self.grow(array.job.id, size_of(array, tasks) - size_of(array, array.job.array.tasks))

    def grow(self, id: str, size: int) -> None:
        """For what a job or an array keeps beside its rows."""
        if size:
            self._db.write("UPDATE charges SET size = max(size + ?, ?) WHERE job = ?", size, _ROW_BYTES, id)

    def add_log(self, record: Record, size: int, now: float) -> None:
        sql = "INSERT OR IGNORE INTO kept_logs (job, uid, size, ended) VALUES (?, ?, ?, ?)"
        self._db.write(sql, record.job.id, record.job.uid, size + _LOG_BYTES, now)

    def drop_log(self, id: str) -> None:
        self._db.write("DELETE FROM kept_logs WHERE job = ?", id)

    def by_user(self, what: str) -> dict[int, int]:
        return {int(uid): int(size) for uid, size in self._tallies.all(what).items()}

    def oldest(self, what: str, uid: int) -> tuple[str, float] | None:
        """The id of that user's first finished job or log that can go by itself, and when it ended."""
        if what == LOGS:
            sql = "SELECT job, ended FROM kept_logs WHERE uid = ? ORDER BY ended LIMIT 1"
        else:
            sql = """SELECT job, ended FROM charges WHERE uid = ? AND ended IS NOT NULL AND instr(job, '.') = 0
                     ORDER BY ended LIMIT 1"""
        return next(iter(self._db.rows(sql, uid)), None)
