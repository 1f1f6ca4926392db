"""Holds a shared lock on this build for the life of the process, so that no upgrade deletes what it may yet import."""

import fcntl
import os

try:
    _opened = os.open(os.path.dirname(os.path.dirname(__file__)), os.O_RDONLY)
    _held = fcntl.fcntl(_opened, fcntl.F_DUPFD_CLOEXEC, 3)  # It must not take the place of a closed standard stream.
    os.close(_opened)
    fcntl.flock(_held, fcntl.LOCK_SH | fcntl.LOCK_NB)
except OSError:
    pass  # The lock is no reason not to run.
