"""The environment that a client passes on to a job."""

import os

from instar.text import to_wire


def own_environment() -> dict[str, str]:
    """As we were given it, in wire text. In the C locale, Python adds an LC_CTYPE to os.environ."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        pairs = [(name, b"=", value) for name, value in os.environb.items()]
    return {to_wire(name): to_wire(value) for name, equals, value in pairs if name and equals}
