"""Lines of the screen. They are made of segments, so nothing ever parses them as markup."""

from collections.abc import Callable

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style

from instar._units import format_duration
from instar.text import printable

Line = list[Segment]

PLAIN, BOLD, FAINT, REVERSE = Style(), Style(bold=True), Style(dim=True), Style(reverse=True)
GOOD, BAD, WARY, CALM = Style(color="green"), Style(color="red"), Style(color="yellow"), Style(color="cyan")
FAILURES = ("failed", "timeout", "oom", "lost")
_STYLES = {
    **dict.fromkeys(("running", "succeeded", "applied"), GOOD),
    **dict.fromkeys((*FAILURES, "rolled_back"), BAD),
    **dict.fromkeys(("suspended", "stopping", "cancelled", "backoff", "deploying", "pending"), WARY),
    **dict.fromkeys(("queued", "waiting", "starting"), CALM),
}
_LONGEST = 2000  # A command can have 256 KiB, which no screen shows.


def style_of(state: str) -> Style:
    return _STYLES.get(state, PLAIN)


def safe(text: str) -> str:
    return printable(text[:_LONGEST])


def span(text: str, style: Style = PLAIN) -> Segment:
    """The one way onto the screen, so no text can drive the terminal."""
    return Segment(safe(text), style)


def cut(text: str, width: int) -> str:
    text = safe(text)
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def cell(text: str, width: int, *, right: bool = False) -> str:
    text = cut(text, width)
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding


def wrapped(text: str, width: int) -> list[str]:
    return chop_cells(safe(text), max(width, 2)) or [""]


def with_pointer(text: str, command: str, width: int) -> str:
    """If it must be cut, it names the command that has all of it."""
    pointer = f" see `{command}`"
    return text if cell_len(safe(text)) <= width else cut(text, max(width - cell_len(pointer), 0)) + pointer


def in_two(text: str, width: int) -> tuple[str, str]:
    """Broken between words, if it does not fit."""
    text, first = safe(text), wrapped(text, width)[0]
    if first != text and " " in first:
        first = first.rpartition(" ")[0]
    return first, text[len(first) :].lstrip()


def fit(line: Line, width: int, fill: Style = PLAIN) -> Line:
    """Exactly that wide."""
    fitted: Line = []
    for segment in line:
        if segment.cell_length > width:
            return [*fitted, span(cell(segment.text, width), segment.style or PLAIN)]
        fitted.append(segment)
        width -= segment.cell_length
    return [*fitted, span(" " * width, fill)]


def rule(title: str, width: int, *, is_focused: bool, note: str = "") -> Line:
    """The line above a pane. Without colour, the focus still shows in its stroke."""
    stroke = "━" if is_focused else "─"
    right = f" {note} {stroke}" if note else ""
    title = f" {cut(title, width - cell_len(right) - 4)} "
    rest = stroke * (width - 1 - cell_len(title) - cell_len(right))
    style = CALM if is_focused else FAINT
    return [span(stroke, style), span(title, BOLD), span(rest + right, style)]


def age(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(int(seconds))


def cpus(count: float) -> str:
    """At most four characters."""
    if count < 1:
        return f"{round(count, 2):g}"
    return f"{round(count, 1 if count < 100 else None):g}"


def used_of(used: float | None, booked: float | None, show: Callable[[float], str], *, unknown: str = "-") -> str:
    if booked:
        return f"{unknown if used is None else show(used)}/{show(booked)}"
    return "" if used is None else show(used)


def size(count: float) -> str:
    """At most four characters."""
    for unit in "BKMGT":
        if count < 999.5:
            return f"{round(count, 1 if count < 9.95 else None):g}{unit}"
        count /= 1024
    return f"{count:.0f}P"


def first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0].removesuffix("; the end of its output:")
