"""Reading a supervisord.conf as supervisord does: includes, expansions and environments."""

import configparser
import glob
import os
import re
import socket

from instar._files import decode_text
from instarctl.output import Failure

MAX_BYTES = 4 << 20
MAX_FILES = 1000
MAX_LINE = 16 << 10
_EXPANSION = re.compile(r"%(?:%|\((\w+)\)([-+ 0#]*[0-9]{0,3}(?:\.[0-9]{1,3})?[sd])|)")
_PAIR = re.compile(r"""\s*([^\s=,"']+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^,"'\n]*))[ \t]*(?:,|\n|\Z)[\s,]*""")


class Section:
    def __init__(self, name: str, file: str) -> None:
        self.name, self.file = name, file
        self.values: dict[str, tuple[str, str]] = {}  # The text, and the folder that %(here)s stands for.

    def get(self, key: str, default: str = "", /, **known: object) -> str:
        if key not in self.values:
            return default
        text, here = self.values[key]
        if len(text) > 4 * MAX_LINE:
            raise self.error(key, f"a value has at most {4 * MAX_LINE} characters")
        known = {f"ENV_{name}": value for name, value in os.environ.items()} | known
        known |= {"here": here, "host_node_name": socket.gethostname()}

        def expand(match: re.Match[str]) -> str:
            if match[0] == "%%":
                return "%"
            if not match[1]:
                raise self.error(key, "a % starts no expansion; write %% for a plain one")
            if match[1] not in known:
                hint = f"set {match[1][4:]} in the environment, and import again"
                raise self.error(key, f"cannot expand {match[0]}" + f"; {hint}" * match[1].startswith("ENV_"))
            try:
                return f"%{match[2]}" % known[match[1]]
            except TypeError:
                raise self.error(key, f"{match[0]} is not a number") from None

        return _EXPANSION.sub(expand, text)

    def number(self, key: str, default: int, most: int = 10**6) -> int:
        text = self.get(key, str(default))
        if not re.fullmatch("-?[0-9]{1,9}", text) or int(text) > most:
            raise self.error(key, f"expected a whole number of at most {most}, not {text[:40]!r}")
        return int(text)

    def flag(self, key: str, default: bool) -> bool:
        text = self.get(key, str(default)).lower()
        if text not in configparser.ConfigParser.BOOLEAN_STATES:
            raise self.error(key, f"expected true or false, not {text[:40]!r}")
        return configparser.ConfigParser.BOOLEAN_STATES[text]

    def environment(self, **known: object) -> dict[str, str]:
        text, position, env = self.get("environment", **known).strip(), 0, {}
        while position < len(text):
            if not (pair := _PAIR.match(text, position)):
                raise self.error(
                    "environment", f'expected NAME="value", separated by commas, at character {position + 1}'
                )
            env[pair[1]], position = pair[2] or pair[3] or (pair[4] or "").strip(), pair.end()
        return env

    def error(self, key: str, problem: str) -> Failure:
        return Failure(f"{self.file}: [{self.name}] {key}: {problem}")


def read(path: str) -> tuple[dict[str, Section], list[str]]:
    """Its sections with those of the files that it includes, and notes."""
    sections: dict[str, Section] = {}
    _add(path := os.path.abspath(path), sections)
    files, notes = list[str](), []
    for pattern in sections.pop("include", Section("", "")).get("files").split():
        if not (found := sorted(glob.glob(os.path.join(glob.escape(os.path.dirname(path)), pattern)))):
            notes.append(f"[include] {pattern} matches no file")
        files += (file for file in found if os.path.normpath(file) != path)
    if len(files) > MAX_FILES:
        raise Failure(f"{path} includes more than {MAX_FILES} files")
    for file in files:
        _add(file, sections)
    return sections, notes


def _add(path: str, sections: dict[str, Section]) -> None:
    parser = configparser.RawConfigParser(inline_comment_prefixes=(";", "#"), strict=False)
    try:
        with open(path, "rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise Failure(f"{path} is larger than the limit of 4 MiB")
        text = decode_text(data)
        if max(map(len, text.split("\n"))) > MAX_LINE or "\0" in text:  # configparser takes quadratic time over a line.
            raise Failure(f"{path}: a line has at most {MAX_LINE} characters, and no NUL")
        parser.read_string(text, path)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Failure(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    except configparser.MissingSectionHeaderError as error:
        raise Failure(f"{path}, line {error.lineno}: expected a section, such as [program:web]") from None
    except configparser.ParsingError as error:
        raise Failure(f"{path}, line {error.errors[0][0]}: expected key = value, or a [section]") from None
    except AttributeError:  # configparser's answer to a line that continues one without a key.
        raise Failure(f"{path}: a line has no key before its =") from None
    for name in parser.sections():
        section = sections.setdefault(name.strip(), Section(name.strip(), path))
        section.values |= {key: (value.strip(), os.path.dirname(path)) for key, value in parser.items(name)}
