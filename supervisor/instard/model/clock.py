"""Time, as an argument. A field that ends in `_at` holds Unix time, and any other time is CLOCK_MONOTONIC."""

from collections.abc import Iterable

from msgspec import Struct

AT_ONCE = 0.0  # As a time to wake.
DATE_CHECK_SECONDS = 10.0  # How long a change of the date can go unnoticed.


class Now(Struct, frozen=True):
    mono: float  # For deadlines. All processes of one boot share this clock.
    wall: float  # For what people read.
    boot: str  # Monotonic times and pids from another boot mean nothing.


def soonest(wakes: Iterable[float | None]) -> float | None:
    return min((wake for wake in wakes if wake is not None), default=None)
