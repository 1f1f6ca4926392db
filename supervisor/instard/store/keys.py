"""Retry keys: what a user's earlier call with the same key led to."""

import functools
import hashlib
import random

import msgspec
from msgspec import Struct

from instard.errors import refusal
from instard.store.database import Database

# The first release counts these also where they have their defaults.
_ALWAYS_COUNTED = ("umask", "nice", "hold_seconds")
KEPT_FOR_EACH_USER = 5000


class RetryKeys:
    def __init__(self, database: Database) -> None:
        self._db = database

    def find(self, uid: int, method: str, key: str | None, request: Struct) -> str | None:
        """Raises KeyConflict if that call asked for something else."""
        if key is None:
            return None
        rows = self._db.rows(
            "SELECT digest, result FROM retry_keys WHERE uid = ? AND method = ? AND key = ?", uid, method, key
        )
        if not rows:
            return None
        digest, result = rows[0]
        if digest != _digest(request):
            what = f"job {result}" if result[0].isdigit() else result
            message = f"the key {key!r} was used for a different request ({what}); choose another"
            raise refusal("KeyConflict", message, id=result)
        return str(result)

    def record(self, uid: int, method: str, key: str | None, request: Struct, result: str) -> None:
        if key is not None:
            sql = "REPLACE INTO retry_keys (uid, method, key, digest, result) VALUES (?, ?, ?, ?, ?)"
            self._db.write(sql, uid, method, key, _digest(request), result)

    def make_room(self, uid: int, method: str) -> None:
        """For a method that can be called any number of times on one job. One of that user's keys goes, whichever."""
        which = "FROM retry_keys WHERE uid = ?1 AND method = ?2"
        if self._db.value(f"SELECT count(*) {which}", uid, method) >= KEPT_FOR_EACH_USER:
            sql = f"DELETE {which} AND key = (SELECT key {which} LIMIT 1 OFFSET ?3)"
            self._db.write(sql, uid, method, random.randrange(KEPT_FOR_EACH_USER))

    def forget(self, result: str) -> None:
        self._db.write("DELETE FROM retry_keys WHERE result = ?", result)


def _digest(request: Struct) -> bytes:
    """The same in every release: a field that a later one adds counts only where the caller has set it."""
    fields = {}
    for name, value in _given(request).items():
        if value is not False and value not in (None, [], {}):
            fields[name] = value
    return hashlib.sha256(msgspec.json.encode(fields, order="sorted")).digest()[:16]


def _given(request: Struct) -> dict[str, object]:
    given: dict[str, object] = {}
    for (name, default), value in zip(_fields(type(request)), msgspec.structs.astuple(request), strict=True):
        if value != default:
            given[name] = _given(value) if isinstance(value, Struct) else value
    return given


@functools.cache
def _fields(kind: type[Struct]) -> list[tuple[str, object]]:
    """The name of each on the wire, and the value at which it does not count."""
    fields = msgspec.structs.fields(kind)
    return [(each.encode_name, msgspec.NODEFAULT if each.name in _ALWAYS_COUNTED else each.default) for each in fields]
