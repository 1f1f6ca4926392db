"""Tables, in the two forms that Slurm has. A cell never holds a line end, or what parts it from the next."""

from __future__ import annotations

import re
import sys
import time

from instar.text import printable
from instarslurm import values
from instarslurm.failure import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

    from instarslurm.options import Given

    Value = Callable[[Any], object]

_SEPARATORS = "|,;:\t "
_NEVER_CUT = ("TIME", "TIME_LIMIT", "TIME_LEFT")
_MAX_WIDTH = 10_000


class Text(str):
    """What a user wrote, and so may hold a separator."""


def _cell(value: object, separators: str) -> str:
    if type(value) is not Text:
        return "" if value is None else str(value)
    text = printable(value)
    for separator in separators:
        text = text.replace(separator, "_")
    return text


def _width(text: str) -> int:
    if len(text) > 5 or int(text or 0) > _MAX_WIDTH:
        raise Failure(f"a column is at most {_MAX_WIDTH} wide")
    return int(text or 0)


class Fields:
    """The columns that a command has. Each key is `LETTER:name|other name TITLE`, and the letter may be missing."""

    def __init__(self, table: Mapping[str, Value]) -> None:
        self.by_letter: dict[str, tuple[str, Value]] = {}
        self.by_name: dict[str, tuple[str, Value]] = {}
        for key, value in table.items():
            spelling, _, title = key.partition(" ")
            letter, _, names = spelling.rpartition(":")
            self.by_name |= {name: (title, value) for name in names.split("|") if name}
            if letter:
                self.by_letter[letter] = title, value


class Format:
    """As in squeue and sinfo: `%.8j` for -o, and `name:.8` for -O. What is too wide is cut."""

    def __init__(self, fields: Fields, given: Given, default: str) -> None:
        self._prefix = ""
        self._columns: list[tuple[str, Value, int, bool, str]] = []  # With its width, whether to the right, and suffix.
        if "Format" in given:
            self._read_names(fields, given["Format"])
        elif given.get("format", "").lower() == "%all":
            self._read_letters(fields, "|".join(f"%{letter}" for letter in fields.by_letter))
        else:
            self._read_letters(fields, given.get("format") or default)

    def _read_letters(self, fields: Fields, text: str) -> None:
        self._prefix, *specs = re.split(r"%(?=[.#0-9]*[^%.#0-9])", text.replace("%%", "\0"))
        self._prefix = self._prefix.replace("\0", "%")
        for spec in specs:
            match = re.fullmatch(r"(?s)(\.?)#?([0-9]*)(.)(.*)", spec)
            if not match or match[3] not in fields.by_letter:
                raise Failure(f"there is no field %{spec[:20]}; choose from %{', %'.join(sorted(fields.by_letter))}")
            suffix = match[4].replace("\0", "%")
            self._columns.append((*fields.by_letter[match[3]], _width(match[2]), bool(match[1]), suffix))

    def _read_names(self, fields: Fields, text: str) -> None:
        for spec in filter(None, text.split(",")):
            match = re.fullmatch(r"(?s)\s*([^:]*)(?::(\.?)([0-9]*)(.*))?", spec)
            if not match or match[1].lower() not in fields.by_name:
                raise Failure(f"there is no field {spec[:40]}; choose from {', '.join(sorted(fields.by_name))}")
            width = 20 if match[3] is None else _width(match[3])
            self._columns.append((*fields.by_name[match[1].lower()], width, bool(match[2]), match[4] or ""))

    def print(self, rows: Iterable[object], *, has_header: bool) -> None:
        suffixes = "".join(suffix or (" " if width else "") for _, _, width, _, suffix in self._columns)
        used = "".join(each for each in _SEPARATORS if each in suffixes)
        cells = [(value, used) for _, value, *_ in self._columns]
        if cells:  # Nothing follows the last, so its spaces shift nothing.
            cells[-1] = cells[-1][0], used.replace(" ", "")
        lines = [self._template(()).format(*(title for title, *_ in self._columns))] if has_header else []
        template = self._template(_NEVER_CUT)
        lines += [template.format(*[_cell(value(row), separators) for value, separators in cells]) for row in rows]
        sys.stdout.write("".join(f"{line}\n" for line in lines))

    def _template(self, uncut: tuple[str, ...]) -> str:
        pieces = [_literal(self._prefix)]
        for title, _, width, is_right, suffix in self._columns:
            cut = "" if title in uncut else f".{width}"
            pieces += f"{{:{'>' if is_right else '<'}{width}{cut}}}" if width else "{}", _literal(suffix)
        return "".join(pieces)


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


class Report:
    """As in sacct and sacctmgr: `JobName%-20`, or with delimiters. A key of `table` is `TITLE WIDTH [ALIAS...]`.

    A ~ in a title is a space. A negative width puts it to the left. What is too wide is cut, and ends in +.
    """

    def __init__(self, table: Mapping[str, Value], text: str, given: Given) -> None:
        self._given = given
        self._columns: list[tuple[str, int, Value]] = []
        names = {key: [word for word in key.lower().replace("~", "").split() if word[0].isalpha()] for key in table}
        for spec in filter(None, (each.strip() for each in text.split(","))):
            name, percent, width = spec.lower().partition("%")
            if percent and not re.fullmatch(r"-?[0-9]*", width):
                raise Failure(f"in {spec!r}, a width must follow the %")
            found = [key for key, words in names.items() if name in words or name == "all"]
            found = found or [key for key, words in names.items() if any(word.startswith(name) for word in words)][:1]
            if not name or not found:
                raise Failure(f"there is no field {spec[:40]}; choose from {', '.join(titles(table))}")
            for key in found:
                title, usual, *_ = key.split()
                shown = _width(width.lstrip("-")) * (-1 if width.startswith("-") else 1) or int(usual)
                self._columns.append((title.replace("~", " "), shown, table[key]))

    def print(self, rows: Iterable[object]) -> None:
        given, widths = self._given, [width for _, width, _ in self._columns]
        is_parsable = "parsable" in given or "parsable2" in given
        delimiter = given.get("delimiter") or "|"
        separators = [delimiter if is_parsable else " "] * len(widths)
        if separators and not is_parsable:
            separators[-1] = ""
        table = [] if "noheader" in given else [[title for title, _, _ in self._columns]]
        if table and not is_parsable:
            table = [[title[: abs(width)] for title, width, _ in self._columns], ["-" * abs(each) for each in widths]]
        for row in rows:
            pairs = zip(self._columns, separators, strict=True)
            table.append([_cell(value(row), separator) for (_, _, value), separator in pairs])
        if is_parsable:
            lines = (delimiter.join(cells) + ("" if "parsable2" in given else delimiter) for cells in table)
        else:
            lines = ("".join(map(_fitted, cells, widths)) for cells in table)
        sys.stdout.write("".join(f"{line}\n" for line in lines))


def _fitted(text: str, width: int) -> str:
    if len(text) > abs(width):
        text = text[: abs(width) - 1] + "+"
    return f"{text.rjust(width) if width > 0 else text.ljust(-width)} "


def titles(table: Mapping[str, Value]) -> list[str]:
    return sorted((key.split()[0].replace("~", "") for key in table), key=str.lower)


def repeat(given: Given, show: Callable[[], None], *, has_date: bool) -> None:
    """For --iterate."""
    seconds = values.count(given, "iterate")
    while True:
        if (seconds or has_date) and "noheader" not in given:
            print(time.ctime())
        show()
        if not seconds:
            return
        print(flush=True)
        time.sleep(seconds)
