"""The connection, the writer's lock and transactions. Only this package calls the methods that take SQL."""

import contextlib
import functools
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import msgspec

from instard import linux
from instard.errors import LoadError
from instard.notifier import Notifier
from instard.store.schema import READER, SCHEMA, VERSION

log = logging.getLogger(__name__)

_MADE = "store.made"  # SQLite takes an empty file for a new store. This one says that it was not.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


StoreError = sqlite3.Error
StoreUnwritable = sqlite3.OperationalError


class DamagedStore(LoadError):
    pass


class EffectFailed(Exception):
    """A bug of ours. It is no `StoreError`, because the transaction was committed and must not be tried again."""


def set_aside(state_dir: str) -> str:
    os.makedirs(folder := os.path.join(state_dir, time.strftime("damaged-%Y%m%dT%H%M%S")), exist_ok=True)
    for name in ("instar.db-wal", "instar.db-shm", "instar.db", _MADE):
        with contextlib.suppress(FileNotFoundError):
            os.rename(os.path.join(state_dir, name), os.path.join(folder, name))
    return folder


class Database:
    def __init__(self, state_dir: str, notifier: Notifier) -> None:
        self.state_dir = state_dir
        self.notifier = notifier
        self.path = os.path.join(state_dir, "instar.db")
        self._lock_path = os.path.join(state_dir, "writer.lock")
        self._lock: int | None = None
        self._effects: list[Callable[[], object]] = []
        self._undos: list[Callable[[], object]] = []
        self._depth = 0
        self._has_written = False
        self._made_path = os.path.join(state_dir, _MADE)
        self._notice_loss()
        with self.readable():
            self._sqlite = sqlite3.connect(self.path, isolation_level=None, timeout=5)
            self._sqlite.execute("PRAGMA synchronous = NORMAL")
            self._sqlite.execute("PRAGMA temp_store = MEMORY")  # Or a savepoint would need room in /tmp.
            self._version: int = self.value("PRAGMA user_version")
            oldest_reader = self._version and self.value("SELECT value FROM facts WHERE name = 'oldest_reader'")
            if oldest_reader and msgspec.json.decode(oldest_reader, type=int) > READER:
                raise LoadError("version", f"{self.path} was written by a much newer instar; upgrade to that")

    def _notice_loss(self) -> None:
        """Before SQLite opens it, which would delete the write-ahead log of an empty file."""
        if not os.path.exists(self._made_path):
            return
        if not os.path.exists(self.path):
            log.warning("the store %s has been deleted, so the queue and the history are lost", self.path)
            os.unlink(self._made_path)
        elif os.path.getsize(self.path) == 0:
            raise DamagedStore("store", f"the store {self.path} has been emptied")

    @contextlib.contextmanager
    def readable(self) -> Iterator[None]:
        try:
            yield
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DamagedStore("store", f"the store {self.path} has a record that cannot be read: {error}") from None
        except sqlite3.Error as error:
            kind = DamagedStore if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE else LoadError
            raise kind("store", f"cannot use the store {self.path}: {error}") from None

    def check(self) -> None:
        """Reads all of it."""
        if (finding := self.value("PRAGMA quick_check(1)")) != "ok":
            raise DamagedStore("store", f"the store {self.path} is damaged: {finding.splitlines()[-1]}")

    @property
    def exists(self) -> bool:
        return self._version > 0

    @property
    def is_writer(self) -> bool:
        return self._lock is not None

    def try_acquire(self) -> int | None:
        """Become the one writer and return None, or return the pid of the one that is."""
        fd = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
        if (holder := linux.try_lock(fd)) is not None:
            os.close(fd)
            return holder
        self._lock = fd
        if self._version < VERSION:
            self._sqlite.execute("PRAGMA journal_mode = WAL")
            self._sqlite.executescript(f"BEGIN; {SCHEMA}; PRAGMA user_version = {VERSION}; COMMIT;")
            self._version = VERSION
        with contextlib.suppress(OSError):
            os.close(os.open(self._made_path, os.O_WRONLY | os.O_CREAT, 0o600))
        return None

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing. Inside another it is a savepoint, and the outermost commits. Nothing inside may await.

        SQLite is told only at the first write, so a transaction that just reads costs nothing.
        """
        has_savepoint = self._has_written
        if has_savepoint:
            self.write("SAVEPOINT inner")
        effects, undos = len(self._effects), len(self._undos)
        self._depth += 1
        try:
            yield
            if has_savepoint:
                self.write("RELEASE inner")
            elif self._depth == 1 and self._has_written:
                self.write("COMMIT")
                self._has_written = False
        except BaseException:
            del self._effects[effects:]
            self._roll_back(has_savepoint, undos)
            raise
        finally:
            self._depth -= 1
        if not self._depth:
            self._undos.clear()
            self._perform_effects()

    def _roll_back(self, has_savepoint: bool, undos: int) -> None:
        try:
            if not has_savepoint:
                self._has_written = False
                self._sqlite.rollback()
            elif self._sqlite.in_transaction:
                self._sqlite.execute("ROLLBACK TO inner")
                self._sqlite.execute("RELEASE inner")
        finally:
            while len(self._undos) > undos:
                self._undos.pop()()

    def _perform_effects(self) -> None:
        effects, self._effects = self._effects, []
        failure = None
        for effect in effects:
            try:
                effect()
            except Exception as error:  # The others are committed too, and must still happen.
                failure = failure or error
        if failure:
            raise EffectFailed from failure

    def after_commit(self, effect: Callable[[], object]) -> None:
        """Act on the world only once the reason is recorded."""
        if self._depth:
            self._effects.append(effect)
        else:
            effect()

    def on_rollback(self, undo: Callable[[], object]) -> None:
        """For what had to be done, outside the store, before the commit."""
        assert self._depth
        self._undos.append(undo)

    def announce(self, topic: Hashable) -> None:
        """Wake whoever waits for `topic`, after the commit."""
        self.after_commit(functools.partial(self.notifier.notify, topic))

    def write(self, sql: str, *parameters: object) -> sqlite3.Cursor:
        if not self._depth:
            raise RuntimeError("a write needs a transaction")
        if not self._has_written:
            if not self.is_writer:
                raise RuntimeError("this generation does not hold the writer's lock")
            self._sqlite.execute("BEGIN IMMEDIATE")
            self._has_written = True
        elif not self._sqlite.in_transaction:  # On a full disk SQLite may undo all of it, not just one statement.
            raise StoreUnwritable("an earlier error has ended the transaction")
        return self._sqlite.execute(sql, parameters)

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self._sqlite.execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def scan(self, sql: str, *parameters: object) -> Iterator[Iterator[Any]]:
        """For a query that may be left half read, which would hold on to an old snapshot."""
        with contextlib.closing(self._sqlite.execute(sql, parameters)) as cursor:
            yield cursor

    def value(self, sql: str, *parameters: object) -> Any:
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None
