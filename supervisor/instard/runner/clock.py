"""The real time, for the model."""

import functools
import time

from instard import linux
from instard.model.clock import Now

boot = functools.cache(linux.boot_id)


def now() -> Now:
    return Now(time.monotonic(), time.time(), boot())
