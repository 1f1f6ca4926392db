"""Writes the reference for commands, config and RPC methods from the code. `make reference` runs this.

What stands before `MARKER` in a page is written by hand. With --check, this changes nothing, and fails if a page is
stale. It uses none of argparse's formatting, which differs between terminals and between versions of Python.
"""

import argparse
import json
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from make_clients import meanings_of
from msgspec import inspect

from instar import errors
from instar._idl import _type as varlink_type
from instar._methods import _DETAILS, METHODS
from instar._units import MAX_SECONDS, format_duration, format_size
from instar.client import Client
from instarctl.commands import ALIASES, COMMANDS, PRIVATE
from instarctl.main import _parser as common_parser
from instarctl.main import command_parser
from instard.api.interface import _FOR_ADMINS
from instard.config.model import Config
from instard.front.main import _parser as instard_parser

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- `make reference` writes the rest of this page from the code. -->\n"
_FEW = 3  # So few fields need no table, and so few options are repeated where an earlier command has them.

Row = tuple[str, ...]
Blocks = Iterator[str]  # Headings, paragraphs and tables.


def _table(head: Row, rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def _link(heading: str) -> str:
    return f"[{heading}](#{_anchor(heading)})"


def _either(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} or {last}" if first else last


def _paragraphs(docstring: str | None) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", docstring or "")]


def _bounds(kind: inspect.Type, show: Callable[[float], str] = lambda number: f"{number:,.10g}") -> str:
    """Those of a number, but for ceilings that only keep it from overflowing."""
    if not isinstance(kind, inspect.IntType | inspect.FloatType):
        return ""
    most = kind.le if kind.le is not None and kind.le < min(MAX_SECONDS, 2**31) else None
    if kind.ge is not None and most is not None:
        return f", {show(kind.ge)} to {show(most)}"
    limits = {"at least": kind.ge, "above": kind.gt, "at most": most, "below": kind.lt}
    return "".join(f", {words} {show(limit)}" for words, limit in limits.items() if limit is not None)


def _choices(kind: inspect.Type) -> list[inspect.Type]:
    """The types that a value other than None can have."""
    members = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return [each for each in members if not isinstance(each, inspect.NoneType)]


def _fields(struct: type) -> tuple[inspect.Field, ...]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    return info.fields


def _default(field: inspect.Field) -> Any:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


# Commands


def _placeholder(action: argparse.Action) -> str:
    if action.metavar:
        word = str(action.metavar)
    else:
        word = "|".join(map(str, action.choices)) if action.choices else action.dest.upper()
    forms = {"?": f"[{word}]", "*": f"[{word}...]", "+": f"{word}...", argparse.REMAINDER: f"[{word}...]", 0: ""}
    return forms.get(action.nargs or 0, word) if action.nargs is not None else word


def _shown(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    hidden = ("help", "version")
    return [action for action in parser._actions if action.help != argparse.SUPPRESS and action.dest not in hidden]


def _arguments(parser: argparse.ArgumentParser) -> list[Row]:
    rows: list[Row] = []
    for action in sorted(_shown(parser), key=lambda action: bool(action.option_strings)):
        if action.option_strings and not action.help:
            raise ValueError(f"{parser.prog} {action.option_strings[-1]} needs a help text")
        if action.help:
            spelling = " ".join(filter(None, [", ".join(action.option_strings), _placeholder(action)]))
            rows.append((f"`{spelling}`", action.help % vars(action)))
    return rows


def _synopsis(parser: argparse.ArgumentParser) -> str:
    operands = [_placeholder(action) for action in _shown(parser) if not action.option_strings]
    usage = parser.usage % {"prog": parser.prog} if parser.usage else " ".join([parser.prog, "[OPTIONS]", *operands])
    return f"```\n{usage}\n```"


def _example(parser: argparse.ArgumentParser) -> str:
    return f"Example: `{(parser.epilog or '').removeprefix('example:').strip()}`"


def commands() -> Blocks:
    names = [name for name in COMMANDS if name not in PRIVATE]
    yield _table(("Command", "Does"), [(_link(f"`{name}`"), COMMANDS[name][1]) for name in names])
    common = _arguments(common_parser("instar", "", ""))
    yield "## Options of every command"
    yield _table(("Option", "Meaning"), common)

    listed: dict[str, list[Row]] = {}
    for name in names:
        parser = command_parser(name)[1]
        rows = [row for row in _arguments(parser) if row not in common]
        aliases = [f" `{alias}` is another name for it." for alias, meant in ALIASES.items() if meant == name]
        yield from (f"## `{name}`", _synopsis(parser), f"{parser.description}{''.join(aliases)}")
        options = [row for row in rows if row[0].startswith("`-")]
        shared = {other: [row for row in options if row in theirs] for other, theirs in listed.items()}
        like = max(shared, key=lambda other: len(shared[other]), default="")
        same = shared[like] if len(shared.get(like, [])) > _FEW else []
        listed[name] = [row for row in rows if row not in same]
        yield _table(("Argument", "Meaning"), listed[name])
        if same:
            flags = [f"`{re.findall(r'--[a-z-]+', spelling)[0]}`" for spelling, _ in same]
            yield f"As for {_link(f'`{like}`')}: {', '.join(flags)}."
        yield _example(parser)

    parser = instard_parser()
    yield from ("## `instard`", _synopsis(parser), str(parser.description))
    yield from (_table(("Argument", "Meaning"), _arguments(parser)), _example(parser))


# Config

_PLAIN = {
    inspect.BoolType: "boolean",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.StrType: "string",
    inspect.DictType: "table",
}
# For each `written` of instard.config.types that is not its own name in the manual.
_WRITTEN = {"words": "command", "plugin": "string", "environment": "table", "rlimits": "table", "shares": "table"}
_SHOW: dict[str, Callable[[Any], str]] = {
    "duration": lambda seconds: format_duration(seconds) if seconds else "0",
    "size": lambda size: format_size(size) if size else "0",
    "mode": lambda mode: f"{mode:03o}",
    "signal": lambda number: signal.Signals(number).name.removeprefix("SIG"),
}


def _written(kind: inspect.Type) -> str:
    return str((kind.extra or {}).get("written", "")) if isinstance(kind, inspect.Metadata) else ""


def _value_type(kind: inspect.Type, heading: str) -> str:
    if isinstance(kind, inspect.Metadata):
        written = _written(kind)
        return _WRITTEN.get(written, written) + (_bounds(kind.type, _SHOW[written]) if written in _SHOW else "")
    if isinstance(kind, inspect.LiteralType):
        return _either(f'`"{word}"`' for word in sorted(map(str, kind.values)))
    if isinstance(kind, inspect.ListType):
        item = _value_type(kind.item_type, heading)
        return f"list of {item}{'es' if item.endswith('s') else 's'}"
    if isinstance(kind, inspect.StructType):
        return f"[table](#{_anchor(heading)})"
    return _PLAIN[type(kind)] + _bounds(kind)


def _default_value(field: inspect.Field) -> str:
    if field.required:
        return "required"
    value = _default(field)
    if value is None or value in ([], {}) or isinstance(value, msgspec.Struct):
        return ""
    if show := _SHOW.get(_written(_choices(field.type)[0])):
        value = show(value)
    return f"`{json.dumps(value)}`"


def _linked(text: str) -> str:
    """Makes each path such as docs/guides/hooks.md#hooks a link, named by its heading."""

    def link(match: re.Match[str]) -> str:
        title, *headings = re.findall(r"(?m)^#+ (.*)", (DOCS / match[1]).read_text())
        names = {_anchor(heading): heading for heading in headings} | {None: title}
        if match[2] not in names:
            raise ValueError(f"a config key refers to {match[0]}, which has no such heading")
        return f"[{names[match[2]]}](../{match[0].removeprefix('docs/')})".replace("../reference/", "")

    return re.sub(r"docs/([\w/-]+\.md)(?:#([\w-]+))?", link, text)


def _subtable(field: inspect.Field, prefix: str) -> tuple[str, type | None]:
    """The header of the table that this key can be, and that table's struct if it can be one."""
    path = prefix + field.name
    match _choices(field.type)[-1]:
        case inspect.StructType(cls=struct):
            return f"[{path}]", struct
        case inspect.ListType(item_type=inspect.StructType(cls=struct)):
            return f"[[{path}]]", struct
        case inspect.DictType(value_type=inspect.StructType(cls=struct)):
            return f"[{path}.NAME]", struct
    return "", None


def _config_table(struct: type, header: str, seen: dict[type, str]) -> Blocks:
    heading = f"`{header}`" if header else "Before the first table"
    yield f"## {heading}"
    if struct in seen:
        yield f"It has the keys of {_link(seen[struct])}."
        return
    seen[struct] = heading
    meanings, rows, subtables = meanings_of(struct), [], []
    for field in _fields(struct):
        subheader, inner = _subtable(field, f"{header.strip('[]')}." if header else "")
        if inner:
            subtables.append((inner, subheader))
            if not header:
                continue
        if field.name not in meanings:
            raise ValueError(f"{struct.__name__}.{field.name} needs a docstring on the line below it")
        kinds = ", or a ".join(_value_type(kind, subheader) for kind in _choices(field.type))
        rows.append((f"`{field.name}`", kinds, _default_value(field), _linked(meanings[field.name])))
    yield from map(_linked, _paragraphs(struct.__doc__))
    yield _table(("Key", "Value", "Default", "Meaning"), rows)
    for inner, subheader in subtables:
        yield from _config_table(inner, subheader, seen)


def config() -> Blocks:
    return _config_table(Config, "", {})


# RPC


def _python_name(method: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", method).lower()


def _wire_type(field: inspect.Field, types: dict[str, type]) -> str:
    """As Varlink spells it. Adds the structs that it mentions to `types`."""
    spelling = varlink_type(field.type, {}).removeprefix("?")
    if not field.required or isinstance(field.type, inspect.UnionType):
        spelling = f"?{spelling}"
    (kind,) = _choices(field.type)
    bounds = _bounds(kind)
    while isinstance(kind, inspect.ListType | inspect.DictType):
        kind = kind.item_type if isinstance(kind, inspect.ListType) else kind.value_type
    if isinstance(kind, inspect.StructType):
        types[kind.cls.__name__] = kind.cls
        return f"[`{spelling}`](#{_anchor(f'type {kind.cls.__name__}')})"
    if isinstance(kind, inspect.LiteralType):
        bounds = ": " + _either(f"`{word}`" for word in sorted(map(str, kind.values)))
    return f"`{spelling}`{bounds}"


def _members(struct: type, noun: str, types: dict[str, type]) -> str:
    fields, meanings = _fields(struct), meanings_of(struct)
    if not meanings and len(fields) <= _FEW:
        members = ", ".join(f"`{field.encode_name}` ({_wire_type(field, types)})" for field in fields)
        return f"{noun}s: {members or 'none'}."
    if not meanings:
        return _table((noun, "Type"), [(f"`{field.encode_name}`", _wire_type(field, types)) for field in fields])
    # The meanings are written for Python, where fields and methods have other names.
    names = {_python_name(name): name for name in METHODS} | {field.name: field.encode_name for field in fields}
    rows = []
    for field in fields:
        meaning = re.sub(r"(?<=`)\w+(?=`)", lambda word: names.get(word[0], word[0]), meanings.get(field.name, ""))
        rows.append((f"`{field.encode_name}`", _wire_type(field, types), meaning))
    return _table((noun, "Type", "Meaning"), rows)


def _about(struct: type) -> list[str]:
    """Its docstring, with the names of fields as code where they cannot be plain words."""
    names = "|".join(field.encode_name for field in _fields(struct))
    name = rf"(?:^|(?<=\. )|(?<=With )|\b(?=[a-z]+[A-Z]))({names})\b"
    return [re.sub(name, r"`\1`", text) if names else text for text in _paragraphs(struct.__doc__)]


def _summary(method: str) -> list[str]:
    """A request that several methods share cannot say what each does, but the client's method can."""
    request = METHODS[method][0]
    if request.__doc__ and sum(other is request for other, _ in METHODS.values()) == 1:
        return _about(request)
    return _paragraphs(getattr(Client, _python_name(method)).__doc__)[:1]


def methods() -> Blocks:
    types: dict[str, type] = {}
    yield "## Methods"
    yield ", ".join(map(_link, METHODS))
    for name, (request, reply) in METHODS.items():
        yield from (f"### {name}", *_summary(name), "For admins only." if name in _FOR_ADMINS else "")
        yield _members(request, "Parameter", types)
        yield from (_members(reply, "Result", types), *_about(reply))

    yield "## Types"
    described: dict[str, list[str]] = {}
    while missing := sorted(types.keys() - described.keys()):
        for name in missing:
            described[name] = [_members(types[name], "Field", types), *_about(types[name])]
    for name in sorted(described):
        yield from (f"### type {name}", *described[name])

    yield "## Errors"
    yield "Each of `io.instar` has a `message`, and some have more."
    rows: list[Row] = []
    for kind in errors._OF_INSTAR:
        details = ", ".join(f"`{name}`" for name, _ in _DETAILS.get(kind, []))
        rows.append((f"`{kind.__name__}`", details, " ".join(_paragraphs(kind.__doc__))))
    yield _table(("Error", "Also has", "Meaning"), rows)
    yield "These are Varlink's own, in `org.varlink.service`:"
    rows = [(f"`{kind.__name__}`", " ".join(_paragraphs(kind.__doc__))) for kind in errors._OF_VARLINK]
    yield _table(("Error", "Meaning"), rows)


PAGES = {"commands.md": commands, "config.md": config, "methods.md": methods}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    is_check = parser.parse_args().check
    stale = []
    for name, blocks in PAGES.items():
        path = DOCS / "reference" / name
        old = path.read_text()
        new = old[: old.index(MARKER)] + MARKER + "".join(f"\n{block}\n" for block in blocks() if block)
        if new != old and is_check:
            stale.append(name)
            print(f"docs/reference/{name} is stale: run `make reference`", file=sys.stderr)
        elif new != old:
            path.write_text(new)
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())
