"""A daemon exits without teardown: a successor shares its sockets, and a plugin must not keep it."""

import contextlib
import os
import sys
import traceback
from typing import NoReturn

from instard.stderr import say


def exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def crash() -> NoReturn:
    """For a bug of ours. The front or the old daemon recovers from the store."""
    say("daemon", "error", f"crashed:\n{traceback.format_exc()}")
    exit_now(os.EX_SOFTWARE)
