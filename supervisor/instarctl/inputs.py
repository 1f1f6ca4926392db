"""The files that a submission reads: env files, a script, and the items of --each."""

from __future__ import annotations

import binascii
import os
import sys

from instar._envfile import MAX_BYTES, parse_env
from instar._units import MAX_SCRIPT_BYTES
from instar.text import to_wire
from instarctl.output import Failure

_MAX_ITEMS_BYTES = 1 << 20


def _read(what: str, path: str, most: int) -> bytes:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise Failure(f"cannot read {what} {path}: {error.strerror}") from None
    if len(data) > most:
        raise Failure(f"cannot read {what} {path}: it is larger than {most >> 20} MiB")
    return data


def read_env(paths: list[str]) -> dict[str, str]:
    env: dict[str, str] = {}
    for path in paths:
        try:
            with open(path, "rb") as file:
                env |= parse_env(file.read(MAX_BYTES + 1))
        except (OSError, ValueError) as error:
            raise Failure(f"cannot read the env file {path}: {getattr(error, 'strerror', error)}") from None
    return {to_wire(name): to_wire(value) for name, value in env.items()}


def read_script(path: str) -> tuple[str, str]:
    """Its name, and its text as it is sent."""
    text = binascii.b2a_base64(_read("the script", path, MAX_SCRIPT_BYTES), newline=False).decode()
    return "script" if path == "-" else os.path.basename(path), text


def read_items(path: str) -> list[str]:
    """A file's name need not be UTF-8. A blank line is no item."""
    from instar._files import decode_text

    try:
        lines = decode_text(_read("the list", path, _MAX_ITEMS_BYTES), "surrogateescape").split("\n")
    except UnicodeError:
        raise Failure(f"cannot read the list {path}: it is not text; save it as UTF-8") from None
    if any("\0" in line for line in lines):
        raise Failure(f"cannot read the list {path}: it holds a NUL character; give one item a line")
    return [to_wire(line) for line in lines if line.strip()]
