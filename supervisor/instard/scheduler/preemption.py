"""Which preemptible jobs must stop for those of higher priority. It has no I/O."""

import functools
import math
from collections import Counter
from collections.abc import Container, Sequence

from msgspec import Struct

from instard.model.amounts import Amounts
from instard.model.line import Entry, Occupant
from instard.scheduler.order import Line, Ranks, Walk
from instard.scheduler.supply import Node, lacking, less, more

JOBS = 64  # That one plan makes room for.
_EFFORT = 500  # Once a plan has weighed so many candidates, it leaves more victims to the next.
_MOST_SEARCHED = 32  # Beyond so many victims, or so many tries, the greedy choice stands.
_TRIES = 5000


class Choice(Struct):
    entry: Entry  # The job or the array that gets the room,
    starts: int  # and how many starts it is then to have.
    victims: list[str]


def choose(line: Line, node: Node, ranks: Ranks, starts: Sequence[int], spared: Container[int]) -> list[Choice]:
    """Those in `starts` need no victim, and the jobs of `spared` users are none.

    The room of jobs that are ending counts as free, and what an earlier job waits to use as taken.
    """
    occupants, room = node.supply().as_it_is()
    # The cheapest loss comes first: the lowest priority, and then the least work done.
    candidates = [each for each in occupants if each.is_preemptible and each.uid not in spared]
    candidates.sort(key=lambda each: (each.priority, -each.started))
    # A victim goes back into the line. Those who may be behind it then must wait for the plan that sees it there.
    returning = max((each.priority for each in occupants if each.comes_back), default=-math.inf)
    for each in occupants:
        room = more(room, each.needs) if each.is_leaving else room
    choices, caps, in_vain = list[Choice](), dict[int, Amounts](), set[str]()
    starting, served = Counter(starts), Counter[int]()
    walk, effort = Walk(map(line.in_order, line.lanes()), ranks), _EFFORT
    for _ in range(JOBS):
        entry = walk.peek()
        if entry is None or not candidates or (choices and effort < 0):
            break
        if entry.priority <= max(candidates[0].priority, returning):
            break
        if entry.uid not in caps:
            caps[entry.uid] = node.caps(entry.uid)[1]
        is_capped = bool(lacking(entry.needs, caps[entry.uid]))
        caps[entry.uid] = less(caps[entry.uid], entry.needs)
        if is_capped:
            walk.drop_stream()
            continue
        deficit = {resource: entry.needs[resource] - room[resource] for resource in lacking(entry.needs, room)}
        served[entry.number] += 1
        is_starting = served[entry.number] <= starting[entry.number]
        chosen: list[Occupant] | None = []
        if not is_starting and any(entry.needs[resource] for resource in in_vain):
            chosen = None  # The room would go to that earlier job.
        elif not is_starting and deficit:
            effort -= len(candidates)
            chosen = fewest(deficit, [each for each in candidates if _gives_way(each, entry)])
        if chosen is None:
            in_vain.update(deficit)
            walk.drop_stream()
        else:
            walk.take()
        if chosen:
            choices.append(Choice(entry, served[entry.number], [each.id for each in chosen]))
            returning = max(returning, *(each.priority for each in chosen))
            gone = set(choices[-1].victims)
            candidates = [each for each in candidates if each.id not in gone]
            room = functools.reduce(more, (each.needs for each in chosen), room)
        room = less(room, entry.needs)
    return choices


def _gives_way(candidate: Occupant, entry: Entry) -> bool:
    """A task that was starting as its array's priority was raised has kept its own."""
    return candidate.priority < entry.priority and not candidate.id.startswith(f"{entry.number}_")


def fewest(deficit: Amounts, candidates: Sequence[Occupant]) -> list[Occupant] | None:
    """The fewest that cover the deficit, and the earlier candidates among equals. None if all would not do."""
    if any(sum(each.needs[resource] for each in candidates) < amount for resource, amount in deficit.items()):
        return None
    greedy = _greedy(deficit, candidates)
    search = _Search([each for each in candidates if any(each.needs[resource] for resource in deficit)])
    for count in range(1, min(len(greedy), _MOST_SEARCHED) + 1):
        if (found := search.cover(deficit, 0, count)) is not None:
            return found
    return greedy


def _after(deficit: Amounts, victim: Occupant) -> Amounts:
    return {resource: amount for resource, amount in less(deficit, victim.needs).items() if amount > 0}


def _greedy(deficit: Amounts, candidates: Sequence[Occupant]) -> list[Occupant]:
    """The most helpful first, and then without those that turn out not to be needed."""

    def helpfulness(each: Occupant) -> float:
        return sum(min(each.needs[resource] / amount, 1) for resource, amount in deficit.items())

    chosen, left = [], deficit
    for each in sorted(candidates, key=helpfulness, reverse=True):
        if any(each.needs[resource] for resource in left):
            chosen.append(each)
            left = _after(left, each)
    surplus = {resource: sum(each.needs[resource] for each in chosen) - amount for resource, amount in deficit.items()}
    needed = []
    for each in reversed(chosen):
        if lacking(each.needs, surplus):
            needed.append(each)
        else:
            surplus = less(surplus, each.needs)
    return needed


class _Search:
    def __init__(self, candidates: list[Occupant]) -> None:
        self._candidates = candidates
        self._tries = _TRIES
        self._largest: list[Amounts] = [{}]  # Among the candidates from each on.
        for each in reversed(candidates):
            self._largest.append({name: max(n, self._largest[-1].get(name, 0)) for name, n in each.needs.items()})
        self._largest.reverse()

    def cover(self, deficit: Amounts, start: int, count: int) -> list[Occupant] | None:
        if not deficit:
            return []
        tried = set()
        for place in range(start, len(self._candidates)):
            self._tries -= 1
            if self._tries < 0 or any(count * self._largest[place][name] < n for name, n in deficit.items()):
                break
            each = self._candidates[place]
            left = _after(deficit, each)
            if left != deficit and tuple(left.items()) not in tried:
                tried.add(tuple(left.items()))
                if (rest := self.cover(left, place + 1, count - 1)) is not None:
                    return [each, *rest]
        return None
