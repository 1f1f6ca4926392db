"""The rows of bad records, and working out again all that follows from the records."""

import msgspec

from instar.messages import Event, Job
from instard.store.database import Database


class Repairs:
    def __init__(self, database: Database) -> None:
        self._db = database

    def set_aside(self, id: str, why: str) -> bool:
        """Keeps a copy of its row. Returns whether this is the first time."""
        sql = "INSERT OR IGNORE INTO bad_records (job, why, body) SELECT id, ?, body FROM jobs WHERE id = ?"
        return bool(self._db.write(sql, why, id).rowcount)

    def bad_records(self, limit: int) -> list[tuple[str, str]]:
        return self._db.rows("SELECT job, why FROM bad_records LIMIT ?", limit)

    def outline(self, id: str) -> tuple[str, str | None, str, int] | None:
        """What the columns say of it: its kind, parent, state and uid."""
        sql = """SELECT kind, parent, state, ifnull((SELECT uid FROM charges WHERE job IN (id, parent)), 0)
                 FROM jobs WHERE id = ?"""
        return next(iter(self._db.rows(sql, id)), None)

    def last_announced(self, id: str) -> Job | None:
        sql = "SELECT body FROM events WHERE instr(body, ?) ORDER BY cursor DESC"
        with self._db.scan(sql, b'"job":{"id":%s,' % msgspec.json.encode(id)) as rows:
            for (body,) in rows:
                try:
                    return msgspec.json.decode(body, type=Event).job
                except (msgspec.DecodeError, UnicodeDecodeError):
                    continue
        return None

    def unfinished_ids(self) -> list[str]:
        return [id for (id,) in self._db.rows("SELECT id FROM jobs WHERE finished_at IS NULL ORDER BY seq")]

    def finished_arrays(self) -> list[str]:
        return [id for (id,) in self._db.rows("SELECT id FROM jobs WHERE kind = 'array' AND finished_at IS NOT NULL")]

    def task_counts(self, array: str) -> dict[str, int]:
        return dict(self._db.rows("SELECT state, count(*) FROM jobs WHERE parent = ? GROUP BY state", array))

    def start_sums_anew(self) -> None:
        """Leaves those of the finished jobs that are no arrays or tasks. The caller adds the others."""
        for sql in (
            """DELETE FROM tallies WHERE name IN ('jobs', 'unfinished', 'booked', 'trees', 'kept', 'bar a downgrade')
               OR name GLOB 'booked by *' OR name = 'logs of finished jobs'""",
            "DELETE FROM gpus",
            "DELETE FROM queue",
            "DELETE FROM line",
            "DELETE FROM ready_tasks",
            "DELETE FROM sweeps WHERE job NOT IN (SELECT id FROM jobs)",
            "DELETE FROM recipes WHERE job NOT IN (SELECT id FROM jobs)",
            "DELETE FROM specs WHERE id NOT IN (SELECT id FROM jobs)",
            "DELETE FROM environment_users WHERE id NOT IN (SELECT id FROM jobs)",
            "DELETE FROM runs WHERE job NOT IN (SELECT id FROM jobs)",
            "DELETE FROM charges WHERE job NOT IN (SELECT id FROM jobs)",
            "DELETE FROM tallies WHERE name GLOB 'stored*'",
            """INSERT INTO tallies (name, label, value)
               SELECT 'jobs', state, count(*) FROM jobs WHERE finished_at IS NOT NULL AND kind NOT IN ('array', 'task')
                   GROUP BY state
               UNION ALL SELECT 'kept', '', count(*) FROM jobs WHERE finished_at IS NOT NULL AND parent IS NULL
               UNION ALL SELECT 'stored', uid, sum(size + spec) FROM charges GROUP BY uid
               UNION ALL SELECT 'stored for finished jobs', uid, sum(size) FROM charges WHERE ended GROUP BY uid
               UNION ALL SELECT 'logs of finished jobs', uid, sum(size) FROM kept_logs GROUP BY uid""",
            "REPLACE INTO facts (name, value) VALUES ('oldest_reader', CAST('1' AS BLOB))",
        ):
            self._db.write(sql)

    def end_waits_for_the_lost(self) -> None:
        sql = """UPDATE waits SET outcome = 'lost' WHERE outcome IS NULL
                 AND CAST(CAST(dependency AS INTEGER) AS TEXT) NOT IN (SELECT id FROM jobs)"""
        self._db.write(sql)

    def highest_number(self) -> int:
        return int(self._db.value("SELECT max(CAST(id AS INTEGER)) FROM jobs") or 0)
