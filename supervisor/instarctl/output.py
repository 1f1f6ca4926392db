"""Printing. Whatever came from a user passes through `printable`, so it cannot drive a terminal."""

from __future__ import annotations

import json
import os
import stat
import sys
import time

from instar._stdio import discard
from instar.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from instar.errors import CallError

VERDICT_UNKNOWN = 4
_RED, _GREEN, _YELLOW = 31, 32, 33
_COLOURS = {
    **dict.fromkeys(("failed", "timeout", "oom", "lost", "rolled_back", "error"), _RED),
    **dict.fromkeys(("running", "succeeded", "applied", "ok"), _GREEN),
    **dict.fromkeys(("suspended", "stopping", "cancelled", "warning", "backoff", "deploying"), _YELLOW),
}
_COLOURED_COLUMNS = ("STATE", "VERDICT", "LEVEL")


class Failure(Exception):
    """The command cannot be carried out."""


class UsageError(Exception):
    """The command line is wrong."""


def complain(message: str) -> None:
    _to_stderr(f"instar: {lines(message)}\n")


def _to_stderr(text: str) -> None:
    """If stderr cannot be written, that changes neither what we do nor our exit status."""
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        discard(2)


def is_foreground(fd: int) -> bool:
    """Job control applies to our controlling terminal alone."""
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return True


def piped_stdout() -> int | None:
    """The descriptor of stdout, if it has a reader that can leave."""
    mode = os.fstat(1).st_mode
    return 1 if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) else None


def lines(text: str) -> str:
    return "\n".join(map(printable, text.rstrip().split("\n")))


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_refusal(error: CallError) -> None:
    print_json({"error": error.name, "parameters": error.parameters})


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)


class Progress:
    """One line on stderr, if that is a terminal and we are in its foreground. The line is erased afterwards."""

    def __enter__(self) -> Progress:
        self._is_wanted = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._is_shown = False
        return self

    def show(self, done: int, total: int, detail: str = "") -> None:
        self._is_shown = self._is_wanted and sys.stderr.isatty() and is_foreground(2)
        if self._is_shown:
            line = f"[{'#' * (20 * done // max(total, 1)):<20}] {done}/{total} {printable(detail)}"
            _to_stderr(f"\r{_cut(line, (os.get_terminal_size(2).columns or 80) - 1)}\x1b[K")

    def __exit__(self, *_: object) -> None:
        if self._is_shown and is_foreground(2):
            _to_stderr("\r\x1b[K")


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    for name, value in fields:
        if value is not None and value != "":
            print(f"{name:<11} {printable(str(value))}")


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]], *, fit: bool = True) -> None:
    """On a terminal, the last column is cut to fit."""
    table = [list(heading), *([printable("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(_width(row[column]) for row in table) for column in range(len(heading) - 1)]
    is_terminal = sys.stdout.isatty()
    has_colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    columns = os.get_terminal_size().columns if is_terminal and fit else 0
    while columns and sum(widths) + 2 * len(widths) + 8 > columns and max(widths[1:], default=0) > 9:
        widths[widths.index(max(widths[1:]), 1)] -= 1  # The first column has the id, and is never narrowed.
    room = max(columns - sum(widths) - 2 * len(widths), 4) if columns else sys.maxsize
    for row in table:
        cells = []
        for title, cell, width in zip(heading, row, widths, strict=False):
            cell = _cut(cell, width)
            padding = " " * (width - _width(cell))
            if has_colour and title in _COLOURED_COLUMNS and cell in _COLOURS:
                cell = f"\x1b[{_COLOURS[cell]}m{cell}\x1b[0m"
            cells.append(cell + padding)
        print("  ".join([*cells, _cut(row[-1], room)]).rstrip())


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    import unicodedata

    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in spacing)


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[: width - 1]
    while text and _width(text) >= width:
        text = text[:-1]
    return text + "…"
