"""The keeper's children on disk, for the keeper that follows a killed one.

One JSON object a line; the last line about a child counts. Nothing is synced: this guards against the
death of a process, and after a power cut the children are dead too.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SLACK_LINES = 2000


class Journal:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "journal")
        self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._lines = 0

    def read(self) -> list[dict[str, Any]]:
        latest: dict[str, dict[str, Any]] = {}
        with open(self._path, "rb") as file:
            for line in file:
                self._lines += 1
                try:
                    entry = json.loads(line)
                    latest[entry["id"]] = entry
                except (ValueError, TypeError, KeyError):
                    continue  # A full disk or a power cut has torn this line.
        return [entry for entry in latest.values() if not entry.get("forgotten")]

    def append(self, entry: dict[str, Any]) -> None:
        self._lines += 1
        _write(self._fd, _line(entry))

    def is_deleted(self) -> bool:
        return os.fstat(self._fd).st_nlink == 0

    def is_bloated(self, live: int) -> bool:
        return self._lines > _SLACK_LINES + 4 * live

    def rewrite(self, entries: Iterable[dict[str, Any]]) -> None:
        self._lines = 0  # Even a failure resets the count, so that a full disk is not tried again for every line.
        fd = os.open(self._path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        try:
            _write(fd, b"".join(map(_line, entries)))
            os.replace(self._path + ".new", self._path)
            fd, self._fd = self._fd, fd
        finally:
            os.close(fd)


def _line(entry: dict[str, Any]) -> bytes:
    return b"\n" + json.dumps(entry).encode()  # The newline comes first, to end a torn line.


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
