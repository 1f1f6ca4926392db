"""The stdin, stdout and stderr of tasks.

A task gets our own file or pipe where it can, and then we are not in its way. Threads copy the rest: output that needs
labels or whole lines, input for several tasks, and all that goes to or from a terminal.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import os
import select
import signal
import stat
import termios
import threading
import time
import tty

from instar._stdio import prefixed, write_all
from instarslurm.failure import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CHUNK = 1 << 16
_LOOK_SECONDS = 0.1  # How often to try the terminal from the background.


def spawn(function: Callable[..., object], *arguments: object) -> threading.Thread:
    """A thread that leaves all signals to the main one."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def _read_input(fd: int) -> bytes:
    while True:
        try:
            return os.read(fd, _CHUNK)
        except BlockingIOError:
            select.select([fd], [], [])
        except OSError as error:
            if error.errno == errno.EBADF or (error.errno == errno.EIO and not os.isatty(fd)):
                return b""  # It is as nohup leaves it, or has hung up.
            if error.errno != errno.EIO:
                raise
            time.sleep(_LOOK_SECONDS)  # We are in the background.


class Streams:
    """The descriptors that it returns are the caller's to close."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._files: dict[str, int] = {}
        self._locks: dict[tuple[int, int], threading.Lock] = {}
        self._copiers: list[threading.Thread] = []
        self._readers: list[int] = []
        self._ended, self._end = os.pipe()
        self._terminal: int | None = None
        self._cooked: list[Any] | None = None

    def open(self, path: str, *, appends: bool) -> int:
        """A file to write, which stays ours."""
        if path not in self._files:
            try:
                if not os.path.exists(os.path.dirname(path)):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | (0 if appends else os.O_TRUNC)
                self._files[path] = os.open(path, flags, 0o666)
            except OSError as error:
                raise Failure(f"cannot open {path} for the output: {error.strerror}") from None
        return self._files[path]

    def input(self, path: str | None, *, is_shared: bool) -> int:
        """From that file, or else from our stdin. Each task that shares it gets all of it."""
        try:
            source = 0 if path is None else os.open(path, os.O_RDONLY | os.O_NOCTTY)
            mode = os.fstat(source).st_mode
            if path is not None:
                return source
            if not os.isatty(0) and (not is_shared or stat.S_ISCHR(mode)):
                return os.dup(0)
            if stat.S_ISREG(mode) and os.access("/proc/self/fd/0", os.R_OK):
                source = os.open("/proc/self/fd/0", os.O_RDONLY)
                os.lseek(source, os.lseek(0, 0, os.SEEK_CUR), os.SEEK_SET)
                return source
        except OSError as error:
            raise Failure(f"cannot open {path or 'stdin'} for the input: {error.strerror}") from None
        theirs, ours = os.pipe()
        self._readers.append(ours)
        return theirs

    def output(self, sink: int, *, label: str, by_lines: bool, as_terminal: bool) -> int:
        """On a terminal, a program writes each line at once."""
        if not (label or by_lines or as_terminal or os.isatty(sink)):
            return os.dup(sink)
        ours, theirs = os.openpty() if as_terminal else os.pipe()
        if as_terminal:
            tty.setraw(theirs)
        self._copiers.append(spawn(self._copy, ours, sink, label.encode(), by_lines))
        return theirs

    def terminal(self) -> int:
        """A terminal that stands for ours."""
        self._terminal, theirs = os.openpty()
        termios.tcsetattr(theirs, termios.TCSANOW, termios.tcgetattr(0))
        self.resize()
        self._readers.append(os.dup(self._terminal))
        self._copiers.append(spawn(self._copy, os.dup(self._terminal), 1, b"", False))
        return theirs

    def resize(self) -> None:
        if self._terminal is not None:
            with contextlib.suppress(OSError):
                fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))

    def start(self) -> None:
        if self._terminal is not None:
            self._cooked = termios.tcgetattr(0)
            atexit.register(self.give_back_terminal)
            tty.setraw(0, termios.TCSADRAIN)
        if self._readers:
            spawn(self._feed)

    def give_back_terminal(self) -> None:
        cooked, self._cooked = self._cooked, None
        if cooked:
            with contextlib.suppress(termios.error):  # It may have hung up.
                termios.tcsetattr(0, termios.TCSANOW, cooked)

    def finish(self, seconds: float | None) -> bool:
        """Once the tasks have ended, it copies what they left. Returns whether that was done in time."""
        os.close(self._end)
        until = seconds and time.monotonic() + seconds
        for copier in self._copiers:
            copier.join(until and max(until - time.monotonic(), 0))
        return not any(copier.is_alive() for copier in self._copiers)

    def _feed(self) -> None:
        try:
            while self._readers and (data := _read_input(0)):
                for reader in list(self._readers):
                    try:
                        write_all(reader, data)
                    except OSError:  # That task reads no more.
                        self._readers.remove(reader)
                        os.close(reader)
        except OSError as error:
            self.problem = f"cannot read the input: {error.strerror}"
        for reader in self._readers:
            os.close(reader)

    def _copy(self, source: int, sink: int, label: bytes, by_lines: bool) -> None:
        info, rest, is_at_start = os.fstat(sink), b"", True
        lock = self._locks.setdefault((info.st_dev, info.st_ino), threading.Lock())
        try:
            while (data := self._read_output(source)) or rest:
                text, rest = rest + data, b""
                if data and by_lines and len(text) - (end := text.rfind(b"\n") + 1) < _CHUNK:
                    text, rest = text[:end], text[end:]
                if text and label:
                    text += b"" if data else b"\n"
                    text, is_at_start = prefixed(text, label, not is_at_start), text.endswith(b"\n")
                with lock:
                    write_all(sink, text)
        except BrokenPipeError:
            pass  # The task learns of it at its next write, as in a pipeline.
        except OSError as error:
            self.problem = f"cannot write the output: {error.strerror}"
        finally:
            os.close(source)

    def _read_output(self, source: int) -> bytes:
        watched = select.poll()
        watched.register(source, select.POLLIN)
        watched.register(self._ended, select.POLLIN)  # A process that has left the job may still hold the other end.
        try:
            return os.read(source, _CHUNK) if source in dict(watched.poll()) else b""
        except OSError:  # A terminal ends with EIO.
            return b""
