"""Reading the env files of a service or a schedule, and finding its program."""

import os
import pwd
from typing import TypeVar

import msgspec

from instar._envfile import parse_env
from instar.text import to_wire
from instard.config.lines import KeyPath
from instard.config.load import Document
from instard.config.schedules import Schedule
from instard.config.services import Service
from instard.config.sources import Sources

T = TypeVar("T", Service, Schedule)


def completed(path: KeyPath, settings: T, document: Document, sources: Sources) -> T:
    env: dict[str, str] = {}
    for position, file in enumerate(settings.env_files):
        try:
            variables = parse_env(sources.read(file, _uid(settings.user or "")))
        except (OSError, ValueError) as error:
            problem = f"cannot read {file}: {getattr(error, 'strerror', error)}"
            raise document.error((*path, "env_files", position), problem) from None
        env |= {to_wire(key): to_wire(value) for key, value in variables.items()}
    command: list[str] = list(settings.command)
    if settings.cwd is None and "/" in command[0]:
        folder = document.folder_of((*path, "command"))
        command = [os.path.abspath(os.path.join(folder, command[0])), *command[1:]]
    return msgspec.structs.replace(settings, env=env | settings.env, command=command)


def _uid(user: str) -> int | None:
    if user.isdecimal():
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        return None
