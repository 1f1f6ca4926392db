"""A list with a selection. Only the rows in view are formatted, so a long one costs no more than a short one."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from rich.cells import cell_len

from instartop import _text as text
from instartop._rows import Column, Row
from instartop._text import BOLD, PLAIN, REVERSE, Line, span

T = TypeVar("T")

_LEAST_DETAIL, _AMPLE_DETAIL = 12, 40
_LEAST_NAME = 8


class Table(Generic[T]):
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self.items: dict[str, T] = {}
        self.key: str | None = None  # The selection stays on its job or service, wherever the row moves.
        self._index = 0
        self._top = 0
        self.page = 1

    @property
    def selected(self) -> T | None:
        return self.items.get(self.key or "")

    def fill(self, items: dict[str, T]) -> None:
        self.items = items
        if self.key in items:
            self._index = list(items).index(self.key)
        self.move(0)

    def move(self, rows: int) -> None:
        self._index = max(min(self._index + rows, len(self.items) - 1), 0)
        self.key = list(self.items)[self._index] if self.items else None

    def rewind(self) -> None:
        """The next `fill` selects the first row."""
        self.key, self._index = None, 0

    def extent(self) -> str:
        """Which rows were last drawn, unless that is all of them."""
        count = len(self.items)
        return f"{self._top + 1}-{min(self._top + self.page, count)} of {count}" if count > self.page else ""

    def draw(
        self, row_of: Callable[[T], Row], width: int, height: int, *, is_focused: bool, from_start: bool = False
    ) -> list[Line]:
        """The heading, and up to `height` rows: around the selection, or else the first."""
        self.page = height = max(height, 1)
        shown = 0 if from_start else self._index
        self._top = max(min(self._top, shown, len(self.items) - height), shown - height + 1, 0)
        rows = [row_of(item) for item in list(self.items.values())[self._top : self._top + height]]
        widths = self._widths(rows, width)
        heading = Row([column.title for column in self._columns], "", "DETAIL")
        lines = [[span("".join(piece.text for piece in self._line(heading, widths, width, " ")), BOLD)]]
        for index, row in enumerate(rows, self._top):
            is_selected = is_focused and index == self._index
            line = self._line(row, widths, width, ">" if is_selected else " ")
            if is_selected:
                line = text.fit([span(piece.text, REVERSE) for piece in line], width, REVERSE)
            lines.append(line)
        return lines

    def _widths(self, rows: list[Row], width: int) -> list[int]:
        widths = []
        for place, column in enumerate(self._columns):
            widest = max((cell_len(text.safe(row.cells[place])) for row in rows), default=0)
            widths.append(max(min(widest, column.most), column.least, len(column.title)))
        names = [place for place, column in enumerate(self._columns) if column.title in ("NAME", "USER")]
        while _room(widths, width) < _LEAST_DETAIL:
            place = max(names, key=widths.__getitem__)
            if widths[place] <= _LEAST_NAME:
                break
            widths[place] -= 1
        if _room(widths, width) - len(widths) >= _AMPLE_DETAIL:
            return [each + 1 for each in widths]
        return widths

    def _line(self, row: Row, widths: list[int], width: int, mark: str) -> Line:
        # On a narrow screen, why a job waits or has failed matters more than its figures.
        is_reason = row.state in ("queued", *text.FAILURES) and self._columns[0].title == "ID"
        skips_numbers = is_reason and _room(widths, width) < _AMPLE_DETAIL
        line = [span(mark)]
        for column, content, room in zip(self._columns, row.cells, widths, strict=True):
            if not (column.is_number and skips_numbers):
                style = text.style_of(row.state) if column.title == "STATE" else PLAIN
                line += [span(text.cell(content, room, right=column.is_number), style), span(" ")]
        return [*line, span(f" {row.detail}")]


def _room(widths: list[int], width: int) -> int:
    """What is left for the detail."""
    return width - sum(widths) - len(widths) - 2
