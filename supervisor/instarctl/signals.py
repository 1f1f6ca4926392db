"""Dying of a signal after cleaning up. A shell ends a loop or a script only if its command died of the Ctrl-C."""

import atexit
import contextlib
import os
import select
import signal
import sys

_fatal: list[int] = []


def is_heeded(signum: int) -> bool:
    """A signal that was ignored when we started stays ignored, as under nohup."""
    return signal.getsignal(signum) != signal.SIG_IGN


def die_at_exit(signum: int) -> int:
    """The first signal counts. Returns the status that a shell shows for it."""
    _fatal.append(signum)
    return 128 + _fatal[0]


class Interrupted(KeyboardInterrupt):
    """A signal other than SIGINT, which unwinds the command as Ctrl-C does."""

    def __init__(self, signum: int) -> None:
        super().__init__()
        self.signum = signum


def unwind_on_signals() -> None:
    """For a command that runs ssh, which would outlive us if we died on the spot."""

    def interrupt(signum: int, _: object) -> None:
        raise Interrupted(signum)

    for signum in filter(is_heeded, (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)):
        signal.signal(signum, interrupt)


@atexit.register  # This is registered before any ssh starts, so it runs after the finalizers that end them.
def _die() -> None:
    if not _fatal:
        return
    import resource

    signum = _fatal[0]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump could overwrite the job's.
    signal.signal(signum, signal.SIG_DFL)
    with contextlib.suppress(OSError, ValueError):
        if _has_room(1):
            sys.stdout.flush()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
    os.kill(os.getpid(), signum)


def _has_room(fd: int) -> bool:
    return bool(select.select([], [fd], [], 0)[1])


def is_output_stalled() -> bool:
    """Whether a write would wait for a reader, such as a pager."""
    return not (_has_room(1) and _has_room(2))
