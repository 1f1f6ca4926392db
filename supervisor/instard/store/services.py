"""The rows of services and of deploys."""

import msgspec

from instard.model.clock import AT_ONCE
from instard.model.service import Deploy, Service
from instard.store import topics
from instard.store.bodies import decode_service, encode
from instard.store.database import Database
from instard.store.releases import ReleaseTable
from instard.worker import Alarm


class ServiceTable:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._peeked: dict[str, tuple[bytes, Service]] = {}
        self.alarm = Alarm()  # It rings no later than the first service or deploy is due.

    def get(self, name: str) -> Service | None:
        body = self._db.value("SELECT body FROM services WHERE name = ?", name)
        return None if body is None else decode_service(body)

    def has(self, name: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM services WHERE name = ?", name))

    def named(self, names: list[str]) -> list[Service]:
        """Those that there are."""
        return [service for service in map(self.get, names) if service]

    def all(self) -> list[Service]:
        return [decode_service(body) for (body,) in self._db.rows("SELECT body FROM services ORDER BY name")]

    def peek(self, name: str) -> Service | None:
        """The result must not be changed. Each instance's probe looks often, and decoding takes time for each slot."""
        body = self._db.value("SELECT body FROM services WHERE name = ?", name)
        return None if body is None else self._decoded(name, body)

    def peek_gpu_users(self) -> list[Service]:
        """Each turn of the scheduler asks, so SQLite leaves out those whose settings all have `"gpus":0`."""
        sql = """SELECT name, body FROM services WHERE CAST(body AS TEXT) GLOB '*"gpus":[1-9]*' ORDER BY name"""
        return [self._decoded(name, body) for name, body in self._db.rows(sql)]

    def peek_proxied(self) -> list[Service]:
        """Those that use a proxy. SQLite leaves out most of the others."""
        sql = """SELECT name, body FROM services WHERE instr(body, CAST('"proxy":"' AS BLOB))
                 OR instr(body, CAST('"port":' AS BLOB)) OR instr(body, CAST('"proxies":[' AS BLOB))"""
        return [service for name, body in self._db.rows(sql) if (service := self._decoded(name, body)).uses_proxy]

    def _decoded(self, name: str, body: bytes) -> Service:
        if name not in self._peeked or self._peeked[name][0] != body:
            self._peeked[name] = (body, decode_service(body))
        return self._peeked[name][1]

    def save(self, service: Service, *, wake: bool = False) -> None:
        """One that has no target, slot or proxy is deleted."""
        if service.newest or not service.is_empty:
            sql = """INSERT INTO services (name, wake_at, waits_for, body) VALUES (?, ?, ?, ?)
                     ON CONFLICT (name) DO UPDATE SET waits_for = excluded.waits_for, body = excluded.body"""
            self._db.write(sql, service.name, AT_ONCE, service.waits_for, encode(service))
        else:
            self._db.write("DELETE FROM services WHERE name = ?", service.name)
            ReleaseTable(self._db).forget(service.name)
            self._peeked.pop(service.name, None)
            self._db.announce(topics.output_of(service.name))
        if wake:
            self.wake(service.name)
        self._db.announce(topics.SERVICES)

    def wake(self, name: str) -> None:
        self._wake("name = ?", name)

    def wake_waiting_for(self, what: str) -> None:
        self._wake("waits_for = ?", what)

    def wake_all(self) -> None:
        self._wake("1")

    def _wake(self, which: str, *parameters: object) -> None:
        if self._db.write(f"UPDATE services SET wake_at = ? WHERE {which}", AT_ONCE, *parameters).rowcount:
            self.alarm.ring()

    def sleep(self, name: str) -> None:
        self._db.write("UPDATE services SET wake_at = NULL WHERE name = ?", name)

    def sleep_at_most(self, name: str, until: float | None) -> None:
        if until is not None:
            sql = "UPDATE services SET wake_at = min(ifnull(wake_at, ?), ?) WHERE name = ?"
            self._db.write(sql, until, until, name)

    def due(self, now: float, limit: int = -1) -> list[str]:
        rows = self._db.rows("SELECT name FROM services WHERE wake_at <= ? ORDER BY wake_at LIMIT ?", now, limit)
        return [name for (name,) in rows]

    def next_wake(self) -> float | None:
        wake: float | None = self._db.value("SELECT min(wake_at) FROM services")
        return wake

    def deploy(self, id: int) -> Deploy | None:
        body = self._db.value("SELECT body FROM rolls WHERE id = ?", id)
        return None if body is None else msgspec.json.decode(body, type=Deploy)

    def open_deploys(self) -> list[Deploy]:
        rows = self._db.rows("SELECT body FROM rolls WHERE open")
        return [msgspec.json.decode(body, type=Deploy) for (body,) in rows]

    def save_deploy(self, deploy: Deploy) -> None:
        sql = """INSERT INTO rolls (id, open, body) VALUES (?, ?, ?)
                 ON CONFLICT (id) DO UPDATE SET open = excluded.open, body = excluded.body"""
        self._db.write(sql, deploy.id, not deploy.closed, encode(deploy))
        self._db.announce(topics.SERVICES)
        self.alarm.ring()

    def forget_deploy(self, id: int) -> None:
        self._db.write("DELETE FROM rolls WHERE id = ? AND NOT open", id)
