"""A long command is stored once, in the row of its job or array. Events and the rows of tasks hold an abridged job.

A task keeps the whole until it has a process, because the first release would launch what the row says. That release
shows an abridged job as it is.
"""

from collections.abc import Sized

import msgspec
from msgspec import Struct

from instar.messages import Job
from instard.model import sweeps
from instard.store.bodies import encode
from instard.store.database import Database

SMALL_BYTES = 1024  # Up to this size, a command and the like are stored as they are.
ABRIDGED = "... (abridged)"
_CUT = "... (cut)"
_SMALL_FIELD_BYTES = 256
_REMAINS_BYTES = 16 << 10
_CACHED = 8


class _Bulk(Struct, rename="camel"):
    """The fields of a job that can be large. None of them ever changes."""

    command: list[str]
    labels: dict[str, str] = {}
    after_any: list[str] = []
    after_ok: list[str] = []
    after_fail: list[str] = []
    cwd: str | None = None
    nodes: str | None = None


class _Row(Struct):
    job: _Bulk


def abridge(job: Job) -> Job:
    """The job itself, unless it is large."""
    fields = job.command, job.labels, job.after_any, job.after_ok, job.after_fail, job.cwd, job.nodes
    if len(job.command) <= SMALL_BYTES and len(encode(fields)) <= SMALL_BYTES:
        return job
    blank = msgspec.structs.asdict(_Bulk([]))
    large = {name: empty for name, empty in blank.items() if _is_over(getattr(job, name) or "", _SMALL_FIELD_BYTES)}
    return msgspec.structs.replace(job, **large | {"command": [job.name, ABRIDGED]})


def _is_over(value: Sized, size: int) -> bool:
    return len(value) > size or len(encode(value)) > size


def for_an_event(job: Job) -> Job:
    """Abridged. The paths of its output differ by task, so a very long one is cut for good."""
    job = abridge(job)
    if job.error or job.output:
        paths = {"output": job.output or "", "error": job.error or ""}
        cut = {name: path[:100] + _CUT for name, path in paths.items() if _is_over(path, SMALL_BYTES)}
        job = msgspec.structs.replace(job, **cut)
    return job


class Bulk:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._cache: dict[tuple[str, float], tuple[_Bulk, int]] = {}

    def restore(self, job: Job) -> int:
        """Returns about how many bytes it has gained."""
        if job.command[-1:] != [ABRIDGED]:
            return 0
        owner = job.id if job.array_index is None else job.parent or ""
        key = owner, job.submitted_at  # An id that was never committed is given out again.
        if key not in self._cache:
            sql = "SELECT body FROM jobs WHERE id = ?1 UNION ALL SELECT body FROM remains WHERE job = ?1"
            body = self._db.value(sql, owner)
            try:
                bulk = msgspec.json.decode(body or b"", type=_Row).job
            except (msgspec.DecodeError, UnicodeDecodeError):  # Its job is pruned, or about to be set aside.
                return 0
            if len(self._cache) == _CACHED:
                self._cache.clear()
            self._cache[key] = bulk, len(body)
        bulk, size = self._cache[key]
        for name, value in msgspec.structs.asdict(bulk).items():
            setattr(job, name, value)
        if job.variables and job.array_index is not None:
            job.command = sweeps.fill(job, job.variables)
        return size

    def keep_for_events(self, job: Job) -> None:
        """For a job that is about to be pruned. The events of a very large one stay abridged."""
        if job.array_index is None and abridge(job) is not job:
            sql = """REPLACE INTO remains (job, last_event, body)
                     SELECT id, (SELECT max(cursor) FROM events), body FROM jobs WHERE id = ? AND length(body) <= ?"""
            self._db.write(sql, job.id, _REMAINS_BYTES)

    def drop_remains(self, before_event: int) -> None:
        self._db.write("DELETE FROM remains WHERE last_event < ?", before_event)
