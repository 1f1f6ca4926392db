"""Who starts next, with no I/O.

Jobs are taken by priority, then by age. One that does not fit reserves what it needs, so later jobs get
only what it could not use, and it is never starved. That uses up whatever it is short of, so every later
job of the same user that books the same kinds of resource must wait too. Such jobs form a lane, and
only a lane's head is looked at: the cost is in the number of users, not of jobs.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from instard.model.amounts import Amounts
from instard.store.queue import Entry


class Blocked(Struct):
    entry: Entry
    resource: str
    by_cap: bool  # The user's, not the node's.


class Plan(Struct):
    starts: list[int] = []
    blocked: dict[str, Blocked] = {}  # By lane.


def plan(lanes: Iterable[Iterator[Entry]], free: Amounts, free_for: Callable[[int], Amounts], limit: int) -> Plan:
    """`free_for` gives what is left of a user's caps, and lacks the resources that have none."""
    result, free, users = Plan(), dict(free), dict[int, Amounts]()
    heads: list[tuple[int, int, Entry, Iterator[Entry]]] = []

    def advance(lane: Iterator[Entry]) -> None:
        if entry := next(lane, None):
            heapq.heappush(heads, (-entry.priority, entry.number, entry, lane))

    for lane in lanes:
        advance(lane)
    while heads and len(result.starts) < limit:
        _, _, entry, lane = heapq.heappop(heads)
        if entry.uid not in users:
            users[entry.uid] = free_for(entry.uid)
        for _ in range(min(entry.quota, limit - len(result.starts))):
            # Held back by its user's cap, it reserves nothing of the node, which others can use meanwhile.
            if short := _take(users[entry.uid], entry.needs):
                result.blocked[entry.lane] = Blocked(entry, short, True)
                break
            if short := _take(free, entry.needs):
                result.blocked[entry.lane] = Blocked(entry, short, False)
                break
            result.starts.append(entry.number)
        else:
            if len(result.starts) < limit:
                advance(lane)
    return result


def _take(free: Amounts, needs: Amounts) -> str | None:
    """Returns a resource of which there was too little."""
    short = None
    for resource, amount in needs.items():
        if amount and resource in free:
            short = short or (resource if amount > free[resource] else None)
            free[resource] = max(free[resource] - amount, 0)
    return short
