"""Reading a supervisord.conf as supervisord does: includes, expansions and the types of values."""

import configparser
import contextlib
import functools
import glob
import os
import re
import shlex
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from instar._files import decode_text
from instarctl.output import Failure

MAX_BYTES = 4 << 20
MAX_FILES = 1000
MAX_LINE = 16 << 10
_EXPANSION = re.compile(r"%(?:%|\(([^()%]+)\)([-+ 0#]*[0-9]{0,3}(?:\.[0-9]{0,3})?[hlL]?[diouxXeEfFgGcrsa])|)")
_PAIR = re.compile(r"""\s*([^\s=,"']+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^,"'\n]*))[ \t]*(?:,|\n|\Z)[\s,]*""")
_UNITS = {"kb": 1 << 10, "mb": 1 << 20, "gb": 1 << 30}


@dataclass
class Section:
    name: str
    file: str
    values: dict[str, tuple[str, str]] = field(default_factory=dict)  # The text, and the folder of %(here)s.
    known: Mapping[str, object] = field(default_factory=dict)  # What else can be expanded.

    def knowing(self, env: Mapping[str, str], **names: object) -> Self:
        """The same section, in which these variables and names can be expanded too."""
        variables = {f"ENV_{name}": value for name, value in env.items()}
        return replace(self, known={**self.known, **variables, **names})

    def get(self, key: str, default: str = "") -> str:
        return self._expand(key, self.values[key][0]) if key in self.values else default

    def get_twice_expanded(self, key: str, default: str = "") -> str:
        """supervisord expands log paths and its own environment twice, so there a plain % is written %%%%."""
        text = self.get(key, default)
        if key in self.values:
            with contextlib.suppress(Failure):
                return self._expand(key, text)
        return text

    def _expand(self, key: str, text: str) -> str:
        if len(text) > 4 * MAX_LINE:
            raise self.error(key, f"a value has at most {4 * MAX_LINE} characters")

        def expand(match: re.Match[str]) -> str:
            if match[0] == "%%":
                return "%"
            if not match[1]:
                raise self.error(key, "a % starts no expansion; write %% for a plain one")
            value = self.values[key][1] if match[1] == "here" else self.known.get(match[1])
            if value is None and match[1].startswith("ENV_"):
                fix = f"set {match[1].removeprefix('ENV_')} in the environment, and import again"
                raise self.error(key, f"cannot expand {match[0]}; {fix}")
            if value is None:
                raise self.error(key, f"cannot expand {match[0]}")
            try:
                return f"%{match[2]}" % value
            except (TypeError, OverflowError):
                raise self.error(key, f"{match[0]} is not a number that can be written so") from None

        expanded = _EXPANSION.sub(expand, text)
        if "\0" in expanded:
            raise self.error(key, "it expands to a NUL character")
        return expanded

    def number(self, key: str, default: int) -> int:
        text = self.get(key, str(default))
        try:
            return int(text)
        except ValueError:
            raise self.error(key, f"expected a whole number, not {text[:40]!r}") from None

    def size(self, key: str, default: str) -> int:
        text = self.get(key, default).lower()
        try:
            return int(text[:-2]) * _UNITS[text[-2:]] if text[-2:] in _UNITS else int(text)
        except ValueError:
            raise self.error(key, "expected a size, such as 50MB") from None

    def flag(self, key: str, default: bool) -> bool:
        text = self.get(key, str(default)).lower()
        if text not in configparser.ConfigParser.BOOLEAN_STATES:
            raise self.error(key, f"expected true or false, not {text[:40]!r}")
        return configparser.ConfigParser.BOOLEAN_STATES[text]

    def umask(self) -> str | None:
        text = self.get("umask")
        try:
            return f"{int(text, 8) & 0o777:03o}" if text else None
        except ValueError:
            raise self.error("umask", "expected octal digits, such as 022") from None

    def environment(self) -> dict[str, str]:
        text = self.get_twice_expanded("environment") if self.name == "supervisord" else self.get("environment")
        try:
            return dict(_lexed_pairs(text) or _plain_pairs(text.strip()))
        except ValueError as error:
            raise self.error("environment", str(error)) from None

    def note(self, key: str, text: str) -> str:
        return f"[{self.name}] {key}: {text}"

    def error(self, key: str, problem: str) -> Failure:
        return Failure(f"{self.file}: {self.note(key, problem)}")


@functools.lru_cache(maxsize=1)  # The processes of a program mostly share the text.
def _lexed_pairs(text: str) -> list[tuple[str, str]]:
    """What supervisord makes of an environment, or nothing if it refuses it. Any token separates two pairs."""
    lexer = shlex.shlex(text)
    lexer.wordchars += "/.+-():"
    try:
        tokens = list(lexer)
    except ValueError:
        return []
    names, signs, values = tokens[0::4], tokens[1::4], tokens[2::4]
    if len(names) != len(values) or set(signs) != {"="} or any("=" in name for name in names):
        return []
    return [(name, value.strip("'\"")) for name, value in zip(names, values, strict=True)]


def _plain_pairs(text: str) -> list[tuple[str, str]]:
    """Reads text that supervisord refuses but that is clear, such as an address with no quotes around it."""
    position = 0
    pairs = []
    while position < len(text) and text[position] != "#":
        if not (pair := _PAIR.match(text, position)):
            raise ValueError(f'expected NAME="value", separated by commas, at character {position + 1}')
        pairs.append((pair[1], pair[2] or pair[3] or (pair[4] or "").strip()))
        position = pair.end()
    return pairs


def read(path: str) -> tuple[dict[str, Section], list[str]]:
    """Returns the sections of the file and of those that it includes, and notes on what was skipped."""
    path = os.path.abspath(path)
    sections: dict[str, Section] = {}
    known = Section("", path).knowing(os.environ, host_node_name=socket.gethostname()).known
    try:
        _add(path, sections, known)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    files: list[str] = []
    notes = []
    for pattern in sections.pop("include", Section("", "")).get("files").split():
        found = sorted(glob.glob(os.path.join(glob.escape(os.path.dirname(path)), pattern)))
        if not found:
            notes.append(f"[include] {pattern} matches no file")
        files += map(os.path.abspath, found)
    if len(files) > MAX_FILES:
        raise Failure(f"{path} includes more than {MAX_FILES} files")
    for file in files:
        try:
            _add(file, sections, known)
        except (IsADirectoryError, FileNotFoundError) as error:
            notes.append(f"[include] {file}: {error.strerror}; supervisord skips it too")
        except OSError as error:  # supervisord, which is often root, may well have been able to read it.
            raise Failure(f"cannot read {file}: {error.strerror}") from None
        if sections.pop("include", None) and file != path:
            notes.append(f"[include] in {file}: supervisord follows only the first file's")
    defaults = sections.pop("DEFAULT", Section("", "")).values
    for section in sections.values():
        section.values = defaults | section.values
    return sections, notes


def _add(path: str, sections: dict[str, Section], known: Mapping[str, object]) -> None:
    """Raises OSError."""
    # [DEFAULT] is read as any other section, since it reaches across files.
    parser = configparser.RawConfigParser(inline_comment_prefixes=(";", "#"), strict=False, default_section="\0")
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Failure(f"{path} is larger than the limit of 4 MiB")
    try:
        text = decode_text(data)
        if max(map(len, text.split("\n"))) > MAX_LINE or "\0" in text:  # configparser takes quadratic time over a line.
            raise Failure(f"{path}: a line has at most {MAX_LINE} characters, and no NUL")
        parser.read_string(text, path)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Failure(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    except configparser.MissingSectionHeaderError as error:
        raise Failure(f"{path}, line {error.lineno}: expected a section, such as [program:web]") from None
    except configparser.ParsingError as error:
        raise Failure(f"{path}, line {error.errors[0][0]}: expected key = value, or a [section]") from None
    except AttributeError:  # configparser raises this for a line that continues one without a key.
        raise Failure(f"{path}: a line has no key before its =") from None
    for name in parser.sections():
        section = sections.setdefault(name.strip(), Section(name.strip(), path, known=known))
        section.values |= {key: (value.strip(), os.path.dirname(path)) for key, value in parser.items(name)}
