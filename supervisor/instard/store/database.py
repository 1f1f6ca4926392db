"""The connection, the writer's lock and transactions. Only this package calls the methods that take SQL."""

import contextlib
import fcntl
import functools
import io
import logging
import math
import os
import sqlite3
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from instard import linux
from instard.errors import LoadError
from instard.notifier import Notifier
from instard.store.files import MADE, NAME, WAL_BYTES, Files
from instard.store.schema import READER, SCHEMA, VERSION

log = logging.getLogger(__name__)

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_WRITER_PATIENCE_MS = 10  # For another program's lock. Everyone waits meanwhile.


StoreError = sqlite3.Error
StoreUnwritable = sqlite3.OperationalError


class DamagedStore(LoadError):
    pass


class NotNow(StoreUnwritable):
    """The same transaction may well succeed in a moment."""


class BadRecord(StoreError):
    """One job cannot be read or handled. It is among the `suspects`, and about to be set aside."""


class EffectFailed(Exception):
    """A bug of ours. It is no `StoreError`, because the transaction was committed and must not be tried again."""


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class Database:
    def __init__(self, state_dir: str, notifier: Notifier) -> None:
        self.state_dir = state_dir
        self.notifier = notifier
        self.path = os.path.join(state_dir, NAME)
        self.is_writer = False
        self.files: Files | None = None  # From the first time that it is the writer.
        self.trouble: str | None = None  # Why the last write failed.
        self.doubt: str | None = None  # Why nothing is written until the store has been checked.
        self.last_failure = "", -math.inf  # Of a worker, and when. It tries again each second.
        self.suspects: dict[str, str] = {}  # What each bad record raised, by the id of its job.
        self.has_stale_secrets = False  # In the write-ahead log.
        self.on_alarm: Callable[[], None] = lambda: None  # For news of `trouble`, `doubt` or `suspects`.
        self._syncs = False
        self._lock: io.FileIO | None = None
        self._reading = threading.local()
        self._aside_lock = threading.Lock()
        self._effects: list[Callable[[], object]] = []
        self._undos: list[Callable[[], object]] = []
        self.before_commit: Callable[[], None] = lambda: None
        self._depth = 0
        self._has_written = False
        self._made_path = os.path.join(state_dir, MADE)
        with self.readable():
            self._open_lock()  # Now, so that a daemon that could not write fails as it loads.
            self._notice_loss()
            self._connect()
            oldest_reader = self._version and self.value("SELECT value FROM facts WHERE name = 'oldest_reader'")
            if oldest_reader and msgspec.json.decode(oldest_reader, type=int) > READER:
                raise LoadError("version", f"{self.path} was written by a much newer instar; upgrade to that")

    def _connect(self) -> None:
        self.connection = self._reading.connection = sqlite3.connect(self.path, isolation_level=None, timeout=5)
        self._aside = sqlite3.connect(self.path, isolation_level=None, timeout=0, check_same_thread=False)
        self._inode = os.stat(self.path).st_ino
        self.sync(self._syncs)
        self.connection.executescript(f"""
            PRAGMA temp_store = MEMORY;  -- Or a savepoint would need room in /tmp.
            PRAGMA cache_spill = OFF;  -- Only a commit may change the files.
            PRAGMA secure_delete = ON;
            PRAGMA journal_size_limit = {2 * WAL_BYTES};
        """)
        self._version: int = self.value("PRAGMA user_version")

    def sync(self, each_commit: bool) -> None:
        self._syncs = each_commit
        self.connection.execute(f"PRAGMA synchronous = {'FULL' if each_commit else 'NORMAL'}")

    def reopen(self) -> None:
        """The path names another file now."""
        with self._aside_lock:
            self.connection.close()
            self._aside.close()
            if self.files:
                self.files.close()
            self.files = self.doubt = self.trouble = None
            self._connect()
            self._begin_to_write()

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
            kind = DamagedStore if _code(error) in _DAMAGE else LoadError
            raise kind("store", f"cannot use the store {self.path}: {error}") from None

    def check(self) -> None:
        """Reads all of it."""
        if (finding := self.value("PRAGMA quick_check(1)")) != "ok":
            raise DamagedStore("store", f"the store {self.path} is damaged: {finding.splitlines()[-1]}")

    @property
    def exists(self) -> bool:
        return self._version > 0

    def _open_lock(self) -> io.FileIO:
        """It stays open, as the folder may be unwritable by the time that we need it again."""
        path = os.path.join(self.state_dir, "writer.lock")
        try:
            if self._lock is None or not linux.is_file_at(self._lock.fileno(), path):
                os.makedirs(self.state_dir, 0o700, exist_ok=True)
                self._lock = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
        except OSError as error:
            if self._lock is None:
                raise LoadError("store", f"cannot write to {self.state_dir}: {error.strerror}") from None
        return self._lock

    def keep_lock(self) -> None:
        """For when its file may have been deleted."""
        if (holder := linux.try_lock(self._open_lock().fileno())) is not None:
            raise StoreUnwritable(f"{self.state_dir} was deleted, and daemon {holder} has made it anew")

    def try_acquire(self) -> int | None:
        """Become the one writer and return None, or return the pid of the one that is."""
        if (holder := linux.try_lock(self._open_lock().fileno())) is not None:
            return holder
        self.is_writer = True
        if os.path.exists(self.path) and os.stat(self.path).st_ino != self._inode:  # The last writer has mended it.
            self.reopen()
        else:
            self._begin_to_write()
        return None

    def _begin_to_write(self) -> None:
        if self._version < VERSION:
            self.connection.execute("PRAGMA journal_mode = WAL")
            self.connection.executescript(f"BEGIN; {SCHEMA}; PRAGMA user_version = {VERSION}; COMMIT;")
            self._version = VERSION
        self.prepare_to_write()
        self.connection.execute(f"PRAGMA busy_timeout = {_WRITER_PATIENCE_MS}")
        if self.files:
            self.files.note()

    def prepare_to_write(self) -> None:
        """A successor does this as it loads, which keeps it out of the pause."""
        if self.files is None and self.exists:
            self._aside.execute("SELECT count(*) FROM facts").fetchall()  # On a frozen disk it could not open the log.
            with contextlib.suppress(OSError):
                self.files = Files(self.path)
                os.close(os.open(self._made_path, os.O_WRONLY | os.O_CREAT, 0o600))

    def release(self) -> None:
        if self.is_writer and self._lock:
            self.is_writer = False
            fcntl.lockf(self._lock, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def reading_aside(self) -> Iterator[None]:
        """For one other thread, which then reads what was last committed."""
        with self._aside_lock:
            self._reading.connection = self._aside
            self._aside.execute("BEGIN")
            try:
                yield
            finally:
                self._aside.rollback()

    @property
    def is_reading_aside(self) -> bool:
        return self._reading.connection is not self.connection

    def look(self) -> bool:
        """Whether the files are as we left them. If not, they must be checked before the next commit."""
        if self.is_writer and self.files and not self.doubt and not self.files.are_untouched():
            self.put_in_doubt("another program has changed or deleted its files")
        return self.doubt is None

    def put_in_doubt(self, why: str) -> None:
        if self.is_writer and self.files:
            self.doubt = why
            self.on_alarm()

    def suspect(self, id: str, error: Exception) -> BadRecord:
        """Returns the error to raise."""
        if id not in self.suspects:
            log.error("the record of job %s is bad", id, exc_info=error)
            self.suspects[id] = f"{type(error).__name__}: {error}"[:200]
        self.on_alarm()
        return BadRecord(f"the record of job {id} is bad, and is being set aside; try again")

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
            if self._depth == 1:
                self.before_commit()
            if has_savepoint:
                self.write("RELEASE inner")
            elif self._depth == 1 and self._has_written:
                self._commit()
        except BaseException as error:
            del self._effects[effects:]
            self._roll_back(has_savepoint, undos)
            if isinstance(error, sqlite3.Error):
                self._take_note_of(error)
            raise
        finally:
            self._depth -= 1
        if not self._depth:
            self._undos.clear()
            self._perform_effects()

    def _commit(self) -> None:
        if not self.look():
            raise NotNow(self.trouble or f"it is being checked, as {self.doubt}")
        try:
            self.write("COMMIT")
        finally:
            if self.files:
                self.files.note()
        self._has_written, self.trouble = False, None
        # The first read after a commit writes to the shared memory, which would block if the disk froze meanwhile.
        self.connection.execute("PRAGMA data_version").fetchall()

    def _take_note_of(self, error: sqlite3.Error) -> None:
        if _code(error) in _DAMAGE:
            self.put_in_doubt(str(error))
        elif isinstance(error, StoreUnwritable) and not self.doubt:
            self.trouble = str(error)
            self.on_alarm()

    def _roll_back(self, has_savepoint: bool, undos: int) -> None:
        try:
            if not has_savepoint:
                self._has_written = False
                self.connection.rollback()
            elif self.connection.in_transaction:
                self.connection.execute("ROLLBACK TO inner")
                self.connection.execute("RELEASE inner")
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

    @property
    def is_in_transaction(self) -> bool:
        return self._depth > 0

    def on_rollback(self, undo: Callable[[], object]) -> None:
        """For what had to be done, outside the store, before the commit."""
        assert self._depth
        self._undos.append(undo)

    def announce(self, topic: Hashable) -> None:
        """Wake whoever waits for `topic`, after the commit."""
        self.after_commit(functools.partial(self.notifier.notify, topic))

    def write(self, sql: str, *parameters: object) -> sqlite3.Cursor:
        if not (self._has_written and self.connection.in_transaction):
            self._begin()
        return self.connection.execute(sql, parameters)

    def write_each(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        if not (self._has_written and self.connection.in_transaction):
            self._begin()
        self.connection.executemany(sql, rows)

    def _begin(self) -> None:
        if not self._depth:
            raise RuntimeError("a write needs a transaction")
        if self._has_written:  # On a full disk SQLite may undo all of it, not just one statement.
            raise StoreUnwritable("an earlier error has ended the transaction")
        if not self.is_writer:
            raise RuntimeError("this generation does not hold the writer's lock")
        try:
            self.connection.execute("BEGIN IMMEDIATE")
        except StoreUnwritable as error:
            if _code(error) == sqlite3.SQLITE_BUSY:
                raise NotNow("another program holds its write lock") from None
            raise
        self._has_written = True

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        try:
            rows: list[Any] = self._reading.connection.execute(sql, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            if _code(error) in _DAMAGE and not self.is_reading_aside:
                self.put_in_doubt(str(error))
            raise
        return rows

    @contextlib.contextmanager
    def scan(self, sql: str, *parameters: object) -> Iterator[Iterator[Any]]:
        """For a query that may be left half read, which would hold on to an old snapshot."""
        with contextlib.closing(self._reading.connection.execute(sql, parameters)) as cursor:
            yield cursor

    def value(self, sql: str, *parameters: object) -> Any:
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None
