"""Who starts next. This is the whole policy, with no I/O and no clock, and the benchmark runs it too.

Jobs start in their order until one does not fit. That one claims the room that the time limits promise it, and others
may pass it only if they end before then or need nothing of that room: EASY backfill. Those are tried shortest first.

A job that its user's cap holds back claims only that cap, so other users go on meanwhile.
"""

from collections.abc import Callable

from msgspec import Struct

from instard.model.line import Entry, Holder
from instard.scheduler import preemption
from instard.scheduler.order import Line, Ranks, Walk
from instard.scheduler.room import Node, Room, lacking

_SHAPES = 400  # The sizes of job that one plan tries to backfill, the smallest first.
_SHAPES_PER_LANE = 8, 100  # At least, and at most.


class Rules(Struct, frozen=True):
    backfill: bool = True
    may_preempt: bool = False  # False spares the search when no job is preemptible.
    prolog_seconds: float = 0.0  # A job has its room for so long before its time limit counts.
    ranks: Callable[[], Ranks] = Ranks


class Blocked(Struct):
    entry: Entry
    resource: str
    by_cap: bool  # The user's, not the node's.


class Plan(Struct):
    starts: list[int] = []
    blocked: dict[str, Blocked] = {}  # The head of each lane that has to wait.
    first: Entry | None = None  # The first in line that waits for the node.
    backfilled: set[int] = set()  # Those of the starts that pass it.
    victims: dict[str, int] = {}  # The jobs to preempt, and for whom.


def plan(line: Line, node: Node, rules: Rules, limit: int) -> Plan:
    """It stops at `limit` starts."""
    planning = _Planning(node, rules, limit)
    if rules.may_preempt:
        planning.plan.victims = preemption.choose(line, node, rules.ranks())
        # A preempted job must not slip back into the room that it has just left.
        planning.backfills &= not planning.plan.victims and not any(each.is_preempted for each in node.holders())
    planning.start_in_order(line)
    if planning.backfills:
        planning.backfill(line)
    return planning.plan


class _Planning:
    def __init__(self, node: Node, rules: Rules, limit: int) -> None:
        self.plan = Plan()
        self.backfills = rules.backfill
        self._node = node
        self._prolog_seconds = rules.prolog_seconds
        self._limit = limit
        self._ranks = rules.ranks()
        self._room = node.room()
        self._caps: dict[int, Room] = {}
        self._taken: dict[int, int] = {}

    def start_in_order(self, line: Line) -> None:
        walk = Walk(map(line.in_order, line.lanes()), self._ranks, taken=self._taken)
        while (entry := walk.peek()) and len(self.plan.starts) < self._limit:
            if blocked := self._try(entry, walk):
                self.plan.blocked[entry.lane] = blocked
                self._claim(blocked)

    def backfill(self, line: Line) -> None:
        lanes, free = self.plan.blocked, self._room.free
        if not lanes or free["slots"] <= 0 or len(self.plan.starts) == self._limit:
            return
        least, most = _SHAPES_PER_LANE
        depth = min(max(_SHAPES // len(lanes), least), most)
        shapes = [shape for lane in lanes for shape in line.by_shape(lane, free, depth)]
        walk = Walk(shapes, self._ranks, shortest_first=True, taken=self._taken)
        while (entry := walk.peek()) and len(self.plan.starts) < self._limit:
            self._try(entry, walk)

    def _try(self, entry: Entry, walk: Walk) -> Blocked | None:
        now = self._node.now
        ends = now + self._prolog_seconds + entry.seconds
        if entry.uid not in self._caps:
            self._caps[entry.uid] = self._node.room_of(entry.uid)
        rooms = self._caps[entry.uid], self._room
        for room in rooms:
            short = lacking(entry.needs, room.free)
            if resource := short[0] if short else room.kept_from(entry.needs, ends):
                walk.drop_stream()
                return Blocked(entry, resource, by_cap=room is not self._room)
        for room in rooms:
            room.take(Holder(str(entry.number), entry.uid, entry.needs, ends))
        walk.take()
        self.plan.starts.append(entry.number)
        if self.plan.first:
            self.plan.backfilled.add(entry.number)
        return None

    def _claim(self, blocked: Blocked) -> None:
        entry, caps = blocked.entry, self._caps[blocked.entry.uid]
        if not blocked.by_cap:
            self.plan.first = self.plan.first or entry
        if not self.backfills:
            for room in (caps,) if blocked.by_cap else (caps, self._room):
                room.claim_outright(entry)
            return
        horizon = self._room.claim(entry) if not blocked.by_cap and self._room.may_claim(entry) else None
        if caps.total and (horizon or caps.may_claim(entry)):
            caps.claim(entry, horizon)


def would_delay(first: Entry, node: Node, changed: dict[str, Holder]) -> bool:
    """Whether the first in line gets its room later, if the holders with these ids change so."""
    holders = [changed.get(each.id, each) for each in node.holders()]
    after = Room(node.total, node.free, lambda: holders, node.now).prospects(first.needs)
    return any(late > early for early, late in zip(node.room().prospects(first.needs), after, strict=True))
