"""What the daemon's loop gives turns to."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import trio

SLICE_SECONDS = 0.01


class Alarm:
    """When something is next due, by CLOCK_MONOTONIC. It may ring early, as the store has the truth, but never late."""

    def __init__(self) -> None:
        self.at = math.inf
        self.on_set: Callable[[], None] = lambda: None

    def set(self, when: float | None) -> None:
        if when is not None and when < self.at:
            self.at = when
            self.on_set()

    def ring(self) -> None:
        self.set(0.0)

    def clear(self) -> None:
        self.at = math.inf


class Worker(ABC):
    alarm: Alarm

    def resume(self, nursery: trio.Nursery) -> None:
        """This generation has taken the writer's lock, so another may have changed anything in the store."""
        self.alarm.ring()

    @abstractmethod
    def work(self) -> None:
        """Do a bounded amount of work inside the turn's transaction, and set the alarm for the rest."""

    @abstractmethod
    def on_failure(self, error: Exception) -> None:
        """Its work could not be committed, even alone. It tries again after a pause."""


class Slice:
    """A share of one turn. Whatever can take longer stops when this is over, and goes on in a later turn."""

    def __init__(self, seconds: float = SLICE_SECONDS) -> None:
        self._end = time.monotonic() + seconds

    def is_over(self) -> bool:
        return time.monotonic() > self._end
