"""The private part of each unfinished job. A large environment is stored once for all jobs that have it."""

import hashlib

import msgspec

from instard.model.job import Record, Spec
from instard.store.bodies import encode
from instard.store.database import Database

_LARGE_BYTES = 64 << 10


def is_large(spec: Spec) -> bool:
    return sum(map(len, spec.env)) + sum(map(len, spec.env.values())) > _LARGE_BYTES


class Specs:
    def __init__(self, database: Database) -> None:
        self._db = database

    def put(self, record: Record, spec: Spec) -> int:
        """Returns the bytes that it needs. Only a job that bars a downgrade can share its environment."""
        id, shared = record.job.id, b""
        if record.bars_downgrade and is_large(spec):
            shared = encode(spec.env)
            spec = msgspec.structs.replace(spec, env={}, shared_env=hashlib.sha256(shared).hexdigest())
            self._db.write("INSERT OR IGNORE INTO environments (digest, body) VALUES (?, ?)", spec.shared_env, shared)
            self._db.write("INSERT INTO environment_users (id, digest) VALUES (?, ?)", id, spec.shared_env)
        body = encode(spec)
        self._db.write("INSERT INTO specs (id, body) VALUES (?, ?)", id, body)
        return len(body) + len(shared)

    def get(self, record: Record) -> Spec:
        id = record.job.parent or "" if record.kind == "task" else record.job.id
        try:
            return self.decode(self.body(id))
        except ValueError as error:
            raise self._db.suspect(record.job.id, error) from None

    def body(self, id: str) -> bytes:
        return self._db.value("SELECT CAST(body AS BLOB) FROM specs WHERE id = ?", id) or b""

    def decode(self, body: bytes) -> Spec:
        """Raises ValueError."""
        spec = msgspec.json.decode(body, type=Spec)
        if spec.shared_env:
            shared = self._db.value("SELECT CAST(body AS BLOB) FROM environments WHERE digest = ?", spec.shared_env)
            spec.env = msgspec.json.decode(shared or b"", type=dict[str, str])
        return spec

    def delete(self, id: str) -> None:
        self._db.write("DELETE FROM specs WHERE id = ?", id)
        self._db.has_stale_secrets = True
