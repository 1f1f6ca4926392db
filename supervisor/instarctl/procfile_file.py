"""Reading a Procfile, and the .env beside it."""

import contextlib
import os
import re
import stat
from dataclasses import dataclass

from instar._envfile import parse_env
from instar._files import decode_text
from instarctl.output import Failure

MAX_BYTES = 1 << 20
MAX_LINE = 16 << 10
MAX_TYPES = 256
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")  # Of a service.


@dataclass
class ProcessType:
    name: str
    command: str
    line: int


def read(path: str) -> list[ProcessType]:
    try:
        text = decode_text(_contents(path))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        raise error_at(path, before.count("\n") + 1, "this is not UTF-8; save the file as UTF-8") from None
    types: dict[str, ProcessType] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            name, command = _parse(line)
        except ValueError as error:
            raise error_at(path, number, str(error)) from None
        if name in types:
            raise error_at(path, number, f"{name} is on line {types[name].line} too; rename or remove one of them")
        if len(types) == MAX_TYPES:
            raise error_at(path, number, f"a Procfile has at most {MAX_TYPES} process types; split it")
        types[name] = ProcessType(name, command, number)
    if not types:
        raise Failure(f"{path} has no process type; add a line such as `web: node server.js`")
    return list(types.values())


def _parse(line: str) -> tuple[str, str]:
    """foreman skips a line that it cannot read. We refuse it, as a service would be missing without a word."""
    if len(line) > MAX_LINE or "\0" in line:
        raise ValueError(f"a line has at most {MAX_LINE} characters, and no NUL; move the command into a script")
    name, colon, command = line.partition(":")
    if not colon or len(name.split()) != 1:
        raise ValueError("expected NAME: COMMAND on one line, such as `web: node server.js`; a comment starts with #")
    if name != name.strip():
        raise ValueError("foreman skips a line with a space before or after its name; remove the space, or the line")
    if not _NAME.fullmatch(name):
        rule = "a letter and then up to 63 of A-Z, a-z, 0-9, _ and -"
        raise ValueError(f"{name[:80]!r} cannot name a service; rename it to {rule}")
    if not command.strip():
        raise ValueError(f"{name} has no command; write it after the colon, on the same line")
    return name, command.strip()


def read_env(path: str) -> dict[str, str]:
    try:
        return parse_env(_contents(path))
    except ValueError as error:
        raise Failure(f"{path}, {error}") from None


def _contents(path: str) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Failure(f"{path} is not a regular file; name the Procfile itself, in the application's folder")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise Failure(f"{path} is larger than the limit of 1 MiB; is it the right file?")
    return data


def folder_of(path: str) -> str:
    """Absolute, with its links as the user wrote them, so that a deploy follows a link such as `current`."""
    folder = os.path.dirname(path) or "."
    spelt = os.path.normpath(os.path.join(os.environ.get("PWD", ""), folder))
    for candidate in (spelt, os.path.abspath(folder)):  # $PWD can be stale, and .. can lead out of a link.
        with contextlib.suppress(OSError):
            if os.path.isabs(candidate) and os.path.samefile(candidate, folder):
                return candidate
    return os.path.realpath(folder)


def error_at(path: str, line: int, problem: str) -> Failure:
    return Failure(f"{path}, line {line}: {problem}")
