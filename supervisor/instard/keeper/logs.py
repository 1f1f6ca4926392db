"""The format of a log, and its writer.

A log is a folder of segments, each named by the offset at which it starts in all that was ever written.
So an offset is a cursor that stays valid when older segments are deleted. A segment holds entries: a
header, the bytes of one read, and their number again, by which it can be read backwards. Where output could not
be stored, the next segment starts beyond the end of the last, which readers of every release see as a gap.
"""

import contextlib
import errno
import os
import struct
import time
from collections.abc import Callable, Sequence

HEADER = struct.Struct("<IdQHB")  # Bytes, Unix time, an instance's job number and index, and the stream.
TRAILER = struct.Struct("<I")
FRAMING = HEADER.size + TRAILER.size
MAX_ENTRY_BYTES = 1 << 16
_SEGMENTS = 8


def segments(folder: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except (FileNotFoundError, NotADirectoryError):
        return []


def delete(folder: str) -> None:
    with contextlib.suppress(OSError):
        for start in segments(folder):
            os.unlink(f"{folder}/{start}")
        os.rmdir(folder)


def entry_bytes(cap: int) -> int:
    return min(cap // _SEGMENTS - FRAMING, MAX_ENTRY_BYTES)


class Writer:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._starts = segments(folder)
        self.end = 0
        self._hole: int | None = None  # Where the output began to go missing, until a segment shows it.
        self._skipped_to: int | None = None
        if self._starts:
            with contextlib.suppress(OSError), open(f"{folder}/{self._starts[-1]}", "r+b") as file:
                size = file.seek(0, os.SEEK_END)
                self.end = self._starts[-1] + size
                if size and not _ends_whole(file.fileno(), size):
                    self._mend(file.fileno(), size)

    @property
    def oldest(self) -> int:
        return self._starts[0] if self._starts else 0

    @property
    def has_unshown_hole(self) -> bool:
        return self._hole is not None

    def _mend(self, fd: int, size: int) -> None:
        """A keeper was killed in mid-entry. What it had taken from the FIFO is in the file, and the rest is not."""
        segment, start = os.pread(fd, size, 0), 0
        while start + HEADER.size <= size:
            length, *fields = HEADER.unpack_from(segment, start)
            end = start + FRAMING + length
            if not 0 < length <= MAX_ENTRY_BYTES or fields[-1] > 1:
                break
            if end > size:
                self.end = self._starts[-1] + start
                self._seal(fd, min(length, size - start - HEADER.size), length, fields)
                return
            if TRAILER.unpack_from(segment, end - TRAILER.size)[0] != length:
                break
            start = end
        self._starts.append(self.end)  # Once another segment follows, readers see the damaged rest as a gap.
        os.close(self._open())

    def append(self, data: bytes, cap: int, number: int, index: int, stream: int, keep: int | None = None) -> None:
        """Stores all of `data` or none. What comes after the offset `keep` stays, even beyond the cap."""
        self.transfer(len(data), lambda fd, at: _write(fd, data, at), cap, (number, index, stream), keep)

    def transfer(
        self, size: int, put: Callable[[int, int], int], cap: int, source: tuple[int, int, int], keep: int | None
    ) -> None:
        """`put` writes up to `size` bytes at a position of a file, and says how many. On OSError, none is stored."""
        self.show_hole()
        end = self.end + FRAMING + size
        if not self._starts or (end - self._starts[-1] > cap // _SEGMENTS and self._starts[-1] != self.end):
            self._starts.append(self.end)
        while len(self._starts) > 1 and end - self._starts[0] > cap and (keep is None or self._starts[1] <= keep):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{self._starts.pop(0)}")
        fd = self._open()
        fields = (time.time(), *source)
        at = self.end - self._starts[-1]
        try:
            _write(fd, HEADER.pack(size, *fields), at)
            self._seal(fd, put(fd, at + HEADER.size), size, fields)
        except OSError:
            os.ftruncate(fd, at)
            raise
        finally:
            os.close(fd)

    def _seal(self, fd: int, size: int, announced: int, fields: Sequence[float]) -> None:
        at = self.end - self._starts[-1]
        if not size:
            os.ftruncate(fd, at)
            return
        if size != announced:
            _write(fd, HEADER.pack(size, *fields), at)
        _write(fd, TRAILER.pack(size), at + HEADER.size + size)
        self.end += FRAMING + size

    def skip(self) -> None:
        """Output is lost here. One skipped offset stands for all that is lost until more is stored."""
        if self.end != self._skipped_to:
            self.skip_to(self.end + 1)

    def skip_to(self, end: int) -> None:
        if end > self.end:
            if self._hole is None:
                self._hole = self.end
            self.end = self._skipped_to = end
            with contextlib.suppress(OSError):
                self.show_hole()

    def show_hole(self) -> None:
        """A segment must come before the hole, or readers would think that the cap deleted what is missing."""
        if self._hole is not None:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            for start in (self._starts[-1] if self._starts else self._hole, self.end):
                os.close(os.open(f"{self._folder}/{start}", os.O_WRONLY | os.O_CREAT, 0o600))
                if start not in self._starts:
                    self._starts.append(start)
            self._hole = None

    def _open(self) -> int:
        try:
            return os.open(f"{self._folder}/{self._starts[-1]}", os.O_WRONLY)
        except FileNotFoundError:  # The segment is new, or someone has deleted it.
            os.makedirs(self._folder, 0o700, exist_ok=True)
            self._starts[-1] = self.end
            return os.open(f"{self._folder}/{self.end}", os.O_WRONLY | os.O_CREAT, 0o600)


def _write(fd: int, data: bytes, at: int) -> int:
    if os.pwrite(fd, data, at) != len(data):
        raise OSError(errno.ENOSPC, "the disk is full")
    return len(data)


def _ends_whole(fd: int, size: int) -> bool:
    if size < FRAMING:
        return False
    trailer = os.pread(fd, TRAILER.size, size - TRAILER.size)
    start = size - FRAMING - TRAILER.unpack(trailer)[0]
    return 0 <= start < size - FRAMING and os.pread(fd, TRAILER.size, start) == trailer
