"""A cgroup's files, reached through the handle of its root."""

import contextlib
import errno
import itertools
import os
import signal
from collections.abc import Iterable, Iterator

from instard import linux

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
CPU_PERIOD = 100_000  # Microseconds, and the default of every new cgroup.


class Folder:
    def __init__(self, handle: int, name: str) -> None:
        self._handle = handle
        self._name = name

    @property
    def path(self) -> str:
        root = os.readlink(f"/proc/self/fd/{self._handle}")
        return os.path.normpath(f"{root}/{self._name}")

    def make(self) -> None:
        try:
            os.mkdir(self._name, dir_fd=self._handle)
        except FileExistsError:  # A launch that was cut short left this group, whose counters must not linger.
            self.remove()
            os.mkdir(self._name, dir_fd=self._handle)
        # Runtimes read their own limits from here, and our umask would hide them.
        os.chmod(self._name, 0o755, dir_fd=self._handle)

    def open(self, file: str, flags: int) -> int:
        return os.open(f"{self._name}/{file}", flags, dir_fd=self._handle)

    def has(self, file: str) -> bool:
        return os.access(f"{self._name}/{file}", os.F_OK, dir_fd=self._handle)

    def read(self, file: str) -> str:
        """Empty if the file or the group does not exist."""
        try:
            fd = self.open(file, os.O_RDONLY)
            try:
                data = b""
                while piece := os.read(fd, 1 << 16):
                    data += piece
                return data.decode()
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP):
                raise  # A group that cannot be read must not pass for an empty one.
            return ""

    def number(self, file: str) -> int | None:
        text = self.read(file).strip()
        return int(text) if text.isdigit() else None

    def table(self, file: str) -> dict[str, int]:
        words = self.read(file).split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=False))

    def write(self, file: str, value: object) -> None:
        try:
            fd = self.open(file, os.O_WRONLY)
            try:
                os.write(fd, str(value).encode())
            finally:
                os.close(fd)
        except OSError as error:
            raise OSError(error.errno, f"writing {value} to {file}: {error.strerror}") from None

    def tree(self) -> Iterator["Folder"]:
        """This group and those in it, parents first."""
        pending = [self._name]
        while pending:
            name = pending.pop()
            with contextlib.suppress(FileNotFoundError):
                if os.stat(name, dir_fd=self._handle).st_nlink > 2:
                    fd = os.open(name, _DIRECTORY, dir_fd=self._handle)
                    try:
                        pending += [f"{name}/{entry.name}" for entry in os.scandir(fd) if entry.is_dir()]
                    finally:
                        os.close(fd)
                yield Folder(self._handle, name)

    def pids(self) -> list[int]:
        pids = {int(pid) for folder in self.tree() for pid in folder.read("cgroup.procs").split()}
        return sorted(pids - {0})  # 0 is a process of another pid namespace; kill(0) would hit us.

    def remove(self) -> None:
        with contextlib.suppress(OSError):  # Most groups have none inside, which spares us the walk.
            os.rmdir(self._name, dir_fd=self._handle)
            return
        for folder in reversed(list(self.tree())):
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(folder._name, dir_fd=self._handle)


def signal_all(pids: Iterable[int], signum: int = signal.SIGKILL) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signum)


def stop_all(pids: Iterable[int]) -> bool:
    """Send SIGSTOP where there is no freezer. Returns whether all of them had stopped already."""
    running = [pid for pid in pids if not _is_stopped(pid)]
    signal_all(running, signal.SIGSTOP)
    return not running


def _is_stopped(pid: int) -> bool:
    stat = linux.process_stat(pid)
    if stat is None or stat[0] in b"Tt" or (stat[0] == b"Z" and int(stat[17]) == 1):
        return True
    # A parent in vfork sleeps until its child execs, which a stopped child never does. It stops as it wakes.
    words = read_words(f"/proc/{pid}", "status") if stat[0] == b"D" else []
    pending = dict(itertools.pairwise(words)).get("ShdPnd:", "0")
    return bool(int(pending, 16) >> (signal.SIGSTOP - 1) & 1)


def read_words(folder: str, file: str) -> list[str]:
    try:
        with open(os.path.join(folder, file)) as opened:
            return opened.read().split()
    except OSError:
        return []


def host_has_swap() -> bool:
    return len(read_words("/proc", "swaps")) > 5  # The file's heading has five words.


NO_SWAP_ACCOUNTING = "the host has swap, but the kernel does not account it; boot with swapaccount=1"
