"""A child's output: a FIFO for each stream, copied into a log. The instances of a service share one log.

The child holds its end read-write, so it gets no SIGPIPE while there is no keeper, and the next keeper
reads on. A log exists only once there is something in it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable

from instard import linux
from instard.keeper import logs
from instard.keeper.loop import Loop
from instard.keeper.room import Room
from instard.stderr import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Child = dict[str, Any]

STREAMS = ("out", "err")
_FLUSH_BYTES = 2 << 20  # Twice what a pipe can hold. A flush needs a bound, as a leftover process may write on.
_DEFAULT_CAP = 1 << 20
_READER_WAIT_SECONDS = 60.0


class Outputs:
    def __init__(self, folder: str, logs_folder: str, loop: Loop, send: Callable[[dict[str, Any]], None]) -> None:
        self.fifos = os.path.join(folder, "fifos")
        self._logs = logs_folder
        self._loop = loop
        self._send = send
        self._open: dict[str, dict[str, int]] = {}
        self._writers: dict[str, logs.Writer] = {}
        self._watched: set[str] = set()
        self._paused: set[int] = set()
        self._spliced: set[int] = set()
        self._failing = False
        self.room = Room(logs_folder)
        os.makedirs(self.fifos, exist_ok=True)

    def create(self, child: Child, stream: str, uid: int) -> int:
        """Returns the child's end of the FIFO."""
        path = f"{self.fifos}/{child['id']}.{stream}"
        try:
            os.mkfifo(path, 0o600)
        except FileExistsError:
            os.unlink(path)
            os.mkfifo(path, 0o600)
        except FileNotFoundError:  # A cleaner has taken the empty folder.
            os.makedirs(self.fifos, 0o700)
            os.mkfifo(path, 0o600)
        if uid != os.geteuid():
            os.chown(path, uid, -1)  # Otherwise the child could not open /dev/stdout.
        self.adopt(child, stream, os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        return os.open(path, os.O_RDWR)

    def reopen(self, child: Child, *, same_boot: bool) -> None:
        for stream in STREAMS:
            with contextlib.suppress(FileNotFoundError):
                self.adopt(child, stream, os.open(f"{self.fifos}/{child['id']}.{stream}", os.O_RDONLY | os.O_NONBLOCK))
        self.restore_gap(child)
        for stream, fd in list(self.fds(child["id"]).items()):
            # Its writers ended while there was no keeper, and a FIFO that nobody holds forgets what is in it.
            if same_boot and not self._pump(child, stream) and fd not in self.fds(child["id"]).values():
                self.lose(child)

    def restore_gap(self, child: Child) -> None:
        """On a full disk, the log itself may not show the child's gap yet."""
        if "gap" in child:
            self.writer(log_of(child)).skip_to(child["gap"])

    def extent_of(self, child: Child) -> dict[str, int]:
        """Nothing for an instance, which has no log of its own."""
        writer = None if _is_instance(child) else self._writers.get(log_of(child))
        return {"end": writer.end, "kept": writer.end - writer.oldest} if writer else {"end": 0}

    def adopt(self, child: Child, stream: str, fd: int) -> None:
        if stat.S_ISFIFO(os.fstat(fd).st_mode):
            self._spliced.add(fd)
        self._open.setdefault(child["id"], {})[stream] = fd
        self._loop.watch(fd, functools.partial(self._on_readable, child, stream))

    def fds(self, id: str) -> dict[str, int]:
        return self._open.get(id, {})

    def any_open(self) -> bool:
        """Also true while only the leftovers of a child can still write."""
        return bool(self._open)

    def writer(self, name: str) -> logs.Writer:
        if name not in self._writers:
            self._writers[name] = logs.Writer(f"{self._logs}/{name}")
        return self._writers[name]

    def watch(self, name: str, end: int) -> None:
        if self.writer(name).end > end:
            self._send({"op": "output", "id": name, "end": self.writer(name).end})
        else:
            self._watched.add(name)

    def flush(self, child: Child) -> None:
        """Store what is in the FIFOs. One that still has a writer stays open."""
        self._unpause(child)
        for stream in list(self.fds(child["id"])):
            self._flush_stream(child, stream)

    def close(self, child: Child) -> None:
        """Flush the FIFOs and close them, even one that still has a writer."""
        self._unpause(child)
        for stream in list(self.fds(child["id"])):
            self._flush_stream(child, stream)
            if stream in self.fds(child["id"]):
                self._close_stream(child["id"], stream)

    def _flush_stream(self, child: Child, stream: str) -> None:
        left = _FLUSH_BYTES
        while left > 0 and (moved := self._pump(child, stream)):
            left -= moved

    def forget(self, child: Child, *, delete: bool) -> None:
        self.close(child)
        if (writer := self._writers.pop(log_of(child), None)) and not delete:
            try:
                writer.show_hole()
            except OSError:
                if _is_instance(child):  # The service's other instances go on from its end.
                    self._writers[child["log"]] = writer
        self.room.note(log_of(child), None, 0)
        self._watched.discard(child["id"])
        if delete:
            logs.delete(f"{self._logs}/{child['id']}")

    def set_reader_offset(self, child: Child, offset: int | None) -> None:
        """Make the child wait, rather than delete what comes after `offset`."""
        child["hold"] = offset
        self._unpause(child)

    def _unpause(self, child: Child) -> None:
        for stream, fd in self.fds(child["id"]).items():
            if fd in self._paused:
                self._paused.remove(fd)
                self._loop.watch(fd, functools.partial(self._on_readable, child, stream))

    def _on_readable(self, child: Child, stream: str) -> None:
        reader_offset = child.get("hold")
        if reader_offset is None or self.writer(log_of(child)).end - reader_offset < self._cap(child) // 2:
            self._pump(child, stream)
            return

        def give_up() -> None:
            if child.get("hold") == reader_offset:  # Its reader has gone, and the work comes first.
                self.set_reader_offset(child, None)

        if "exit" in child:
            child["held_leftovers"] = True
        fd = self._open[child["id"]][stream]
        self._paused.add(fd)
        self._loop.unwatch(fd)
        self._loop.later(_READER_WAIT_SECONDS, give_up)

    def _pump(self, child: Child, stream: str) -> int:
        """Returns how many bytes it took."""
        name = log_of(child)
        if not (taken := self._splice(child, stream) or self._copy(child, stream)):
            return 0
        writer = self.writer(name)
        self.room.note(name, child.get("owner"), writer.end - writer.oldest)
        if name in self._watched:
            self._watched.remove(name)
            self._send({"op": "output", "id": name})
        return taken

    def _cap(self, child: Child) -> int:
        return self.room.cap_for(log_of(child), child, child.get("cap", _DEFAULT_CAP))

    def _splice(self, child: Child, stream: str) -> int:
        """The bytes never pass through our memory, where kill -9 would lose them. Returns 0 if `_copy` must try."""
        fd = self._open[child["id"]][stream]
        cap = self._cap(child)
        if fd not in self._spliced or not (size := min(linux.unread_bytes(fd), logs.entry_bytes(cap))):
            return 0
        taken = 0

        def put(file: int, position: int) -> int:
            nonlocal taken
            taken = linux.splice(fd, file, position, size)
            return taken

        try:
            self.room.require_free_space(child)
            self.writer(log_of(child)).transfer(size, put, cap, _source(child, stream), child.get("hold"))
            self._failing = False
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOSYS, errno.EPERM):  # The file system or seccomp refuses splice.
                self._spliced.remove(fd)
            if taken:
                self._drop(child, taken, error)
        return taken

    def _copy(self, child: Child, stream: str) -> int:
        cap = self._cap(child)
        try:
            data = os.read(self._open[child["id"]][stream], logs.entry_bytes(cap))
        except BlockingIOError:
            return 0
        except OSError:
            data = b""  # A terminal fails the read once its other side is closed.
        if not data:
            self._close_stream(child["id"], stream)
            return 0
        try:
            self.room.require_free_space(child)
            self.writer(log_of(child)).append(data, cap, *_source(child, stream), child.get("hold"))
            self._failing = False
        except OSError as error:
            self._drop(child, len(data), error)
        return len(data)

    def _drop(self, child: Child, size: int, error: OSError) -> None:
        if not self._failing:
            cause = f"cannot write the log of {log_of(child)}: {error.strerror}"
            say("keeper", "error", f"{cause}; dropping output until I can")
        self._failing = True
        child["dropped"] = child.get("dropped", 0) + size
        self.lose(child)

    def lose(self, child: Child) -> None:
        writer = self.writer(log_of(child))
        writer.skip()
        if writer.has_unshown_hole and child.get("gap") != writer.end:
            child["gap"] = writer.end
            self._send({"op": "output", "id": log_of(child), "gap": writer.end})

    def _close_stream(self, id: str, stream: str) -> None:
        fd = self._open[id].pop(stream)
        if not self._open[id]:
            del self._open[id]
        self._loop.unwatch(fd)
        self._spliced.discard(fd)
        os.close(fd)
        with contextlib.suppress(OSError):
            os.unlink(f"{self.fifos}/{id}.{stream}")


def _source(child: Child, stream: str) -> tuple[int, int, int]:
    number, index = (int(child["id"]), child["index"]) if _is_instance(child) else (0, 0)
    return number, index, STREAMS.index(stream)


def _is_instance(child: Child) -> bool:
    return child.get("index") is not None


def log_of(child: Child) -> str:
    return str(child.get("log") or child["id"])
