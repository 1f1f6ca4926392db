"""Retry keys: what a user's earlier call with the same key led to."""

import hashlib

import msgspec

from instard.errors import refusal
from instard.store.database import Database


class RetryKeys:
    def __init__(self, database: Database) -> None:
        self._db = database

    def find(self, uid: int, method: str, key: str | None, request: object) -> str | None:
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

    def record(self, uid: int, method: str, key: str | None, request: object, result: str) -> None:
        if key is not None:
            self._db.write("REPLACE INTO retry_keys VALUES (?, ?, ?, ?, ?)", uid, method, key, _digest(request), result)

    def forget(self, result: str) -> None:
        self._db.write("DELETE FROM retry_keys WHERE result = ?", result)


def _digest(request: object) -> bytes:
    # Without empty fields, so that a release that adds one still knows the calls made before it.
    fields = {name: value for name, value in msgspec.to_builtins(request).items() if value not in (None, [], {})}
    fields = {name: value for name, value in fields.items() if value is not False}
    return hashlib.sha256(msgspec.json.encode(fields, order="sorted")).digest()[:16]
