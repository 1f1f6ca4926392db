"""The files that a generation was loaded from, kept so that it can be loaded again when they have changed."""

import errno
import glob
import os
import stat

from msgspec import Struct

from instard.trust import require_trusted

MAX_FILE_BYTES = 4 << 20
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # A FIFO must not hang the load.


class Sources(Struct):
    """Reads the disk and records it. Once `stored`, it replays the record instead."""

    root: str
    root_required: bool
    files: dict[str, bytes] = {}
    globs: dict[str, list[str]] = {}
    stored: bool = False

    def read(self, path: str, owner: int | None = None) -> bytes:
        """A file that belongs to `owner` need not be out of other users' reach."""
        if path not in self.files:
            if self.stored:
                raise FileNotFoundError(errno.ENOENT, "not in the stored config", path)
            self.files[path] = _read_file(path, owner)
        return self.files[path]

    def expand(self, folder: str, pattern: str) -> list[str]:
        whole = os.path.join(glob.escape(folder), pattern)
        if not glob.has_magic(pattern):
            return [os.path.normpath(os.path.join(folder, pattern))]
        if not self.stored:
            self.globs[whole] = sorted(os.path.normpath(path) for path in glob.glob(whole))
        return self.globs.get(whole, [])


def _read_file(path: str, owner: int | None) -> bytes:
    if not owner or os.stat(path).st_uid != owner:
        require_trusted(path)
    fd = os.open(path, _FLAGS)
    try:
        if not owner or os.fstat(fd).st_uid != owner:
            require_trusted(path)  # We check again, as someone may have made the file in a sticky folder just now.
            if not os.path.samestat(os.fstat(fd), os.stat(path)) and os.fstat(fd).st_nlink:
                raise OSError(errno.ESTALE, "it was replaced while it was read; try again", path)
        return _read_open(fd, path)
    finally:
        os.close(fd)


def read_regular(path: str) -> bytes:
    """Whoever owns it, so only to compare it."""
    fd = os.open(path, _FLAGS)
    try:
        return _read_open(fd, path)
    finally:
        os.close(fd)


def _read_open(fd: int, path: str) -> bytes:
    if not stat.S_ISREG(os.fstat(fd).st_mode) and path != os.devnull:
        raise OSError(errno.EINVAL, "not a regular file", path)
    with open(fd, "rb", closefd=False) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, "larger than the limit of 4 MiB", path)
    return data
