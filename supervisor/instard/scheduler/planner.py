"""Who starts next. This is the whole policy, with no I/O and no clock, and the benchmark runs it too.

Jobs start in their order until one does not fit. That one claims the room that the time limits promise it, and others
may pass it only if they end before then or need nothing of that room: EASY backfill. Those are tried shortest first.

A job that its user's cap holds back claims only that cap, so other users go on meanwhile.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec import Struct

from instard.model.amounts import Amounts
from instard.model.line import Entry, Occupant
from instard.scheduler import preemption
from instard.scheduler.order import Line, Ranks, Walk
from instard.scheduler.supply import Node, Supply, lacking, less, more

_CLAIMANTS_NAMED = 16
_REHEARSALS = 3
_SHAPES = 400  # The sizes of job that one plan tries to backfill, the smallest first.
_SHAPES_PER_LANE = 8, 100  # At least, and at most.


class Rules(Struct, frozen=True):
    backfill: bool = True
    may_preempt: Callable[[], bool] = lambda: False  # Whether any job is preemptible. If not, it spares the search.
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
    backfilled: dict[int, list[int]] = {}  # The starts that pass a claim, and whose.
    victims: dict[str, int] = {}  # The jobs to preempt, and for whom.


def plan(line: Line, node: Node, rules: Rules, limit: int) -> Plan:
    """It stops at `limit` starts."""
    result = _without_preemption(line, node, rules, limit)
    if result.first and rules.may_preempt():
        result.victims = _victims(line, node, rules, result)
    if result.victims:  # Those that pass could take the room that is being made. The next plan knows of that.
        result.starts = [number for number in result.starts if number not in result.backfilled]
    return result


def _without_preemption(line: Line, node: Node, rules: Rules, limit: int) -> Plan:
    planning = _Planning(line, node, rules, limit)
    planning.start_in_order()
    if rules.backfill:
        planning.backfill()
    return planning.plan


def _victims(line: Line, node: Node, rules: Rules, plan: Plan) -> dict[str, int]:
    choices = preemption.choose(line, node, rules.ranks(), plan.starts, spared=())
    if (victims := _rehearse(line, node, rules, choices)) or not choices:
        return victims
    # A victim's end lifts its user's cap, so a job of that user's may take the room. Another user's victim may do.
    priority = choices[0].entry.priority
    spared = {each.entry.uid for each in plan.blocked.values() if each.by_cap and each.entry.priority >= priority}
    choices = preemption.choose(line, node, rules.ranks(), plan.starts, spared) if spared else []
    return _rehearse(line, node, rules, choices)


def _rehearse(line: Line, node: Node, rules: Rules, choices: list[preemption.Choice]) -> dict[str, int]:
    """A choice stands only if its job starts in the plan for when the victims have left, as caps change too."""
    for _ in range(_REHEARSALS if choices else 0):
        victims = {id: choice.entry.number for choice in choices for id in choice.victims}
        then = Counter(_without_preemption(line, node.without(victims), rules, preemption.JOBS).starts)
        sound = [choice for choice in choices if then[choice.entry.number] >= choice.starts]
        if len(sound) == len(choices):
            return victims
        choices = sound
    return {}


class _Planning:
    def __init__(self, line: Line, node: Node, rules: Rules, limit: int) -> None:
        self.plan = Plan()
        self._line = line
        self._node = node
        self._rules = rules
        self._limit = limit
        self._ranks = rules.ranks()
        self._supply = node.supply()
        self._caps: dict[int, Supply] = {}
        self._taken: dict[int, int] = {}
        self._claimants: list[int] = []
        self._wanted: dict[int, Amounts] = {}  # By the jobs that wait ahead of each priority.

    def start_in_order(self) -> None:
        walk = Walk(map(self._line.in_order, self._line.lanes()), self._ranks, taken=self._taken)
        while (entry := walk.peek()) and len(self.plan.starts) < self._limit:
            if blocked := self._try(entry, walk):
                self.plan.blocked[entry.lane] = blocked
                self._claim(blocked)

    def backfill(self) -> None:
        lanes, free = self.plan.blocked, self._supply.free
        if not lanes or free["slots"] <= 0 or len(self.plan.starts) == self._limit:
            return
        least, most = _SHAPES_PER_LANE
        depth = min(max(_SHAPES // len(lanes), least), most)
        shapes = [shape for lane in lanes for shape in self._line.by_shape(lane, free, depth)]
        walk = Walk(shapes, self._ranks, shortest_first=True, taken=self._taken)
        while (entry := walk.peek()) and len(self.plan.starts) < self._limit:
            self._try(entry, walk)

    def _try(self, entry: Entry, walk: Walk) -> Blocked | None:
        ends = self._node.now + self._rules.prolog_seconds + entry.seconds
        if entry.uid not in self._caps:
            self._caps[entry.uid] = self._node.supply_of(entry.uid)
        caps = self._caps[entry.uid]
        if blocked := self._obstacle(entry, ends, caps):
            walk.drop_stream()
            return blocked
        occupant = Occupant(str(entry.number), entry.uid, entry.needs, ends)
        caps.take(occupant)
        self._supply.take(occupant)
        walk.take()
        self.plan.starts.append(entry.number)
        if self._claimants:
            self.plan.backfilled[entry.number] = self._claimants[:_CLAIMANTS_NAMED]
        return None

    def _obstacle(self, entry: Entry, ends: float, caps: Supply) -> Blocked | None:
        if resource := caps.refuses(entry.needs, ends):
            return Blocked(entry, resource, by_cap=True)
        resource = self._supply.refuses(entry.needs, ends)
        # While room is being made, a preempted job must not slip back into what it has just left.
        if not resource and self.plan.first and entry.priority < self.plan.first.priority and self._is_room_coming:
            unwanted = less(self._supply.free, self._wanted_above(entry.priority))
            resource = next(iter(lacking(entry.needs, unwanted)), None)
        return Blocked(entry, resource, by_cap=False) if resource else None

    def _wanted_above(self, priority: int) -> Amounts:
        """By as many jobs as one plan may preempt for. All of a higher priority have been tried by now."""
        if priority not in self._wanted:
            wanted = dict.fromkeys(self._node.total, 0)
            lanes = [lane for lane, blocked in self.plan.blocked.items() if not blocked.by_cap]
            for lane in lanes:
                ahead = itertools.takewhile(lambda each: each.priority > priority, self._line.in_order(lane))
                tasks = (each.needs for each in ahead for _ in range(each.quota - self._taken.get(each.number, 0)))
                wanted = functools.reduce(more, itertools.islice(tasks, preemption.JOBS), wanted)
            self._wanted[priority] = wanted
        return self._wanted[priority]

    @functools.cached_property
    def _is_room_coming(self) -> bool:
        return any(each.is_leaving for each in self._node.occupants())

    def _claim(self, blocked: Blocked) -> None:
        entry, caps = blocked.entry, self._caps[blocked.entry.uid]
        if not blocked.by_cap:
            self.plan.first = self.plan.first or entry
        if not self._rules.backfill:
            for supply in (caps,) if blocked.by_cap else (caps, self._supply):
                supply.claim_outright(entry)
            return
        horizon = self._supply.claim(entry) if not blocked.by_cap and self._supply.may_claim(entry) else None
        claims_caps = caps.total and (horizon or caps.may_claim(entry))
        if claims_caps:
            caps.claim(entry, horizon)
        if horizon or claims_caps:
            self._claimants.append(entry.number)


def would_delay(waiting: Iterable[Entry], node: Node, changed: dict[str, Occupant]) -> Entry | None:
    """The first that gets its room later, on the node or under its caps, if the occupants with these ids change so."""
    occupants = [changed.get(each.id, each) for each in node.occupants()]
    after = msgspec.structs.replace(node, occupants=lambda: occupants)

    def prospects(entry: Entry, then: Node) -> Iterator[float]:
        return map(max, then.supply().prospects(entry.needs), then.supply_of(entry.uid).prospects(entry.needs))

    return next(
        (each for each in waiting if any(map(operator.gt, prospects(each, after), prospects(each, node)))), None
    )
