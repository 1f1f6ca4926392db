"""The files that make an instance: its two locks, its pidfile and its socket."""

import contextlib
import os
import socket

from instard import linux

SOCKET_NAME = "instar.sock"
PIDFILE_NAME = "instard.pid"


def lock_paths(state_dir: str, run_dir: str) -> list[str]:
    return [os.path.join(state_dir, "instance.lock"), os.path.join(run_dir, "instard.lock")]


def try_lock(path: str, locks: dict[str, int]) -> int | None:
    """Adds its descriptor to `locks`, or returns the pid of its holder."""
    if path in locks and linux.is_file_at(locks[path], path):
        return None
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    holder = linux.try_lock(fd)
    if holder is None:
        fd, locks[path] = locks.get(path, -1), fd
    if fd >= 0:
        os.close(fd)
    return holder


def write_pidfile(run_dir: str) -> None:
    path = os.path.join(run_dir, PIDFILE_NAME)
    with open(path + ".new", "w") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(f"{os.getpid()}\n")
    os.replace(path + ".new", path)


def listen(run_dir: str) -> socket.socket:
    """The front holds the listener too, so that callers queue up while a crashed daemon restarts."""
    draft = SOCKET_NAME + ".new"  # Scripts wait for the path, so it must not appear while it would refuse them.
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
        folder = os.open(run_dir, os.O_PATH | os.O_DIRECTORY)
        always.callback(os.close, folder)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        path = os.path.join(run_dir, draft)
        listener.bind(path if len(os.fsencode(path)) < 108 else f"/proc/self/fd/{folder}/{draft}")
        os.chmod(path, 0o666 if os.geteuid() == 0 else 0o600)  # A root daemon checks each call instead.
        listener.listen(4096)
        os.replace(path, os.path.join(run_dir, SOCKET_NAME))
        on_failure.pop_all()
    return listener


def remove(run_dir: str) -> None:
    for name in (PIDFILE_NAME, SOCKET_NAME):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(run_dir, name))
