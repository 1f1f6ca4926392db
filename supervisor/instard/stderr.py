"""Our own log lines. If their reader stalls, we drop lines and never wait."""

import os
import select
import signal
import time

# The signals that would end a process without a word, and are not a fault that faulthandler reports.
SILENT_SIGNALS = frozenset(
    {
        signal.SIGHUP,
        signal.SIGINT,
        signal.SIGQUIT,
        signal.SIGTERM,
        signal.SIGPWR,
        signal.SIGUSR1,
        signal.SIGUSR2,
        signal.SIGALRM,
        signal.SIGVTALRM,
        signal.SIGPROF,
        signal.SIGIO,
        signal.SIGXCPU,
        signal.SIGSTKFLT,
        signal.SIGSYS,
        signal.SIGTRAP,
        *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
    }
)

_dropped = 0


def say(source: str, level: str, message: str) -> None:
    global _dropped
    if _dropped:
        message += f" ({_dropped} earlier lines were dropped: nobody read them, or the disk took none)"
    safe = "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in message)
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S%z")
    text = f"{stamp} {level:<7} {source}[{os.getpid()}]: {safe.rstrip()}".replace("\n", "\n    ")
    data = text.encode() + b"\n"
    try:
        # A pipe that polls as writable takes PIPE_BUF bytes without blocking, and no more.
        while data and select.select([], [2], [], 0)[1]:
            data = data[os.write(2, data[: select.PIPE_BUF]) :]
    except OSError:
        pass
    _dropped = _dropped + 1 if data else 0


def name_of_signal(signum: int) -> str:
    if signal.SIGRTMIN < signum < signal.SIGRTMAX:
        return f"SIGRTMIN+{signum - signal.SIGRTMIN}"
    return signal.Signals(signum).name


def say_ignored(source: str, signum: int) -> None:
    say(source, "warning", f"ignoring {name_of_signal(signum)}")


def reopen(source: str, path: str) -> None:
    """Send stdout and stderr to the file that `path` names now, as after logrotate has renamed the log."""
    try:
        # Without O_NONBLOCK, a FIFO in its place would stall us.
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    except OSError as error:
        say(source, "error", f"cannot reopen {path}: {error.strerror}; the log goes on here")
        return
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)
