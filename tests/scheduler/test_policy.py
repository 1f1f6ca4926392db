"""The pure policy on seeded random workloads, against oracles that share no code with it."""

import itertools
import math
import random
from collections import Counter, defaultdict

import pytest

from instard.model.line import Entry, Occupant
from instard.scheduler import forecast, planner, preemption
from instard.scheduler.order import FairRanks, Ranks
from instard.scheduler.supply import Node
from instard.store import Store

TOTAL = {"millicpus": 8, "memory": 8, "gpus": 4, "slots": 7}
CAPS = {1: {"gpus": 3, "slots": 4}, 2: {"millicpus": 6}}
SEEDS = range(25)


def amounts(cpus=0, memory=0, gpus=0):
    return {"millicpus": cpus, "memory": memory, "gpus": gpus, "slots": 1}


def fits(needs, others, most):
    return all(needs[name] + sum(each.needs[name] for each in others) <= n for name, n in most.items() if needs[name])


class World:
    """A node and its line. `ends` has when each running job really ends."""

    def __init__(self, seed=0, *, fair=False, backfill=True, caps=CAPS, shares=None):
        self.chance, self.now, self.caps, self.numbers = random.Random(seed), 0.0, caps, itertools.count(1)
        self.waiting, self.running, self.ends, self.started = {}, {}, {}, {}
        self.entries, self.seconds, self.preemptible = {}, {}, set()
        self.use = defaultdict(lambda: dict.fromkeys(TOTAL, 0.0))
        ranks = (lambda: FairRanks(self.use.__getitem__, shares or {}, TOTAL)) if fair else Ranks
        self.rules = planner.Rules(backfill, lambda: True, 0, ranks)

    def add(self, needs, limit, seconds=None, *, uid=3, priority=0, preemptible=False):
        number, lane = next(self.numbers), " ".join([str(uid), *filter(needs.get, needs)])
        self.entries[number] = self.waiting[number] = Entry(number, lane, priority, uid, 1, needs, limit, number)
        self.seconds[number] = seconds or limit
        self.preemptible |= {number} if preemptible else set()
        return number

    def add_random(self, *, exact=False, **options):
        pick, uid = self.chance.choice, options.pop("uid", None) or self.chance.randint(1, 3)
        needs = amounts(pick([0, 1, 2, 3, 6]), pick([0, 0, 1, 4, 8]), pick([0, 0, 1, 2, 3]))
        limit = pick([1, 3, 10, 30] if exact else [1, 3, 10, 30, 30, math.inf])
        seconds = None if exact else min(limit, self.chance.uniform(1, 40))
        return self.add(needs, limit, seconds, uid=uid, **options)

    def lanes(self):
        return sorted({entry.lane for entry in self.waiting.values()})

    def in_order(self, lane):
        return iter(sorted((e for e in self.waiting.values() if e.lane == lane), key=lambda e: (-e.priority, e.turn)))

    def by_shape(self, lane, most, depth):
        shapes = defaultdict(list)
        for entry in sorted(self.in_order(lane), key=lambda entry: entry.seconds):
            shapes[entry.priority, *entry.needs.values()].append(entry)
        return [iter(entries) for entries in shapes.values() if entries[0].fits(most)]

    def node(self):
        def left(most, occupants):
            return {name: amount - sum(each.needs[name] for each in occupants) for name, amount in most.items()}

        occupants = list(self.running.values())

        def caps(uid):
            return self.caps.get(uid, {}), left(self.caps.get(uid, {}), [each for each in occupants if each.uid == uid])

        return Node(TOTAL, left(TOTAL, occupants), caps, lambda: occupants, self.now)

    def plan(self):
        plan = planner.plan(self, self.node(), self.rules, 100)
        for entry in map(self.waiting.pop, plan.starts):
            number, deadline = entry.number, self.now + entry.seconds
            occupant = Occupant(str(number), entry.uid, entry.needs, deadline, 0, entry.priority, self.now)
            occupant.is_preemptible = number in self.preemptible
            self.running[number], self.ends[number] = occupant, self.now + self.seconds[number]
            self.started[number] = self.now
        for number in map(int, plan.victims):
            occupant, self.ends[number] = self.running[number], self.now + self.chance.uniform(0.1, 2)
            occupant.deadline, occupant.is_preemptible = 0, False
            occupant.is_leaving = occupant.comes_back = True
        for uid, most in (None, TOTAL), *self.caps.items():
            held = [each.needs for each in self.running.values() if uid in (None, each.uid)]
            assert all(sum(needs[name] for needs in held) <= amount for name, amount in most.items()), "overbooked"
        return plan

    def advance(self, most=math.inf):
        seconds = min(most, min(self.ends.values(), default=math.inf) - self.now)
        self.now += seconds
        for occupant, name in itertools.product(self.running.values(), TOTAL):
            self.use[occupant.uid][name] += occupant.needs[name] * seconds
        for use, name in itertools.product(self.use.values(), TOTAL):
            use[name] *= 0.5 ** (seconds / 200)
        for number in [number for number, end in self.ends.items() if end <= self.now + 1e-9]:
            del self.ends[number]
            if self.running.pop(number).is_leaving and number in self.preemptible:
                self.waiting[number] = self.entries[number]

    def drain(self):
        while self.plan() and self.running:
            self.advance()
        assert not self.waiting

    def start_of(self, entry, occupants, ends):
        """When it fits the node and its user's caps, if the occupants end then."""
        for when in sorted({self.now, *(ends[each.id] for each in occupants)} - {math.inf}):
            left = [each for each in occupants if ends[each.id] > when]
            own = [each for each in left if each.uid == entry.uid]
            if fits(entry.needs, left, TOTAL) and fits(entry.needs, own, self.caps.get(entry.uid, {})):
                return max(when, self.now)
        return math.inf

    def meddle(self):
        """A job is given more time, loses its limit, or is suspended for a while."""
        occupant = self.chance.choice(list(self.running.values()))
        if occupant.deadline == math.inf or occupant.is_leaving:
            return
        how = self.chance.choice(["more", "unlimited", "suspended"])
        occupant.left = occupant.deadline - self.now if how == "suspended" else 0
        occupant.deadline = occupant.deadline + 15 if how == "more" else math.inf
        self.ends[int(occupant.id)] += 10


@pytest.mark.parametrize("fair", [False, True])
def test_nothing_is_overbooked_and_backfill_delays_no_first_job(fair):
    backfilled = 0
    for seed in SEEDS:
        world = World(seed, fair=fair)
        for _ in range(60):
            for _ in range(world.chance.choice([0, 0, 1, 3])):
                world.add_random(priority=world.chance.choice([0, 0, 0, 1]))
            if world.running and world.chance.random() < 0.2:
                world.meddle()
            plan = world.plan()
            occupants = list(world.running.values())
            passed = [number for number, whom in plan.backfilled.items() if plan.first and plan.first.number in whom]
            for _ in range(8 if passed else 0):  # A job with no running clock ends at any moment, or never.
                moments = {h.id: h.soonest(world.now) + world.chance.choice([0, 2, 20, math.inf]) for h in occupants}
                ends = {h.id: moments[h.id] if h.deadline == math.inf else h.deadline for h in occupants}
                without = [each for each in occupants if int(each.id) not in passed]
                assert world.start_of(plan.first, occupants, ends) == world.start_of(plan.first, without, ends), seed
            backfilled += len(passed)
            world.advance(world.chance.uniform(0, 6))
        world.drain()
    assert backfilled > 200


def test_the_oldest_job_starts_when_the_limits_promised_and_whenever_it_fits():
    for seed in SEEDS:
        world, promised = World(seed, caps={}), {}
        for _ in range(80):
            world.add_random(exact=True)
            world.plan()
            if world.waiting:
                oldest, occupants = min(world.waiting), list(world.running.values())
                start = world.start_of(world.waiting[oldest], occupants, {each.id: each.deadline for each in occupants})
                whole = lambda entry: (1, 1)  # noqa: E731
                assert next(forecast.starts(world, world.node(), Ranks(), whole, backfill=True)) == (oldest, start)
                assert world.now < start == promised.setdefault(oldest, start)
            world.advance(1)
        world.drain()
        assert promised and all(world.started[number] == start for number, start in promised.items())


@pytest.mark.parametrize("options", [{}, {"backfill": False}, {"fair": True}])
@pytest.mark.parametrize("uid", [1, 4])
def test_an_endless_stream_of_small_jobs_starves_nobody(options, uid):
    """User 1 has caps, and under fifo competes with itself for them."""
    rivals = [2, 3] if options.get("fair") else [1, 2, 3]
    for seed in SEEDS[:10]:
        world, big = World(seed, **options), None
        while big not in world.started:
            while len(world.waiting) < 8:
                needs = amounts(*(world.chance.randint(0, 1) for _ in range(3)))
                limit = world.chance.choice([2, 5, 20, math.inf])
                world.add(needs, limit, min(limit, world.chance.uniform(1, 20)), uid=world.chance.choice(rivals))
            if big is None and world.now > 30:
                big = world.add(amounts(8, 8, 3), 10, uid=uid)
            world.plan()
            world.advance()
            assert world.now < 200, seed


def test_a_job_that_waits_for_ever_does_not_let_another_starve_for_a_different_resource():
    world = World(caps={})
    world.add(amounts(gpus=4), math.inf)
    world.add(amounts(gpus=1), 10)
    world.add(amounts(cpus=4), 3)
    wide = world.add(amounts(cpus=8), 10)
    while wide not in world.started:
        world.add(amounts(cpus=1), 5)
        world.plan()
        world.advance(1)
        assert world.now < 10


def test_over_time_users_get_their_shares():
    world, got = World(fair=True, caps={}, shares={1: 3}), defaultdict(int)
    for _ in range(400):
        for uid in {1, 2} - {entry.uid for entry in world.waiting.values()}:
            world.add(amounts(gpus=4), 10, uid=uid)
        for number in world.plan().starts:
            got[world.entries[number].uid] += 1
        world.advance()
    assert got[1] / got[2] == pytest.approx(3, rel=0.1)


def test_users_with_no_past_take_turns_at_once():
    world = World(fair=True, caps={})
    for uid in (1, 1, 1, 1, 2, 2, 2, 2):
        world.add(amounts(gpus=1), 10, uid=uid)
    assert world.plan().starts == [1, 5, 2, 6]


def test_the_fewest_victims_are_found_or_none():
    chance = random.Random(1)
    for _ in range(400):
        occupants = [Occupant(str(n), 1, amounts(*(chance.randint(0, 4) for _ in range(3)))) for n in range(8)]
        deficit = {name: chance.randint(1, 14) for name in chance.sample(["millicpus", "memory", "gpus"], 2)}

        def covers(some, deficit=deficit):
            return all(sum(each.needs[name] for each in some) >= amount for name, amount in deficit.items())

        subsets = (some for count in range(9) for some in itertools.combinations(occupants, count))
        best = next(filter(covers, subsets), None)
        assert preemption.fewest(deficit, occupants) == (best and list(best))


def test_very_many_victims_are_chosen_without_a_search():
    occupants = [Occupant(str(n), 1, amounts(1 + n % 3, 3 - n % 3)) for n in range(3000)]
    assert len(preemption.fewest({"millicpus": 1500}, occupants)) == 500


def test_a_job_is_leaving_only_for_one_of_higher_priority_that_then_starts():
    preempted = 0
    for seed in SEEDS:
        world = World(seed, caps={})
        for _ in range(12):
            world.add_random(preemptible=world.chance.random() < 0.8, priority=-1)
        for _ in range(10):
            world.plan()
            for _ in range(world.chance.randint(1, 3)):
                world.add_random()
            victims = world.plan().victims
            preempted += len(victims)
            assert all(
                int(id) in world.preemptible and world.entries[whom].priority == 0 for id, whom in victims.items()
            )
            while any(each.is_leaving for each in world.running.values()):
                world.advance()
                world.plan()
            assert not set(victims.values()) & world.waiting.keys(), seed
            while any(entry.priority == 0 for entry in world.waiting.values()):
                world.advance()
                world.plan()
        world.drain()
    assert preempted > 50


def test_preemption_never_goes_round_in_circles():
    """With caps, cancels and several priorities. Once nothing new comes, no job is stopped again and again."""
    for seed in range(150):
        world, stops = World(seed), defaultdict(int)
        for _ in range(4):
            for _ in range(5):
                priority = world.chance.choice([-1, -1, 0, 0, 1])
                world.add_random(preemptible=priority < 0, priority=priority)
            world.plan()
            world.advance(1)
        for cancelled in list(world.running.values())[:1]:
            cancelled.deadline, cancelled.is_preemptible, cancelled.is_leaving = 0, False, True
        while world.running or world.waiting:
            for id, whom in world.plan().victims.items():
                stops[id, whom] += 1
            world.advance()
        assert max(stops.values(), default=0) <= 1, seed


def test_no_job_is_stopped_twice_while_another_is_slow_to_leave():
    """The victims leave at once. Many small jobs of one size wait, so that room is made for several in one lane."""
    preempted = 0
    for seed in range(300):
        world, stops = World(seed, backfill=seed % 4 > 0, caps=CAPS if seed % 2 else {}), Counter()
        pick = world.chance.choice
        slow = world.add(amounts(gpus=pick([3, 4])), 1000)
        for priority in 0, -1, -1, -1:
            world.add(amounts(pick([1, 2, 3]), pick([0, 2])), 1000, priority=priority, preemptible=priority < 0)
        world.plan()
        world.running[slow].deadline, world.running[slow].is_leaving = 0, True
        for _ in range(2):
            needs, uid = amounts(pick([1, 2, 3]), pick([0, 2]), pick([1, 2])), pick([1, 2, 3])
            for _ in range(pick([1, 2, 3])):
                world.add(needs, 1000, uid=uid)
        for _ in range(20):
            stops.update(list(world.plan().victims))
            world.advance(2)
        assert max(stops.values(), default=0) <= 1, seed
        preempted += len(stops)
    assert preempted > 100


def test_the_forecast_follows_an_array_wave_by_wave():
    world = World(caps={})
    array, after = world.add(amounts(gpus=1), 10), world.add(amounts(gpus=4), 5)
    unknown = [world.add(amounts(cpus=8), math.inf), world.add(amounts(cpus=1), 1)]
    starts = forecast.starts(
        world, world.node(), Ranks(), lambda e: (7, 3) if e.number == array else (1, 1), backfill=True
    )
    waves = [(array, start) for start in (0, 0, 0, 10, 10, 10, 20)]
    assert list(starts) == [*waves, (after, 30), (unknown[0], 0), (unknown[1], math.inf)]


def test_the_stores_line_gives_what_this_one_does(tmp_path):
    world, store = World(), Store(str(tmp_path))
    store.try_acquire()
    with store.transaction():
        for _ in range(600):
            store.queue.enter(world.entries[world.add_random(priority=world.chance.randint(-1, 1))])
    assert store.queue.lanes() == world.lanes()
    for lane in world.lanes():
        assert list(store.queue.in_order(lane)) == list(world.in_order(lane))
        most = amounts(3, 4, 2)
        ours, theirs = (list(map(list, line.by_shape(lane, most, 100))) for line in (world, store.queue))
        assert sorted(ours, key=str) == sorted(theirs, key=str)
    store.release()
