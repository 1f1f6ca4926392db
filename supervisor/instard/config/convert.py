"""From the tree of settings to the model.

msgspec checks each single value. Tables are walked here, because its errors hide their names, and
because a relative path needs to know the file that held it.
"""

import os
import re
import typing
from typing import Any

import msgspec

from instar._rlimits import parse_rlimit
from instar._units import format_duration, format_size, parse_duration, parse_signal, parse_size
from instard.config.addresses import parse_address
from instard.config.commands import require_words, resolve_command
from instard.config.lines import KeyPath, dotted
from instard.config.load import Document
from instard.config.model import Config

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_TOML_WORDS = {
    "str": "a string",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


def convert(document: Document) -> Config:
    config: Config = _convert(document, document.tree, Config, ())
    for name in config.jobs.maxima.__struct_fields__:
        default, most = getattr(config.jobs.defaults, name), getattr(config.jobs.maxima, name)
        if name in document.tree.get("jobs", {}).get("defaults", {}) and most is not None and default > most:
            raise document.error(("jobs", "defaults", name), f"is more than jobs.maxima.{name}")
    return config


def _convert(document: Document, value: Any, kind: Any, path: KeyPath) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in arguments:
        return _convert(document, value, arguments[0], path)
    if origin is typing.Union:  # The first choice is a word, and the second a table.
        chosen = arguments[1] if isinstance(value, dict) else arguments[0]
        return _convert(document, value, chosen, path)
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return _struct(document, _plain(document, value, dict, path), kind, path)
    if origin is list:
        items = _plain(document, value, list, path)
        return [_convert(document, item, arguments[0], (*path, index)) for index, item in enumerate(items)]
    if origin is dict and arguments[1] is not Any:
        for name in _plain(document, value, dict, path):
            if not _NAME.fullmatch(name):
                raise document.error((*path, name), "a name is a letter, then up to 63 letters, digits, - or _")
        return {name: _convert(document, item, arguments[1], (*path, name)) for name, item in value.items()}
    if isinstance(value, str) and "\0" in value:
        raise document.error(path, "cannot hold a NUL character")
    if origin is typing.Annotated and (written := (arguments[1].extra or {}).get("written")):
        try:
            value = _read(written, value, document.folder_of(path))
        except ValueError as error:
            raise document.error(path, str(error)) from None
        if (least := arguments[1].ge) is not None and value < least:
            shown = format_duration(least) if written == "duration" else format_size(least)
            raise document.error(path, f"must be at least {shown}" + ("" if value else "; 0 does not mean no limit"))
    return _plain(document, value, kind, path)


def _read(written: str, value: object, folder: str) -> object:
    if written in ("duration", "size") and type(value) in (int, float):
        value = str(value)  # As text, a bare number gets an error that shows the units to choose from.
    if written == "command":
        return resolve_command(value, folder)
    if written == "words":
        return require_words(value)
    if written == "environment":
        return _environment(value)
    if written == "rlimits":
        return _rlimits(value)
    if written == "shares":
        return _shares(value)
    if written == "signal" and type(value) in (int, str):
        return parse_signal(str(value))
    if written == "mode":
        if not isinstance(value, str) or not re.fullmatch("0?[0-7]{3}", value):
            raise ValueError('expected three octal digits in quotes, such as "027" or "660"')
        return int(value, 8)
    if not isinstance(value, str):
        raise ValueError("expected a string")
    if written == "duration":
        return parse_duration(value)
    if written == "size":
        return parse_size(value)
    if written == "address":
        return parse_address(value, folder)
    if written == "plugin" and "/" not in value and not value.endswith(".py"):
        return value
    return os.path.abspath(os.path.join(folder, value)) if value else ""


def _environment(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ValueError('expected a table, such as { MODE = "live" }')
    for name, value in table.items():
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"{name!r} cannot be an environment variable with that value")
        if type(value) not in (str, int):
            raise ValueError(f"put the value of {name} in quotes")
    return {name: str(value) for name, value in table.items()}


def _rlimits(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ValueError('expected a table, such as { nofile = 65536, stack = "32M" }')
    for name, value in table.items():
        parse_rlimit(name, str(value))
    return {name: str(value) for name, value in table.items()}


def _shares(table: object) -> dict[str, float]:
    if not isinstance(table, dict):
        raise ValueError("expected a table of users, such as { ann = 2 }")
    for user, share in table.items():
        if type(share) not in (int, float) or not 0.001 <= share <= 1e6:
            raise ValueError(f"the share of {user!r} must be a number from 0.001 to 1000000")
    return table


def _plain(document: Document, value: Any, kind: Any, path: KeyPath) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem = re.sub(r"`(\w+)`", lambda word: _TOML_WORDS.get(word[1], word[1]), str(error)).lower()
        if typing.get_origin(kind) is typing.Literal:
            problem = f"expected one of {', '.join(typing.get_args(kind))}"
        elif value == float("inf"):
            problem = "cannot be unlimited"
        raise document.error(path, problem) from None


def _struct(document: Document, table: dict[str, Any], kind: type[msgspec.Struct], path: KeyPath) -> Any:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    for key in table:
        if key not in fields:
            raise document.error((*path, key), f"unknown key; {_suggestion(key, list(fields), path)}")
    for field in fields.values():
        if field.required and field.name not in table:
            raise document.error(path, f"needs the key {field.name}")
    return kind(**{key: _convert(document, item, fields[key].type, (*path, key)) for key, item in table.items()})


def _suggestion(key: str, known: list[str], path: KeyPath) -> str:
    import difflib  # Only a load that fails needs this.

    if key == "gpus" and path[:1] == ("jobs",):
        return "a job gets GPUs only by asking, and queue.per_user.gpus caps them"
    if close := difflib.get_close_matches(key, known, n=1):
        return f"did you mean {dotted((*path, close[0]))}?"
    if key == "include":
        return "include belongs before the first table"
    for table in msgspec.structs.fields(Config):
        if key in getattr(table.type, "__struct_fields__", ()):
            return f"did you mean {table.name}.{key}?"
    return f"the keys here are {', '.join(known)}"
