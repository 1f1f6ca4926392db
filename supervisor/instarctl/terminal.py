"""The terminal that `run` was started on, which the shell can take away and give back at any moment."""

import contextlib
import errno
import os
import select
import stat
import termios
import time
import tty
from collections.abc import Callable
from typing import Any

from instarctl.output import is_foreground

_CHUNK = 1 << 16
_LOOK_SECONDS = 0.1  # bash sends no signal when `fg` takes a command that is running.


def size() -> dict[str, int]:
    for fd in (0, 1, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return {"rows": rows, "columns": columns}
    return {"rows": 24, "columns": 80}


def has_input() -> bool:
    """False if stdin is /dev/null."""
    info = os.fstat(0)
    return not (stat.S_ISCHR(info.st_mode) and info.st_rdev == os.stat(os.devnull).st_rdev)


def _is_terminal(fd: int) -> bool:
    """Unlike isatty, this is also true of a terminal that has hung up."""
    try:
        termios.tcgetattr(fd)
    except termios.error as error:
        return bool(error.args[0] == errno.EIO)
    return True


class Terminal:
    """Whichever of stdin, stdout and stderr are terminals. `read` is for a thread that blocks every signal."""

    def __init__(self) -> None:
        self.fds = [fd for fd in (0, 1, 2) if _is_terminal(fd)]
        self.was_foreground = all(map(is_foreground, self.fds))  # After a hang-up, we could no longer ask.
        self._cooked: list[Any] | None = None
        self._interrupt_key: bytes | None = None
        self._last_read = b""

    def has_hung_up(self) -> bool:
        watched = select.poll()
        for fd in self.fds:
            watched.register(fd, 0)
        return bool(watched.poll(0))

    def make_raw(self) -> None:
        if is_foreground(0):
            with contextlib.suppress(termios.error):  # The terminal may have hung up.
                self._cooked = self._cooked or termios.tcgetattr(0)
                self._interrupt_key = self._cooked[tty.CC][termios.VINTR]
                tty.setraw(0, termios.TCSADRAIN)

    def restore(self) -> None:
        cooked, self._cooked = self._cooked, None
        if cooked and is_foreground(0):  # Otherwise the modes are the shell's.
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, cooked)

    def gave_interrupt(self) -> bool:
        """Whether the last key was a Ctrl-C that, but for raw mode, would have signalled our process group."""
        try:
            is_ours = os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return False
        return is_ours and self._interrupt_key is not None and self._last_read.endswith(self._interrupt_key)

    def read(self, on_foreground: Callable[[], None]) -> bytes:
        """Reads stdin, terminal or not. In the background it waits, as what is typed there is the shell's."""
        while True:
            if 0 in self.fds:
                self._await_foreground(on_foreground)
            try:
                self._last_read = os.read(0, _CHUNK)
                return self._last_read
            except BlockingIOError:
                select.select([0], [], [], _LOOK_SECONDS)
            except OSError as error:
                if error.errno == errno.EBADF:  # nohup leaves stdin open for writing only.
                    return b""
                if error.errno != errno.EIO or 0 not in self.fds:
                    raise
                if self.has_hung_up():
                    return b""
                self.was_foreground = False  # With SIGTTIN blocked, a read from the background fails.
                time.sleep(_LOOK_SECONDS)

    def _await_foreground(self, on_foreground: Callable[[], None]) -> None:
        while not is_foreground(0):
            self.was_foreground = False
            time.sleep(_LOOK_SECONDS)
        if not self.was_foreground and not self.has_hung_up():
            self.was_foreground = True
            on_foreground()
