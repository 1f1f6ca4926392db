"""Copying what can still be read of a store that is damaged or deleted, through a connection that has it open."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from instard.store.schema import SCHEMA, VERSION

_MISSES = 1000


def is_sound(path: str) -> bool:
    """With a connection of its own, whose cache hides nothing. Raises OperationalError if it cannot tell.

    The quick check would pass an index that lacks a row, and the statement that found that would fail for ever.
    """
    try:
        with contextlib.closing(sqlite3.connect(path)) as fresh:
            has_tables = fresh.execute("PRAGMA user_version").fetchone()[0] > 0
            return has_tables and fresh.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
    except sqlite3.OperationalError:
        raise
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return False


def copy(source: sqlite3.Connection, path: str) -> set[str] | None:
    """None if the copy is whole. Otherwise it has the fact `rescued`, and this gives the tables that may lack rows."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as target:
        target.execute("PRAGMA journal_mode = OFF")
        is_whole = _clone(source, target)
    if not is_whole:
        os.unlink(path)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as target:
        if not is_whole:
            target.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {SCHEMA}; PRAGMA user_version = {VERSION}")
            torn = _copy_rows(source, target)
            target.execute("REPLACE INTO facts (name, value) VALUES ('rescued', CAST('true' AS BLOB))")
            target.execute("COMMIT")
        target.execute("PRAGMA journal_mode = WAL")
    return None if is_whole else torn


def _clone(source: sqlite3.Connection, target: sqlite3.Connection) -> bool:
    try:
        source.backup(target)
        return target.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)] and bool(_tables(target))
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
            raise
        return False


def _tables(connection: sqlite3.Connection) -> list[tuple[str, str]]:
    return connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()


def _copy_rows(source: sqlite3.Connection, target: sqlite3.Connection) -> set[str]:
    torn = set()
    for table, definition in _tables(target):
        columns = [name for (name,) in target.execute("SELECT name FROM pragma_table_info(?)", (table,))]
        has_rowid = "WITHOUT ROWID" not in definition
        query = f"SELECT {'rowid' if has_rowid else 0}, {', '.join(columns)} FROM {table}"
        insert = f"INSERT OR IGNORE INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        rows = _around_damage(source, query) if has_rowid else _until_damage(source, query)
        copied = target.executemany(insert, (row[1:] for row in rows)).rowcount
        if next(_until_damage(source, f"SELECT count(*) FROM {table} NOT INDEXED"), None) != (copied,):
            torn.add(table)
    return torn


def _until_damage(source: sqlite3.Connection, query: str, *parameters: object) -> Iterator[Any]:
    with contextlib.suppress(sqlite3.DatabaseError, UnicodeDecodeError):
        yield from source.execute(query, parameters)


def _around_damage(source: sqlite3.Connection, query: str) -> Iterator[Any]:
    """After each damaged page, it looks for the next row that can be reached, in steps that grow."""
    number, misses = 0, 0
    while misses < _MISSES:
        try:
            for row in source.execute(f"{query} WHERE rowid > ? ORDER BY rowid", (number,)):
                number, misses = row[0], 0
                yield row
            return
        except (sqlite3.DatabaseError, UnicodeDecodeError):
            misses += 1
            number += math.ceil(1.02**misses) if misses > _MISSES // 10 else 1
