"""When the jobs that wait will start, if each runs to its time limit and no other comes. It has no I/O.

Each job in turn gets the first gap that it fits, and so delays none before it.
"""

import bisect
import math
from collections.abc import Callable, Iterator

from instard.model.amounts import Amounts
from instard.model.line import Entry
from instard.scheduler.order import Line, Ranks, Walk
from instard.scheduler.supply import Node, lacking, less, more

_WORK = 100_000  # Steps of the timeline that one forecast may look at. That covers some hundreds of jobs.
_MOST_JOBS = 1000


class _Timeline:
    """What is free from each moment to the next."""

    def __init__(self, now: float, total: Amounts, ends: list[tuple[float, Amounts]]) -> None:
        free = {resource: amount - sum(held.get(resource, 0) for _, held in ends) for resource, amount in total.items()}
        self.times, self._free = [now], [free]
        for end, held in sorted(ends, key=lambda pair: pair[0]):
            if end == math.inf:
                break
            if end > self.times[-1]:
                self.times.append(end)
                self._free.append(self._free[-1])
            self._free[-1] = more(self._free[-1], held)

    def first_gap(self, start: float, seconds: float, needs: Amounts) -> float:
        for step in range(bisect.bisect_right(self.times, start) - 1, len(self.times)):
            if self.times[step] >= start + seconds:
                break
            if lacking(needs, self._free[step]):
                start = self.times[step + 1] if step + 1 < len(self.times) else math.inf
        return start

    def book(self, start: float, end: float, needs: Amounts) -> None:
        for step in range(self._split(start), self._split(end)):
            self._free[step] = less(self._free[step], needs)

    def _split(self, when: float) -> int:
        step = bisect.bisect_left(self.times, when)
        if when != math.inf and self.times[step : step + 1] != [when]:
            self.times.insert(step, when)
            self._free.insert(step, self._free[step - 1])
        return step


def starts(
    line: Line, node: Node, ranks: Ranks, whole: Callable[[Entry], tuple[int, int]], *, backfill: bool
) -> Iterator[tuple[int, float]]:
    """The number of an entry and a start, which may be infinite, for each run in turn.

    `whole` gives the runs that an entry has yet to start, and how many of them can run at once.
    """
    now, occupants = node.now, node.occupants()
    machine = _Timeline(now, node.total, [(each.deadline, each.needs) for each in occupants])
    users: dict[int, _Timeline] = {}
    walk, work, earliest = Walk(map(line.in_order, line.lanes()), ranks), _WORK, dict[str, float]()
    for _ in range(_MOST_JOBS):
        if (entry := walk.peek()) is None:
            return
        if entry.uid not in users:
            own = [(each.deadline, each.needs) for each in occupants if each.uid == entry.uid]
            users[entry.uid] = _Timeline(now, node.caps(entry.uid)[0], own)
        runs, at_once = whole(entry)
        tasks = [(each.deadline, {"slots": 1}) for each in occupants if each.id.startswith(f"{entry.number}_")]
        timelines = machine, users[entry.uid], _Timeline(now, {"slots": at_once}, tasks)
        booked = [resource for resource, amount in entry.needs.items() if amount and resource != "slots"]
        start = max([now, *(earliest.get(resource, now) for resource in booked)])
        for _ in range(runs):
            work -= len(machine.times) + len(occupants) // runs
            start = _common_gap(timelines, start, entry)
            yield entry.number, start
            if work < 0:
                return
            if start == math.inf:
                break
            for timeline in timelines:
                timeline.book(start, start + entry.seconds, entry.needs)
        if not backfill or start == math.inf:  # Then nothing that wants the same can pass it.
            earliest |= dict.fromkeys(booked, start)
        walk.take(entry.quota)


def _common_gap(timelines: tuple[_Timeline, ...], start: float, entry: Entry) -> float:
    before = None
    while start not in (before, math.inf):
        before = start
        for timeline in timelines:
            start = timeline.first_gap(start, entry.seconds, entry.needs)
    return start
