"""What is free, of the node or of one user's caps, and what the jobs that wait have claimed of it. It has no I/O."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence

from msgspec import Struct

from instard.model.amounts import Amounts
from instard.model.line import Entry, Occupant


class Claim(Struct):
    """Another job may start if it ends by `horizon`, or needs no more than is `spare`."""

    entry: Entry
    not_before: Callable[[], float] | None = None  # A claim on a user's caps waits for the node too.
    horizon: float | None = None  # Worked out only once another job asks.
    spare: Amounts = {}


def lacking(needs: Amounts, free: Amounts) -> list[str]:
    """A resource that `free` does not name has no limit."""
    return [resource for resource, amount in needs.items() if amount and amount > free.get(resource, amount)]


def less(free: Amounts, needs: Amounts) -> Amounts:
    return {resource: amount - needs.get(resource, 0) for resource, amount in free.items()}


def more(free: Amounts, needs: Amounts) -> Amounts:
    return {resource: amount + needs.get(resource, 0) for resource, amount in free.items()}


class Supply:
    def __init__(self, total: Amounts, free: Amounts, occupants: Callable[[], Sequence[Occupant]], now: float) -> None:
        self.total = total
        self.free = free
        self._occupants = occupants
        self._now = now
        self._started: list[Occupant] = []
        self._claims: list[Claim] = []
        self._awaited: set[str] = set()

    def claim(self, entry: Entry, not_before: Callable[[], float] | None = None) -> Callable[[], float]:
        """Returns what gives the claim's horizon."""
        claim = Claim(entry, not_before)
        self._claims.append(claim)
        self._awaited.update(lacking(entry.needs, self.free))
        return lambda: self._work_out(claim)

    def may_claim(self, entry: Entry) -> bool:
        """The first job that waits for each resource may, unless it could not run beside those before it anyway."""
        if not self._claims:
            return True
        beside = self.total
        for claim in self._claims:
            beside = less(beside, claim.entry.needs)
        return not self._awaited.issuperset(lacking(entry.needs, self.free)) and not lacking(entry.needs, beside)

    def claim_outright(self, entry: Entry) -> None:
        """With no regard to time."""
        left = self._claims[-1].spare if self._claims else self.free
        self._claims.append(Claim(entry, None, -math.inf, less(left, entry.needs)))

    def refuses(self, needs: Amounts, ends: float) -> str | None:
        """A resource of which a job that ends then cannot have so much."""
        if short := lacking(needs, self.free):
            return short[0]
        for claim in self._claims:
            if ends > self._work_out(claim) and (short := lacking(needs, claim.spare)):
                return short[0]
        return None

    def take(self, occupant: Occupant) -> None:
        for claim in self._claims:
            if occupant.deadline > self._work_out(claim):
                claim.spare = less(claim.spare, occupant.needs)
        self.free = less(self.free, occupant.needs)
        self._started.append(occupant)

    def _work_out(self, claim: Claim) -> float:
        """A job with no running clock may end at any moment. So its end counts for the horizon, but frees no spare."""
        if claim.horizon is None:
            soonest, _ = self.prospects(claim.entry.needs)
            claim.horizon = self._now if soonest == math.inf else soonest
            if claim.not_before:
                claim.horizon = max(claim.horizon, claim.not_before())
            occupants, then = self.as_it_is()
            for each in occupants:
                then = more(then, each.needs) if each.deadline <= claim.horizon else then
            claim.spare = less(then, claim.entry.needs)
        return claim.horizon

    def prospects(self, needs: Amounts) -> tuple[float, float]:
        """When the time limits make room for so much: at best, and at worst."""
        occupants, free = self.as_it_is()
        at_best = self._first_fit(needs, free, ((each.soonest(self._now), each.needs) for each in occupants))
        return at_best, self._first_fit(needs, free, ((each.deadline, each.needs) for each in occupants))

    def as_it_is(self) -> tuple[list[Occupant], Amounts]:
        """The occupants, and what is free. On a node that has shrunk that is less than nothing."""
        occupants = [*self._occupants(), *self._started]
        return occupants, {
            resource: min(amount, self.total[resource] - sum(each.needs.get(resource, 0) for each in occupants))
            for resource, amount in self.free.items()
        }

    def _first_fit(self, needs: Amounts, free: Amounts, ends: Iterable[tuple[float, Amounts]]) -> float:
        when = self._now
        for end, held in sorted(ends, key=lambda pair: pair[0]):
            if not lacking(needs, free):
                break
            free, when = more(free, held), max(end, when)
        return math.inf if lacking(needs, free) else when


class Node(Struct):
    """All that a plan may know beside the line."""

    total: Amounts  # Without what services reserve.
    free: Amounts
    caps: Callable[[int], tuple[Amounts, Amounts]]  # A user's, and what is left of them. Both lack what has no cap.
    occupants: Callable[[], Sequence[Occupant]]
    now: float

    def supply(self) -> Supply:
        return Supply(self.total, self.free, self.occupants, self.now)

    def without(self, ids: Container[str]) -> "Node":
        """As it is once these, and those that are leaving, have gone."""
        staying = [each for each in self.occupants() if not each.is_leaving and each.id not in ids]
        gone = [each for each in self.occupants() if each.is_leaving or each.id in ids]

        def freed(supply: Supply, uid: int | None = None) -> Amounts:
            needs = (each.needs for each in gone if uid in (None, each.uid))
            return {
                name: max(amount, 0) for name, amount in functools.reduce(more, needs, supply.as_it_is()[1]).items()
            }

        def caps(uid: int) -> tuple[Amounts, Amounts]:
            return self.caps(uid)[0], freed(self.supply_of(uid), uid)

        return Node(self.total, freed(self.supply()), caps, lambda: staying, self.now)

    def supply_of(self, uid: int) -> Supply:
        total, free = self.caps(uid)
        return Supply(total, free, lambda: [each for each in self.occupants() if each.uid == uid], self.now)
