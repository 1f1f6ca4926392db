"""The environment that a client passes on to a job."""

import os

from instar.text import to_wire


def own_environment() -> dict[str, str]:
    """As we were given it, in wire text. In the C locale, Python adds an LC_CTYPE to os.environ."""
    try:
        with open("/proc/self/environ", "rb") as file:
            return parse_environ(file.read())
    except OSError:
        return {to_wire(name): to_wire(value) for name, value in os.environb.items() if name}


def parse_environ(data: bytes) -> dict[str, str]:
    """From NAME=value entries with a NUL after each."""
    pairs = (entry.partition(b"=") for entry in data.split(b"\0"))
    return {to_wire(name): to_wire(value) for name, equals, value in pairs if name and equals}
