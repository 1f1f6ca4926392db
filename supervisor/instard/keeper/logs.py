"""The format of a log, and its writer.

A log is a folder of segments, each named by the offset at which it starts in all that was ever written.
So an offset is a cursor that stays valid when older segments are deleted. A segment holds entries: a
header, the bytes of one read, and their number again, by which it can be read backwards.
"""

import contextlib
import os
import struct
import time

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
        if self._starts:
            with contextlib.suppress(OSError), open(f"{folder}/{self._starts[-1]}", "rb") as file:
                self.end = self._starts[-1] + (size := file.seek(0, os.SEEK_END))
                if size and not _ends_whole(file.fileno(), size):  # Readers skip the rest of a segment that has a next.
                    self._starts.append(self.end)
                    os.close(self._open())

    def append(self, data: bytes, cap: int, number: int, index: int, stream: int) -> None:
        """Whole or not at all."""
        entry = HEADER.pack(len(data), time.time(), number, index, stream) + data + TRAILER.pack(len(data))
        if not self._starts or self.end + len(entry) - self._starts[-1] > cap // _SEGMENTS:
            self._starts += [self.end] * (self.end not in self._starts)
        while len(self._starts) > 1 and self.end + len(entry) - self._starts[0] > cap:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{self._starts.pop(0)}")
        fd = self._open()
        try:
            if os.pwrite(fd, entry, self.end - self._starts[-1]) != len(entry):
                os.ftruncate(fd, self.end - self._starts[-1])
                raise OSError(0, "the disk is full")
        finally:
            os.close(fd)
        self.end += len(entry)

    def _open(self) -> int:
        try:
            return os.open(f"{self._folder}/{self._starts[-1]}", os.O_WRONLY)
        except FileNotFoundError:  # It is new, or someone has deleted it.
            os.makedirs(self._folder, 0o700, exist_ok=True)
            self._starts[-1] = self.end
            return os.open(f"{self._folder}/{self.end}", os.O_WRONLY | os.O_CREAT, 0o600)


def _ends_whole(fd: int, size: int) -> bool:
    if size < FRAMING:
        return False
    trailer = os.pread(fd, TRAILER.size, size - TRAILER.size)
    start = size - FRAMING - TRAILER.unpack(trailer)[0]
    return start >= 0 and os.pread(fd, TRAILER.size, start) == trailer
