"""The jobs that have room, for the plans that need more than their sums.

To read thousands of records for each plan would be slow, so this keeps them until the store says that one has changed.
"""

import contextlib

from instard.model.line import Occupant, occupant_of
from instard.model.states import STARTED_STATES
from instard.store import BadRecord, Store

_MOST_CHANGES = 10_000  # If no plan asks for so long, it is cheaper to start anew.


class Occupants:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, Occupant] | None = None
        self._changed: set[str] = set()
        store.jobs.on_put = self._note

    def forget(self) -> None:
        self._known, self._changed = None, set()

    def _note(self, id: str) -> None:
        if self._known is not None:
            self._changed.add(id)
            self._store.on_rollback(lambda: self._changed.add(id))
            if len(self._changed) > _MOST_CHANGES:
                self.forget()

    def all(self) -> list[Occupant]:
        table = self._store.jobs
        if self._known is None:
            self._known, self._changed = {}, {id for state in STARTED_STATES for id in table.ids(state)}
            if self._store.is_in_transaction:
                self._store.on_rollback(self.forget)
        for id in self._changed:
            self._known.pop(id, None)
            with contextlib.suppress(BadRecord):  # Its stand-in is a change too.
                record = table.get(id)
                if record and record.job.state in STARTED_STATES and not record.job.array and not record.job.service:
                    self._known[id] = occupant_of(record)
        self._changed = set()
        return list(self._known.values())
