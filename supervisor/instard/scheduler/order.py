"""The order of the queue, with no I/O: by priority, then by its user's past use if that counts, then by age."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from instard.model.amounts import Amounts
from instard.model.line import Entry

HEAD_START_SECONDS = 1.0  # A run counts for so long at once, so that equal users take turns within one plan.


class Line(Protocol):
    """The jobs of one user that book the same kinds of resource form a lane. All is read as it is asked for."""

    def lanes(self) -> list[str]: ...

    def in_order(self, lane: str) -> Iterator[Entry]: ...

    def by_shape(self, lane: str, most: Amounts, depth: int) -> Iterable[Iterator[Entry]]:
        """For up to `depth` sizes within `most`, and each priority: those jobs, the shortest first."""


class Ranks:
    """Lower goes first. Here all users are equal."""

    def of(self, uid: int) -> float:
        return 0.0

    def charge(self, entry: Entry) -> bool:
        """For one that is to start. Returns whether a rank has changed."""
        return False


class FairRanks(Ranks):
    """A user's rank is the largest part that they have used of any resource, for each share that they have."""

    def __init__(self, use_of: Callable[[int], dict[str, float]], shares: Mapping[int, float], total: Amounts) -> None:
        self._use_of = use_of
        self._shares = shares
        self._total = total
        self._use: dict[int, dict[str, float]] = {}

    def _use_by(self, uid: int) -> dict[str, float]:
        if uid not in self._use:
            self._use[uid] = dict(self._use_of(uid))
        return self._use[uid]

    def of(self, uid: int) -> float:
        parts = (used / self._total[resource] for resource, used in self._use_by(uid).items() if self._total[resource])
        return max(parts, default=0.0) / self._shares.get(uid, 1.0)

    def charge(self, entry: Entry) -> bool:
        use = self._use_by(entry.uid)
        for resource, amount in entry.needs.items():
            use[resource] = use.get(resource, 0.0) + amount * HEAD_START_SECONDS
        return True


class Walk:
    """Merges sorted streams of entries. Only the head of each is read, so the cost is not in the number of jobs."""

    def __init__(
        self,
        streams: Iterable[Iterator[Entry]],
        ranks: Ranks,
        *,
        shortest_first: bool = False,
        taken: dict[int, int] | None = None,
    ) -> None:
        """`taken` counts the starts of each entry, and may be shared with another walk."""
        self._ranks = ranks
        self._shortest_first = shortest_first
        self._taken = {} if taken is None else taken
        self._heads: list[tuple[tuple[float, ...], Entry, Iterator[Entry]]] = []
        for stream in streams:
            self._push(stream)

    def _key(self, entry: Entry) -> tuple[float, ...]:
        seconds = entry.seconds if self._shortest_first else 0
        return -entry.priority, self._ranks.of(entry.uid), seconds, entry.turn, entry.number

    def _push(self, stream: Iterator[Entry]) -> None:
        for entry in stream:
            if self._taken.get(entry.number, 0) < entry.quota:
                heapq.heappush(self._heads, (self._key(entry), entry, stream))
                return

    def peek(self) -> Entry | None:
        return self._heads[0][1] if self._heads else None

    def take(self, tasks: int = 1) -> None:
        """The head starts, or so many of its tasks do."""
        _, entry, stream = self._heads[0]
        self._taken[entry.number] = self._taken.get(entry.number, 0) + tasks
        has_changed = self._ranks.charge(entry)
        if self._taken[entry.number] >= entry.quota:
            heapq.heappop(self._heads)
            self._push(stream)
        if has_changed:
            self._heads = [(self._key(head), head, rest) for _, head, rest in self._heads]
            heapq.heapify(self._heads)

    def drop_stream(self) -> None:
        """The head cannot start, and so neither can those behind it in its stream."""
        heapq.heappop(self._heads)
