"""The rows of jobs: their records, their specs, their earlier runs, and the names of parts."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from instar.messages import ACTIVE_STATES
from instard.model import arrays
from instard.model.clock import AT_ONCE
from instard.model.job import Record
from instard.store.bodies import TERSENESS, decode_record, encode, encode_record
from instard.store.bulk import ABRIDGED, Bulk, abridge
from instard.store.database import BadRecord, Database
from instard.store.tallies import Tallies
from instard.worker import Alarm

_RUNS_KEPT = 100
_TASK_ID = re.compile(r"([0-9]+)_(0|[1-9][0-9]{0,8})")


class JobTable:
    def __init__(self, database: Database, tallies: Tallies, bulk: Bulk) -> None:
        self._db = database
        self._tallies = tallies
        self._bulk = bulk
        self.alarm = Alarm()  # It rings no later than the first job is due.
        self.on_put: Callable[[str], None] = lambda id: None

    def _load(self, id: str, body: bytes, wake_at: float | None) -> Record:
        try:
            record = decode_record(body)
        except (TypeError, ValueError) as error:
            raise self._db.suspect(id, error) from None
        record.wake = wake_at  # `wake` writes that column alone.
        if record.job.array_index is not None:
            self._bulk.restore(record.job)
        return record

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
        may_abridge = job.array_index is not None and (job.pid or finished_at)
        body = encode_record(msgspec.structs.replace(record, job=abridge(job)) if may_abridge else record)
        row = (job.state, chain.child if chain else None, record.wake, finished_at, body, job.id)
        update = "UPDATE jobs SET state = ?, hook = ?, wake_at = ?, finished_at = ?, body = ? WHERE id = ?"
        if not self._db.write(update, *row).rowcount:  # Most rows exist, and for those an upsert is slower.
            sql = (
                "INSERT INTO jobs (state, hook, wake_at, finished_at, body, id, kind, parent) VALUES (?,?,?,?,?,?,?,?)"
            )
            self._db.write(sql, *row, record.kind, job.parent or job.service)
        self.alarm.set(AT_ONCE if record.awaits_begin else record.wake)  # The job loop must watch the date.
        self.on_put(job.id)

    def wake(self, id: str, behind: int = 0) -> None:
        """One of a crowd is `behind` so many others. It lets the first of any later crowd go ahead."""
        self._db.write("UPDATE jobs SET wake_at = ? WHERE id = ? AND finished_at IS NULL", AT_ONCE - behind, id)
        self.alarm.ring()

    def wake_the_deferred(self) -> None:
        """Their times to wake no longer hold, as the clock was set or the machine has restarted."""
        self._db.write("UPDATE jobs SET wake_at = -1 WHERE wake_at > 0 AND (state = 'queued' OR kind = 'array')")
        self.alarm.ring()

    def get(self, id: str) -> Record | None:
        for body, wake_at in self._db.rows("SELECT body, wake_at FROM jobs WHERE id = ?", id):
            return self._load(id, body, wake_at)
        return self.unstarted_task(id, self.get)

    @staticmethod
    def unstarted_task(id: str, get_array: Callable[[str], Record | None]) -> Record | None:
        task = _TASK_ID.fullmatch(id)
        array = get_array(task[1]) if task else None
        return arrays.task_of(array, int(task[2])) if task and array else None

    def outcomes(self, ids: Iterable[str]) -> dict[str, str | None]:
        """For those that have a row: the final state, or None."""
        sql = "SELECT id, CASE WHEN finished_at IS NOT NULL THEN state END FROM jobs WHERE id = ?"
        return {id: outcome for each in ids for id, outcome in self._db.rows(sql, each)}

    def is_unfinished(self, id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM jobs WHERE id = ? AND finished_at IS NULL", id))

    def has_row(self, id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM jobs WHERE id = ?", id))

    def members(self, id: str) -> list[Record]:
        """The unfinished steps of a job, or the unfinished tasks of an array that have a record."""
        rows = self._db.rows("SELECT id, body, wake_at FROM jobs WHERE parent = ? AND finished_at IS NULL", id)
        return list(itertools.starmap(self._load, rows))

    def member_ids(self, id: str) -> list[str]:
        """As `members`. For the name of a service, its unfinished instances."""
        return [id for (id,) in self._db.rows("SELECT id FROM jobs WHERE parent = ? AND finished_at IS NULL", id)]

    def unstopped_member_ids(self, id: str) -> list[str]:
        sql = "SELECT id FROM jobs WHERE parent = ? AND finished_at IS NULL AND state != 'stopping'"
        return [id for (id,) in self._db.rows(sql, id)]

    def started_member_ids(self, id: str) -> list[str]:
        sql = "SELECT id FROM jobs WHERE parent = ? AND finished_at IS NULL AND state != 'queued'"
        return [id for (id,) in self._db.rows(sql, id)]

    def member_bytes(self, id: str) -> int:
        return int(self._db.value("SELECT total(length(body)) FROM jobs WHERE parent = ? AND finished_at IS NULL", id))

    def steps(self, record: Record) -> list[Record]:
        return self.members(record.job.id) if record.steps else []

    def target_ids(self, record: Record) -> list[str]:
        """What a call about it acts on: an array's started tasks, or else the job itself."""
        return self.started_member_ids(record.job.id) if record.job.array else [record.job.id]

    def ids(self, state: str, *, of_arrays: bool = False) -> list[str]:
        sql = "SELECT id FROM jobs WHERE finished_at IS NULL AND state = ? AND (kind = 'array') = ?"
        return [id for (id,) in self._db.rows(sql, state, of_arrays)]

    def hooks_in_flight(self) -> set[str]:
        return {child for (child,) in self._db.rows("SELECT hook FROM jobs WHERE hook IS NOT NULL")}

    def earliest(self, limit: int) -> list[tuple[str, float]]:
        """The id and the time of those that wake first: some with a deadline, some due at once, and some that can wait.

        So no crowd of one kind holds up another kind.
        """
        arm = "SELECT id, wake_at FROM (SELECT id, wake_at FROM jobs WHERE wake_at {} LIMIT ?1)"
        arms = map(arm.format, ("> 0 ORDER BY wake_at", "= 0", "< 0 ORDER BY wake_at DESC"))
        return self._db.rows(" UNION ALL ".join(arms), limit)

    def past_deadline(self, now: float) -> list[str]:
        return [id for (id,) in self._db.rows("SELECT id FROM jobs WHERE wake_at >= 0 AND wake_at <= ?", now)]

    @contextlib.contextmanager
    def scan(
        self, after: int, unfinished: Sequence[str], *, tasks: bool, since: float = 0
    ) -> Iterator[Iterator[tuple[int, Record | None, int]]]:
        """In order, the position, record and size of all jobs, or of those in these states and the unfinished arrays.

        Without `tasks`, a task has no record here. Nor has a job whose end was recorded before `since`.
        """
        # One arm for each state, so that SQLite merges them from the index instead of sorting.
        is_wanted = "(?1 OR kind != 'task') AND ifnull(finished_at, ?3) >= ?3"
        columns = f"SELECT seq, id, CASE WHEN {is_wanted} THEN body END FROM jobs WHERE seq > ?2"
        arms = [columns]
        if unfinished:
            arm = columns + " AND finished_at IS NULL AND state = '{}'"
            arms = [
                (arm if state in unfinished else f"{arm} AND kind = 'array'").format(state) for state in ACTIVE_STATES
            ]
        with self._db.scan(" UNION ALL ".join(arms) + " ORDER BY seq", tasks, after, since) as rows:
            yield itertools.starmap(self._listed, rows)

    def _listed(self, seq: int, id: str, body: bytes | None) -> tuple[int, Record | None, int]:
        try:
            record = self._load(id, body, None) if body else None
        except BadRecord:
            return seq, None, 0
        if record is None or body is None:
            return seq, None, 0
        return seq, record, len(encode(record)) if ABRIDGED.encode() in body else len(body) + TERSENESS

    def check(self) -> None:
        """Makes suspects of the unfinished jobs that cannot be read."""
        with self._db.scan("SELECT seq, id, body FROM jobs WHERE finished_at IS NULL") as rows:
            for row in rows:
                self._listed(*row)

    def keep_run(self, ended: Record) -> int:
        """Returns the bytes that the store has gained."""
        id, number = ended.job.id, ended.run.number
        body = encode_record(msgspec.structs.replace(ended, job=abridge(ended.job)))
        self._db.write("INSERT INTO runs (job, number, body) VALUES (?, ?, ?)", id, number, body)
        dropped = self._db.write("DELETE FROM runs WHERE job = ? AND number <= ?", id, number - _RUNS_KEPT).rowcount
        return 0 if dropped else len(body)

    def earlier_run(self, id: str, number: int) -> Record | None:
        body = self._db.value("SELECT body FROM runs WHERE job = ? AND number = ?", id, number)
        return decode_record(body) if body else None

    def run_number(self, id: str) -> int:
        return int(self._db.value("SELECT ifnull(max(number), 0) + 1 FROM runs WHERE job = ?", id))

    def earlier_runs(self, id: str) -> list[Record]:
        rows = self._db.rows("SELECT body FROM runs WHERE job = ? ORDER BY number", id)
        return [decode_record(body) for (body,) in rows]

    def run_numbers(self) -> dict[str, int]:
        """For each started job that is past its first run, and each step of such a run."""
        sql = """SELECT jobs.id, max(number) + 1 FROM runs JOIN jobs ON jobs.id = job
                 WHERE finished_at IS NULL AND state != 'queued' GROUP BY job"""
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

    def next_finished(self, after: Sequence[float], before: float) -> tuple[str, Sequence[float]] | None:
        """The id and the position of the next job in that order, if it ended before then."""
        sql = """SELECT id, finished_at, seq FROM jobs WHERE finished_at IS NOT NULL AND parent IS NULL
                 AND finished_at BETWEEN ?1 AND ?3 AND (finished_at > ?1 OR seq > ?2)
                 ORDER BY finished_at, seq LIMIT 1"""
        return next(((id, position) for id, *position in self._db.rows(sql, *after, before)), None)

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
