"""Looking after the store's files, between two turns: mending them, and emptying the write-ahead log."""

import contextlib
import logging
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from instar._units import format_size
from instard import linux
from instard.store import rescue
from instard.store.database import Database, StoreUnwritable
from instard.store.files import WAL_BYTES, set_aside

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_TRIM_SECONDS = 5.0
_ROOMY_BYTES = 64 << 20


class Upkeep:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._retry_at = 0.0
        self._trim_at = math.inf
        self._room_to_wait_for = 0
        self.is_busy = False
        self.on_loss: Callable[[set[str]], None] = lambda tables: None  # These may have lost rows.

    def due_at(self) -> float:
        db = self._db
        if db.doubt or db.trouble:
            return self._retry_at
        if self._trim_at == math.inf and (db.has_stale_secrets or (db.files and db.files.wal_bytes > 2 * WAL_BYTES)):
            self._trim_at = time.monotonic() + _TRIM_SECONDS
        return self._trim_at

    def work(self) -> None:
        db = self._db
        try:
            if db.doubt:
                with self.busy():
                    self._mend()
            elif db.trouble:
                with db.transaction():  # One that succeeds ends the trouble.
                    db.write("REPLACE INTO facts (name, value) VALUES ('writable', CAST(random() AS BLOB))")
            else:
                with self.busy():
                    self._trim()
        except (sqlite3.Error, OSError) as error:
            db.trouble = getattr(error, "strerror", None) or str(error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def check_now(self) -> None:
        """For those who are about to write between turns, and would not try again."""
        if not self._db.look():
            self.work()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """For work on all of the store, which cannot be cut into slices. The stand-in answers meanwhile."""
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    def _trim(self) -> None:
        """An outside reader makes it grow, and it still has the environments of jobs that have ended."""
        db, self._trim_at = self._db, math.inf
        assert db.files
        size, free = linux.disk_space(db.state_dir)
        if free < min(size // 8, _ROOMY_BYTES):  # Whoever is filling the disk would take the blocks that we free.
            self._trim_at = time.monotonic() + _TRIM_SECONDS
        elif db.look():
            is_blocked = db.value("PRAGMA wal_checkpoint(TRUNCATE)")
            db.has_stale_secrets &= bool(is_blocked)
            db.files.reserve()

    def _mend(self) -> None:
        db = self._db
        assert db.files
        if db.files.are_in_place() and rescue.is_sound(db.path):
            db.rows("PRAGMA wal_checkpoint(PASSIVE)")  # A crash would lose all that follows a damaged frame.
            db.files.note()
            db.doubt = None
            return
        was_damaged = db.files.are_in_place()
        os.makedirs(db.state_dir, 0o700, exist_ok=True)
        db.keep_lock()
        torn = self._copy(draft := f"{db.path}.new")
        if was_damaged or (os.path.exists(db.path) and not db.files.has(db.path)):
            fate = f"was damaged or replaced, and is now in {set_aside(db.state_dir)}"
        else:
            fate = "was deleted"
            for suffix in ("-wal", "-shm"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(db.path + suffix)
        os.replace(draft, db.path)
        extent = "whole" if torn is None else "as far as it can be read"
        log.error("the store %s %s; wrote it anew, %s", db.path, fate, extent)
        db.reopen()
        if torn is not None:
            self.on_loss(torn)

    def _copy(self, draft: str) -> set[str] | None:
        db = self._db
        assert db.files
        Path(draft).unlink(missing_ok=True)  # A daemon may have died while it wrote one.
        if linux.disk_space(db.state_dir)[1] >= self._room_to_wait_for:
            self._room_to_wait_for = 0
            try:
                return rescue.copy(db.connection, draft)
            except sqlite3.Error as error:
                Path(draft).unlink(missing_ok=True)
                if getattr(error, "sqlite_errorcode", 0) != sqlite3.SQLITE_FULL:
                    raise
                self._room_to_wait_for = db.files.size()  # Or each try would fill the disk again.
        advice = f"make room for {format_size(self._room_to_wait_for)} before instard stops"
        raise StoreUnwritable(f"it was deleted or damaged, and the disk is too full to write it anew; {advice}")
