"""The standard streams of a command."""

import os
import select
import sys


def prepare_streams() -> None:
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # Otherwise our socket could replace a closed stdout.
        setattr(sys, ("stdin", "stdout", "stderr")[fd], open(fd, "w" if fd else "r"))  # noqa: SIM115
    os.close(fd)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def discard(fd: int) -> None:
    """Point a broken stream at /dev/null. Otherwise Python would try to flush it again at exit, and exit 120."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])


def prefixed(data: bytes, prefix: bytes, in_line: bool) -> bytes:
    """With the prefix before each line that starts in it."""
    if not prefix:
        return data
    return (b"" if in_line else prefix) + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
