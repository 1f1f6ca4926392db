"""Which slots of a schedule have had their turn. All times here are Unix time, which can jump either way."""

from typing import Protocol

from msgspec import Struct

LATE_SECONDS = 60.0  # Slots that are later than this are run as one.
_SPANS_KEPT = 64


class Slots(Protocol):
    def after(self, when: float) -> float | None: ...

    def last_by(self, when: float) -> float | None: ...


class Timetable(Struct, omit_defaults=True):
    name: str
    rhythm: str  # The expression and the time zone.
    digest: str  # Of all its settings, as they were last applied.
    through: float  # No slot up to here is owed.
    done: list[tuple[float, float]] = []  # Unbroken runs of slots, which a clock that is set back must not repeat.
    jobs: list[str] = []  # The last that it submitted, oldest first.
    skipped: int = 0  # Since the last of them.


def _done_until(table: Timetable, slot: float) -> float | None:
    return next((last for first, last in table.done if first <= slot <= last), None)


def next_slot(table: Timetable, slots: Slots, now: float) -> float | None:
    """It may have passed."""
    slot = slots.after(min(table.through, now))
    while slot is not None and (last := _done_until(table, slot)) is not None:
        slot = slots.after(last)
    return slot


def skip_downtime(table: Timetable, slots: Slots, now: float, *, catch_up: bool) -> None:
    """Of the slots that passed while nothing ran, it leaves the last one, or none."""
    last = slots.last_by(now) if catch_up else None
    table.through = max(table.through, now if last is None else last - 0.5)


def take(table: Timetable, slots: Slots, slot: float, now: float) -> None:
    """For a slot that has come. A late one stands for all that have passed."""
    if now - slot > LATE_SECONDS:
        slot = max(slot, slots.last_by(now) or slot)
    if table.done and slots.after(table.done[-1][1]) == slot:
        table.done = [*table.done[:-1], (table.done[-1][0], slot)]
    else:
        table.done = [*table.done, (slot, slot)][-_SPANS_KEPT:]
    table.through = slot
