"""Keeps the jobs that no longer fit the node out of the planner's way, until the node has grown."""

import functools

from instard.model.line import Entry
from instard.scheduler.queue import Queue
from instard.store import Store

_BATCH = 1000


class Parking:
    def __init__(self, store: Store, queue: Queue) -> None:
        self._store = store
        self._queue = queue
        self._may_have_any = True
        self._node: object = None  # As it was when the last pass over the queue began,
        self._position: int | None = None  # and how far that has come.

    def look_again(self) -> None:
        self._may_have_any, self._node = True, None

    def park(self, misfits: list[Entry]) -> None:
        for entry in misfits:
            self._store.queue.park(entry)
            if not self._may_have_any:  # Then we have not followed the node either.
                self.look_again()

    def let_back(self) -> bool:
        """Returns whether there are more to look at."""
        if not self._may_have_any:
            return False
        self._store.on_rollback(self.look_again)
        node = self._queue.total(), self._queue.reservations.counts()
        if node != self._node:
            self._node, self._may_have_any = node, self._store.queue.any_parked()
            self._position = 0 if self._may_have_any else None
        if self._position is not None:
            self._position = self._store.queue.unpark(self._position, _BATCH, functools.cache(self._queue.most_for))
        return self._position is not None
