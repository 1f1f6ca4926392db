"""The values of the arrays that sweep."""

import msgspec

from instar.messages import Job
from instard.model.sweeps import Axes, mean_size, most_added
from instard.store.bodies import encode
from instard.store.bulk import SMALL_BYTES
from instard.store.charges import Charges
from instard.store.database import Database

_CACHED = 8


class Sweeps:
    def __init__(self, database: Database, charges: Charges) -> None:
        self._db = database
        self._charges = charges
        self._cache: dict[tuple[str, float], Axes] = {}

    def put(self, array: Job, axes: Axes) -> None:
        assert array.array
        id, body = array.id, encode(axes)
        in_command = min(most_added(array.command, axes), SMALL_BYTES)  # A longer one is abridged.
        self._db.write("INSERT INTO sweeps (job, body) VALUES (?, ?)", id, body)
        self._charges.grow(id, len(body) + array.array.tasks * (mean_size(axes) + in_command))

    def get(self, array: Job) -> Axes:
        key = array.id, array.submitted_at  # An id that was never committed is given out again.
        if key not in self._cache:
            try:
                body = self._db.value("SELECT body FROM sweeps WHERE job = ?", array.id)
                axes = msgspec.json.decode(body, type=Axes)
            except (TypeError, ValueError) as error:  # TypeError is for a row that is missing.
                raise self._db.suspect(array.id, error) from None
            if len(self._cache) == _CACHED:
                self._cache.clear()
            self._cache[key] = axes
        return self._cache[key]
