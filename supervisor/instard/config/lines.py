"""On which line a key stands. tomllib does not say, so this scans a text that it has already accepted."""

import re
import tomllib

KeyPath = tuple[str | int, ...]

_NAME = r"""(?:[A-Za-z0-9_-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_KEY = rf"{_NAME}(?:[ \t]*\.[ \t]*{_NAME})*"
_STATEMENT = re.compile(rf"[ \t]*(?:(?P<header>\[\[?)[ \t]*(?P<table>{_KEY})[ \t]*\]\]?|(?P<key>{_KEY})[ \t]*=)")
_TOKEN = re.compile(
    r'''"""(?:[^\\]|\\.)*?"{3,5}|''' r"""'''.*?'{3,5}|"(?:[^"\\]|\\.)*"|'[^']*'|#[^\n]*|[][{}\n]""", re.DOTALL
)


def line_of(text: str, wanted: KeyPath) -> int:
    """The line of the key, or else of the nearest table or key that holds it."""
    best = (0, 0)  # How many names match, and where.
    table: KeyPath = ()
    items: dict[KeyPath, int] = {}
    position = 0
    while position < len(text):
        if statement := _STATEMENT.match(text, position):
            if statement["header"]:
                table = _split(statement["table"])
                if statement["header"] == "[[":
                    items[table] = items.get(table, -1) + 1
                    table += (items[table],)
            path = table + (_split(statement["key"]) if statement["key"] else ())
            shared = min(len(path), len(wanted))
            if path[:shared] == wanted[:shared] and shared > best[0]:
                best = (shared, position)
        position = _end_of_statement(text, statement.end() if statement else position)
    return text.count("\n", 0, best[1]) + 1


def _end_of_statement(text: str, position: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, position):
        if token[0] in "[{":
            depth += 1
        elif token[0] in "]}":
            depth -= 1
        elif token[0] == "\n" and depth == 0:
            return token.end()
    return len(text)


def _split(key: str) -> KeyPath:
    names = re.findall(_NAME, key)
    return tuple(next(iter(tomllib.loads(f"{name}=0"))) if name[0] in "\"'" else name for name in names)


def dotted(path: KeyPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
