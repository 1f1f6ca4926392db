"""The rows of each service's releases."""

import msgspec

from instard.model.releases import Release
from instard.store.bodies import encode
from instard.store.database import Database

KEPT = 50
_KEPT_APPLIED = 10  # Beyond those, so that a run of failed deploys or of scaling cannot push out all good releases.


class ReleaseTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def of(self, service: str) -> list[Release]:
        """Oldest first. One that only a later release can read is left out."""
        releases = []
        for (body,) in self._db.rows("SELECT body FROM releases WHERE service = ? ORDER BY number", service):
            try:
                releases.append(msgspec.json.decode(body, type=Release))
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
        return releases

    def save(self, service: str, release: Release) -> None:
        target = release.target
        replaced = release.verdict == "applied" and target is not None and target.release == release.number
        sql = "REPLACE INTO releases (service, number, is_good, body) VALUES (?, ?, ?, ?)"
        self._db.write(sql, service, release.number, replaced, encode(release))

    def prune(self, service: str) -> None:
        latest = "SELECT number FROM releases WHERE service = ?1 AND {} ORDER BY number DESC LIMIT {}"
        sql = f"""DELETE FROM releases WHERE service = ?1 AND number NOT IN ({latest.format("1", KEPT)})
                  AND number NOT IN ({latest.format("is_good", _KEPT_APPLIED)})"""
        self._forgot(self._db.write(sql, service).rowcount)

    def forget(self, service: str) -> None:
        self._forgot(self._db.write("DELETE FROM releases WHERE service = ?", service).rowcount)

    def _forgot(self, rows: int) -> None:
        if rows:
            self._db.has_stale_secrets = True
