"""What each run has used. It outlives the job's record."""

from typing import Any, Literal

from instard.model.job import Record
from instard.store.database import Database


class Ledger:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, ended: Record) -> None:
        job, run, usage = ended.job, ended.run, ended.job.usage
        row = {
            "finished_at": job.finished_at,
            "uid": job.uid,
            "user": job.user,
            "name": job.name,
            "state": job.state,
            "wall_seconds": ended.wall_seconds,
            "cpu_seconds": usage.cpu_seconds,
            "peak_memory_bytes": usage.peak_memory_bytes,
            "read_bytes": usage.read_bytes,
            "write_bytes": usage.write_bytes,
            "oom_kills": usage.oom_kills,
        }
        self._db.write(f"INSERT INTO ledger ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values())
        if run.gpu_keys:
            sql = "REPLACE INTO ledger_gpus (finished_at, uid, gpus) VALUES (?, ?, ?)"
            self._db.write(sql, job.finished_at, job.uid, len(run.gpu_keys))

    def span(self) -> tuple[int, int]:
        """The numbers of the first and the last row."""
        first = self._db.value("SELECT min(rowid) FROM ledger")
        last = self._db.value("SELECT max(rowid) FROM ledger")
        return first or 0, last or 0

    def sums(self, by: Literal["user", "name", "state"], rows: range, since: float, uid: int | None) -> list[Any]:
        """For each key: the runs, wall and CPU seconds, the peak of memory, bytes read and written, OOM kills, and
        GPU seconds."""
        sql = f"""SELECT {by}, count(*), total(wall_seconds), total(cpu_seconds),
                         ifnull(max(peak_memory_bytes), 0), total(read_bytes), total(write_bytes), total(oom_kills),
                         total(wall_seconds * gpus)
                  FROM ledger LEFT JOIN ledger_gpus USING (finished_at, uid)
                  WHERE ledger.rowid >= ? AND ledger.rowid < ? AND finished_at >= ? AND (? OR uid = ?) GROUP BY 1"""
        return self._db.rows(sql, rows.start, rows.stop, since, uid is None, uid)

    def prune(self, before: float, kept: int, limit: int) -> bool:
        """Deletes some of the first rows, if they are too old or too many. Returns whether there were any."""
        first, last = self.span()
        where = "rowid < ?1 + ?2 AND (finished_at < ?3 OR rowid <= ?4)"
        parameters = first, limit, before, last - kept
        if not self._db.value(f"SELECT 1 FROM ledger WHERE {where} LIMIT 1", *parameters):
            return False
        self._db.write(f"DELETE FROM ledger WHERE {where}", *parameters)
        return True
