"""What `rerun` needs of the spec of a finished job. Most jobs that succeed leave nothing here."""

import contextlib

import msgspec

from instard.model.job import Recipe
from instard.store.bodies import encode
from instard.store.charges import Charges
from instard.store.database import Database
from instard.store.specs import Specs

_MOST_DROPPED = 1000  # For one submit.


class Recipes:
    def __init__(self, database: Database, specs: Specs, charges: Charges) -> None:
        self._db = database
        self._specs = specs
        self._charges = charges

    def keep(self, id: str, uid: int, now: float, *, with_env: bool) -> None:
        """Before its spec is deleted. One that cannot be read must not keep the job from finishing."""
        with contextlib.suppress(ValueError):
            spec = self._specs.decode(self._specs.body(id))
            body, env = encode(Recipe.of(spec)), encode(spec.env) if with_env else None
            sql = "REPLACE INTO recipes (job, uid, ended, body, env) VALUES (?, ?, ?, ?, ?)"
            self._db.write(sql, id, uid, now, body, env)
            self._charges.grow(id, len(body) + len(env or b""))

    def get(self, id: str) -> tuple[Recipe, dict[str, str] | None] | None:
        """With its environment, if that is kept. An array that has not finished still has its spec."""
        with contextlib.suppress(ValueError):
            if body := self._specs.body(id):
                spec = self._specs.decode(body)
                return Recipe.of(spec), spec.env
            for body, env in self._db.rows("SELECT body, env FROM recipes WHERE job = ?", id):
                return msgspec.json.decode(body, type=Recipe), env and msgspec.json.decode(env, type=dict[str, str])
        return None

    def drop_environments(self, before: float, limit: int) -> float | None:
        """Drops some of those whose jobs ended before then. Returns when the oldest that is left did."""
        sql = "SELECT job, ended, length(env) FROM recipes WHERE env IS NOT NULL ORDER BY ended LIMIT ?"
        for place, (id, ended, size) in enumerate(self._db.rows(sql, limit + 1)):
            if ended > before or place == limit:
                return float(ended)
            self._drop(id, size)
        return None

    def make_room(self, wanted: int, uid: int | None) -> int:
        """Drops the oldest environments of that user, or of anyone. Returns the bytes that are still wanted."""
        whose = "?1 IS NULL" if uid is None else "uid = ?1"
        sql = f"SELECT job, length(env) FROM recipes WHERE env IS NOT NULL AND {whose} ORDER BY ended LIMIT ?2"
        for id, size in self._db.rows(sql, uid, _MOST_DROPPED):
            if wanted <= 0:
                break
            self._drop(id, size)
            wanted -= size
        return wanted

    def _drop(self, id: str, size: int) -> None:
        self._db.write("UPDATE recipes SET env = NULL WHERE job = ?", id)
        self._charges.grow(id, -size)
        self._db.has_stale_secrets = True
