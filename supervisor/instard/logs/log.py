"""Reading a log, while the keeper may be writing it. `keeper.logs` has the format."""

import bisect
import contextlib
import os
from collections.abc import Callable

from msgspec import Struct

from instar._units import MAX_INSTANCES
from instard.keeper.logs import FRAMING, HEADER, MAX_ENTRY_BYTES, TRAILER, segments

PROXY_INDEX = MAX_INSTANCES  # In a service's log, as no instance has it.
_BLOCK_BYTES = 2 * (MAX_ENTRY_BYTES + FRAMING)
_ENTRIES_PER_STEP = 1000


def folder_of(state_dir: str, name: str) -> str:
    return f"{state_dir}/logs/{name}"


class Entry(Struct):
    start: int
    end: int
    at: float
    number: int
    index: int
    stream: int
    data: bytes


class Log:
    """A view of the segments that exist when it is made. Each method does a bounded amount of work."""

    def __init__(self, state_dir: str, name: str, written_to: int = 0) -> None:
        """What cannot be read below `written_to` has been deleted or damaged, and is not to be waited for."""
        self._written_to = written_to
        self.folder = folder_of(state_dir, name)
        self._starts = segments(self.folder)

    @property
    def oldest(self) -> int:
        return self._starts[0] if self._starts else 0

    def end(self) -> int:
        with contextlib.suppress(FileNotFoundError, IndexError):
            return max(self._starts[-1] + os.stat(f"{self.folder}/{self._starts[-1]}").st_size, self._written_to)
        return max(self.oldest, self._written_to)

    def why_missing(self, offset: int) -> str:
        if offset < min(segments(self.folder), default=0):  # Listed anew, as the keeper may just have deleted one.
            return "its log is capped"
        return "it was lost to a full disk or a killed keeper, or has been deleted"

    def start_of(self, unix_time: float) -> int:
        """An offset before which all is older."""
        for start in self._starts[:-1]:
            with contextlib.suppress(FileNotFoundError):
                if os.stat(f"{self.folder}/{start}").st_mtime + 1 >= unix_time:  # File times are coarse.
                    return start
        return self._starts[-1] if self._starts else 0

    def _block(self, start: int, offset: int, length: int) -> bytes:
        with open(f"{self.folder}/{start}", "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset - start)

    def after(self, offset: int, most: int = _ENTRIES_PER_STEP) -> tuple[list[Entry], int, bool]:
        """Some entries, the offset to go on from, and whether anything was skipped because it is gone."""
        position = bisect.bisect_right(self._starts, offset)
        following = self._starts[position] if position < len(self._starts) else self._written_to
        try:
            block = self._block(self._starts[position - 1], offset, _BLOCK_BYTES) if position else b""
        except FileNotFoundError:
            block = b""
        entries, at = list[Entry](), 0
        while len(entries) < most and (entry := _parse(block, at, offset)):
            entries.append(entry)
            at = entry.end - offset
        if entries or following <= offset:
            return entries, offset + at, False
        return [], following, True

    def before(self, offset: int, most: int = _ENTRIES_PER_STEP) -> tuple[list[Entry], int]:
        """Some entries, the latest first, and the offset to go back from."""
        if not (position := bisect.bisect_left(self._starts, offset)):
            return [], offset
        start = self._starts[position - 1]
        base = max(start, offset - _BLOCK_BYTES)
        try:
            block = self._block(start, base, offset - base)
        except FileNotFoundError:
            return [], start
        entries, at = list[Entry](), len(block)
        while len(entries) < most and at >= FRAMING:
            begin = at - FRAMING - TRAILER.unpack_from(block, at - TRAILER.size)[0]
            if begin >= 0 and (entry := _parse(block, begin, base)) and entry.end == base + at:
                entries.append(entry)
                at = begin
            elif entries or len(block) - at > MAX_ENTRY_BYTES + FRAMING:
                break
            else:
                at -= 1  # The last entry is torn, or still being written.
        return entries, entries[-1].start if entries else start

    def last_words(self, size: int, wanted: Callable[[Entry], bool]) -> str:
        found, offset = b"", self.end()
        for _ in range(32):
            entries, offset = self.before(offset)
            found = b"".join(entry.data for entry in reversed(entries) if wanted(entry)) + found
            if len(found) >= size or offset <= self.oldest:
                break
        return found[-size:].decode(errors="replace").strip()


def _parse(block: bytes, at: int, base: int) -> Entry | None:
    if at + FRAMING > len(block):
        return None
    size, when, number, index, stream = HEADER.unpack_from(block, at)
    end = at + FRAMING + size
    if not size or end > len(block) or stream > 1 or TRAILER.unpack_from(block, end - TRAILER.size)[0] != size:
        return None
    return Entry(base + at, base + end, when, number, index, stream, block[at + HEADER.size : end - TRAILER.size])
