"""The form of a transition table: for each phase and event, who handles it and where that can lead."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any


class IllegalTransition(Exception):
    """A handler did what its table does not allow. This is a bug of ours, and nothing of it is committed."""


class Cell:
    def __init__(self, handler: Callable[[Any, Any], None], *leads_to: StrEnum) -> None:
        """`leads_to` has the phases that it can move to. It can always leave the phase as it is."""
        self.handler = handler
        self.leads_to = leads_to


Row = dict[type, Cell]  # By the class of the event.


class Table:
    def __init__(self, phase_of: Callable[[Any], StrEnum], rows: Mapping[Any, Row]) -> None:
        self.phase_of = phase_of
        self.rows = rows

    def fire(self, subject: object, event: object, context: object) -> bool:
        """Returns False if there is no such cell. The event is then late, and changes nothing."""
        return self._fire(self.phase_of(subject), subject, event, context) is not None

    def repeat(self, subject: object, event: object, context: object) -> None:
        """Fire until the phase stays the same."""
        before, after = None, self.phase_of(subject)
        while after is not before:
            before = after
            after = self._fire(before, subject, event, context) or before

    def _fire(self, before: StrEnum, subject: object, event: object, context: object) -> StrEnum | None:
        cell = self.rows[before].get(type(event))
        if cell is None:
            return None
        cell.handler(context, event)
        after = self.phase_of(subject)
        if after is not before and after not in cell.leads_to:
            raise IllegalTransition(f"{type(event).__name__} does not lead from {before} to {after}")
        return after
