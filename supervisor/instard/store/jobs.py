"""The rows of jobs: their records, their specs, their earlier runs, and the names of parts."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import msgspec

from instar.messages import ACTIVE_STATES
from instard.model import arrays
from instard.model.clock import AT_ONCE
from instard.model.job import Record, Spec
from instard.store.bodies import decode_record, encode, encode_record
from instard.store.database import Database
from instard.store.tallies import Tallies
from instard.worker import Alarm

_TASK_ID = re.compile(r"([0-9]+)_(0|[1-9][0-9]{0,8})")


def _load(body: bytes, wake_at: float | None) -> Record:
    record = decode_record(body)
    record.wake = wake_at  # `wake` writes that column alone.
    return record


class JobTable:
    def __init__(self, database: Database, tallies: Tallies) -> None:
        self._db = database
        self._tallies = tallies
        self.alarm = Alarm()  # It rings no later than the first job is due.

    def next_number(self) -> int:
        self._tallies.add("ids", "")
        return self.last_number()

    def last_number(self) -> int:
        return int(self._tallies.get("ids", ""))

    def skip_numbers(self, highest: int) -> None:
        gap = highest - self.last_number()
        if gap > 0:
            self._tallies.add("ids", "", gap)

    def put(self, record: Record, now: float) -> None:
        """Only the row. `now` is Unix time."""
        job, chain = record.job, record.run.chain
        finished_at = now if record.is_finished else None
        row = (job.state, chain.child if chain else None, record.wake, finished_at, encode_record(record), job.id)
        update = "UPDATE jobs SET state = ?, hook = ?, wake_at = ?, finished_at = ?, body = ? WHERE id = ?"
        if not self._db.write(update, *row).rowcount:  # Most rows exist, and for those an upsert is slower.
            sql = (
                "INSERT INTO jobs (state, hook, wake_at, finished_at, body, id, kind, parent) VALUES (?,?,?,?,?,?,?,?)"
            )
            self._db.write(sql, *row, record.kind, job.parent or job.service)
        self.alarm.set(record.wake)

    def wake(self, id: str) -> None:
        self._db.write("UPDATE jobs SET wake_at = ? WHERE id = ? AND finished_at IS NULL", AT_ONCE, id)
        self.alarm.ring()

    def get(self, id: str) -> Record | None:
        for body, wake_at in self._db.rows("SELECT body, wake_at FROM jobs WHERE id = ?", id):
            return _load(body, wake_at)
        task = _TASK_ID.fullmatch(id)
        array = self.get(task[1]) if task else None
        return arrays.task_of(array, int(task[2])) if task and array else None

    def has_row(self, id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM jobs WHERE id = ?", id))

    def members(self, id: str) -> list[Record]:
        """The unfinished steps of a job, or the tasks of an array that have started and not finished."""
        rows = self._db.rows("SELECT body, wake_at FROM jobs WHERE parent = ? AND finished_at IS NULL", id)
        return [_load(body, wake_at) for body, wake_at in rows]

    def member_ids(self, id: str) -> list[str]:
        """As `members`. For the name of a service, its unfinished instances."""
        return [id for (id,) in self._db.rows("SELECT id FROM jobs WHERE parent = ? AND finished_at IS NULL", id)]

    def steps(self, record: Record) -> list[Record]:
        return self.members(record.job.id) if record.steps else []

    def targets(self, record: Record) -> list[Record]:
        """What a call about it acts on: an array's started tasks, or else the job itself."""
        return self.members(record.job.id) if record.job.array else [record]

    def ids(self, state: str, *, of_arrays: bool = False) -> list[str]:
        sql = "SELECT id FROM jobs WHERE finished_at IS NULL AND state = ? AND (kind = 'array') = ?"
        return [id for (id,) in self._db.rows(sql, state, of_arrays)]

    def hooks_in_flight(self) -> set[str]:
        return {child for (child,) in self._db.rows("SELECT hook FROM jobs WHERE hook IS NOT NULL")}

    def earliest(self, limit: int) -> list[tuple[str, float]]:
        """The id and the time of those that wake first."""
        return self._db.rows("SELECT id, wake_at FROM jobs WHERE wake_at IS NOT NULL ORDER BY wake_at LIMIT ?", limit)

    @contextlib.contextmanager
    def scan(self, after: int, unfinished: Sequence[str]) -> Iterator[Iterator[tuple[int, str, bytes]]]:
        """In order, the position, kind and body of all jobs, or of those in these states and the unfinished arrays."""
        # One arm for each state, so that SQLite merges them from the index instead of sorting.
        arm = "SELECT seq, kind, body FROM jobs WHERE finished_at IS NULL AND state = ? AND seq > ?"
        if unfinished:
            arms = [arm if state in unfinished else f"{arm} AND kind = 'array'" for state in ACTIVE_STATES]
            parameters = [value for state in ACTIVE_STATES for value in (state, after)]
        else:
            arms, parameters = ["SELECT seq, kind, body FROM jobs WHERE seq > ?"], [after]
        with self._db.scan(" UNION ALL ".join(arms) + " ORDER BY seq", *parameters) as rows:
            yield rows

    def check(self) -> None:
        """Raises msgspec.DecodeError for damage that SQLite cannot see."""
        with self._db.scan("SELECT body FROM jobs WHERE finished_at IS NULL") as rows:
            for (body,) in rows:
                decode_record(body)
        with self._db.scan("SELECT body FROM specs") as rows:
            for (body,) in rows:
                msgspec.json.decode(body, type=Spec)

    def put_spec(self, id: str, spec: Spec) -> None:
        self._db.write("INSERT INTO specs (id, body) VALUES (?, ?)", id, encode(spec))

    def spec(self, record: Record) -> Spec:
        id = record.job.parent if record.kind == "task" else record.job.id
        return msgspec.json.decode(self._db.value("SELECT body FROM specs WHERE id = ?", id), type=Spec)

    def delete_spec(self, id: str) -> None:
        self._db.write("DELETE FROM specs WHERE id = ?", id)

    def keep_run(self, ended: Record) -> None:
        sql = "INSERT INTO runs (job, number, body) VALUES (?, ?, ?)"
        self._db.write(sql, ended.job.id, ended.run.number, encode_record(ended))

    def earlier_runs(self, id: str) -> list[Record]:
        rows = self._db.rows("SELECT body FROM runs WHERE job = ? ORDER BY number", id)
        return [decode_record(body) for (body,) in rows]

    def run_numbers(self) -> dict[str, int]:
        """For each unfinished job that is past its first run, and each step of such a run."""
        sql = """SELECT jobs.id, max(number) + 1 FROM runs JOIN jobs ON jobs.id = job
                 WHERE finished_at IS NULL GROUP BY job"""
        numbers = dict(self._db.rows(sql))
        return numbers | {step: number for id, number in numbers.items() for step in self.member_ids(id)}

    def name_part(self, name: str, uid: int, id: str) -> None:
        self._db.write("REPLACE INTO parts (name, uid, id) VALUES (?, ?, ?)", name, uid, id)

    def part_named(self, name: str, uid: int) -> str | None:
        """That user's own latest, or else anyone's."""
        sql = "SELECT id FROM parts WHERE name = ? ORDER BY uid = ? DESC, rowid DESC LIMIT 1"
        id: str | None = self._db.value(sql, name, uid)
        return id

    def first_to_prune(self) -> tuple[str, float] | None:
        """The id of the job whose end was recorded first, and when that was."""
        sql = """SELECT id, finished_at FROM jobs WHERE finished_at IS NOT NULL AND parent IS NULL
                 ORDER BY finished_at LIMIT 1"""
        return next(iter(self._db.rows(sql)), None)

    def all_member_ids(self, id: str, limit: int) -> list[str]:
        """Its tasks or steps, finished or not."""
        return [id for (id,) in self._db.rows("SELECT id FROM jobs WHERE parent = ? LIMIT ?", id, limit)]

    def old_instances(self, service: str, *, kept: int, limit: int) -> list[str]:
        sql = "SELECT id FROM jobs WHERE parent = ? AND finished_at > 0 ORDER BY finished_at DESC LIMIT ? OFFSET ?"
        return [id for (id,) in self._db.rows(sql, service, limit, kept)]

    def disown_instances(self, service: str) -> int:
        """They are pruned like any job from now on. Returns how many there are."""
        return self._db.write("UPDATE jobs SET parent = NULL WHERE parent = ?", service).rowcount

    def delete(self, id: str) -> None:
        self._db.write("DELETE FROM jobs WHERE id = ?", id)
        self._db.write("DELETE FROM parts WHERE id = ?", id)
