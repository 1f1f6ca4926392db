"""Finding the HAProxy that services with `proxy` need."""

import os
import re
import shutil
import subprocess

from instard.errors import cause
from instard.keeper.child import DEFAULT_PATH
from instard.trust import require_trusted

_OLDEST = (2, 6)
_INSTALL = "install it with `apt install haproxy` or `dnf install haproxy`, or name another in daemon.haproxy"


def find(chosen: str | None) -> str:
    """`chosen` is daemon.haproxy. Raises ValueError."""
    found = shutil.which(chosen or "haproxy", path=f"{DEFAULT_PATH}:{os.environ.get('PATH') or DEFAULT_PATH}")
    if found is None:
        raise ValueError(f"a proxy needs HAProxy, and {chosen or 'haproxy'} was not found; {_INSTALL}")
    found = os.path.abspath(found)
    require_trusted(found)
    return found


def require(chosen: str | None) -> None:
    """As `find`, and asks it for its version."""
    program = find(chosen)
    try:
        said = subprocess.run([program, "-v"], capture_output=True, stdin=subprocess.DEVNULL, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(f"cannot run {program}: {cause(error)}; {_INSTALL}") from None
    version = re.search(rb"HA-?Proxy version (\d+)\.(\d+)", said)
    if version is None:
        raise ValueError(f"{program} is no HAProxy; {_INSTALL}")
    major, minor = int(version[1]), int(version[2])
    if (major, minor) < _OLDEST:
        raise ValueError(f"a proxy needs HAProxy 2.6 or newer, and {program} is {major}.{minor}; {_INSTALL}")
