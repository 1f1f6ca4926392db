"""The store's two files: whether they are as we left them, and room for them on a full disk."""

import contextlib
import os
import time

from instard import linux

NAME = "instar.db"
MADE = "store.made"  # SQLite takes an empty file for a new store. This one says that it was not.
WAL_BYTES = 5 << 20  # SQLite starts the write-ahead log anew once it has 4 MB.
_SPARE_BYTES = 2 << 20

_Mark = tuple[int, int, int]  # The inode, the size and the time of the last change; all 0 if there is no such file.


def set_aside(state_dir: str) -> str:
    os.makedirs(folder := os.path.join(state_dir, time.strftime("damaged-%Y%m%dT%H%M%S")), exist_ok=True)
    for name in (f"{NAME}-wal", f"{NAME}-shm", NAME, MADE):
        with contextlib.suppress(FileNotFoundError):
            os.rename(os.path.join(state_dir, name), os.path.join(folder, name))
    return folder


def _mark(path: str) -> _Mark:
    try:
        info = os.stat(path)
    except FileNotFoundError:
        return 0, 0, 0
    return info.st_ino, info.st_size, info.st_mtime_ns


class Files:
    """Those of one connection, which has opened both. Close that first: closing any descriptor drops its locks."""

    def __init__(self, path: str) -> None:
        self._paths = path, f"{path}-wal"
        self._files = [open(each, "r+b", buffering=0) for each in self._paths]  # noqa: SIM115
        self._inodes = [os.fstat(each.fileno()).st_ino for each in self._files]
        self._marks: list[_Mark] = [(0, 0, 0)] * 2  # Until the first `note`.

    def _look(self) -> list[_Mark]:
        return [_mark(self._paths[0]), _mark(self._paths[1])]

    @property
    def wal_bytes(self) -> int:
        return self._marks[1][1]

    def size(self) -> int:
        """Of both, even if they have been deleted."""
        return sum(os.fstat(each.fileno()).st_size for each in self._files)

    def are_in_place(self) -> bool:
        return [inode for inode, _, _ in self._look()] == self._inodes

    def has(self, path: str) -> bool:
        return _mark(path)[0] in self._inodes

    def are_untouched(self) -> bool:
        """Since the last `note`."""
        return self._look() == self._marks and [self._marks[0][0], self._marks[1][0]] == self._inodes

    def note(self) -> None:
        before, self._marks = self._marks, self._look()
        if before[0] != self._marks[0]:  # Each checkpoint truncates the file, which frees what lies beyond its end.
            self.reserve()

    def reserve(self) -> None:
        """Blocks beyond the end of each file are ours, whoever fills the disk. Not every file system can do that."""
        size = os.fstat(self._files[0].fileno()).st_size
        with contextlib.suppress(OSError):
            linux.reserve_blocks(self._files[1].fileno(), 0, WAL_BYTES)
            linux.reserve_blocks(self._files[0].fileno(), size, _SPARE_BYTES)
        self._marks = self._look()

    def close(self) -> None:
        for each in self._files:
            each.close()
