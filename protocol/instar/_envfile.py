"""Env files: NAME=value lines, with `export`, comments and quotes as in a shell. Nothing is expanded."""

import re

from instar._files import decode_text

MAX_BYTES = 1 << 20

_BLANK = re.compile(r"[ \t\xa0]*(?:#.*)?(?:\n|\Z)")
_NAME = re.compile(r"[ \t\xa0]*(?:export[ \t]+)?([^\W\d][\w.-]*)[ \t]*=([ \t]*)")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"|'([^']*)'""", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "\n": "", '"': '"', "\\": "\\", "$": "$", "`": "`"}


def parse_env(data: bytes) -> dict[str, str]:
    """Raises ValueError, naming the line but never showing it, as it may hold a secret."""
    if len(data) > MAX_BYTES:
        raise ValueError("an env file is at most 1 MiB")
    try:
        text = decode_text(data, "surrogateescape")
    except UnicodeDecodeError:
        raise ValueError("it is damaged UTF-16; save it as UTF-8") from None
    env: dict[str, str] = {}
    position = 0

    def error(problem: str) -> ValueError:
        line = text.count("\n", 0, position) + 1
        return ValueError(f"line {line}: {problem}")

    while position < len(text):
        if blank := _BLANK.match(text, position):
            position = blank.end()
            continue
        if not (name := _NAME.match(text, position)):
            raise error("expected NAME=value")
        if text.startswith(("'", '"'), name.end()):
            if not (quoted := _QUOTED.match(text, name.end())):
                raise error(f"the quote after {name[1]}= is never closed")
            if not (rest := _BLANK.match(text, quoted.end())):
                raise error(f"text follows the closing quote of {name[1]}")
            value = quoted[2] if quoted[1] is None else re.sub(r"\\(.)", _unescape, quoted[1], flags=re.DOTALL)
            end = rest.end()
        else:
            newline = text.find("\n", name.end())
            end = len(text) if newline < 0 else newline + 1
            value = re.split(r"[ \t]#", name[2] + text[name.end() : end])[0].strip(" \t\n")
        if "\0" in value:
            raise error(f"{name[1]} holds a NUL character")
        env[name[1]] = value
        position = end
    return env


def _unescape(match: re.Match[str]) -> str:
    return _ESCAPES.get(match[1], match[0])
