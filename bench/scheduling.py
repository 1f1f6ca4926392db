"""The daemon's own planner and queue table on a trace, in virtual time, and what a long queue costs it.

usage: bench/run.py scheduling[:TRACE.swf]      INSTAR_BENCH_TRACE gives a default
"""

import contextlib
import heapq
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

import rig
import traces
from instard.config import model
from instard.model.line import Entry, Occupant
from instard.scheduler import planner
from instard.scheduler.supply import Node
from instard.store import Store

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.simulation import Simulation

RUN, RUNS, SLOTS = 1024, 9, 2**20
SHORT, LONG = 1000, 100_000


class Ours:
    def __init__(self, store, size, *, backfill=True):
        self.line, self.rules = store.queue, planner.Rules(backfill)
        self.total = {"millicpus": size * 1000, "memory": 0, "gpus": 0, "slots": SLOTS}

    @staticmethod
    def needs(job):
        return {"millicpus": job.cpus * 1000, "memory": 0, "gpus": 0, "slots": 1}

    def add(self, number, job):
        self.line.enter(Entry(number, "0 millicpus slots", 0, 0, 1, self.needs(job), job.limit, number))

    def choose(self, now, free, running):
        occupants = [Occupant(str(n), 0, self.needs(job), start + job.limit) for n, (job, start) in running.items()]
        left = self.total | {"millicpus": free * 1000, "slots": SLOTS - len(running)}
        node = Node(self.total, left, lambda uid: ({}, {}), lambda: occupants, now)
        starts = planner.plan(self.line, node, self.rules, SLOTS).starts
        for number in starts:
            self.line.leave(str(number))
        return starts


class Easy:
    """Plain EASY backfill, which tries the jobs in their order. It shares no code with ours."""

    def __init__(self):
        self.waiting = {}

    def add(self, number, job):
        self.waiting[number] = job

    def choose(self, now, free, running):
        ends = [(start + job.limit, job.cpus) for job, start in running.values()]
        starts, shadow, extra = [], None, 0
        for number, job in list(self.waiting.items()):
            is_in_time = shadow is None or now + job.limit <= shadow
            if job.cpus <= free and (is_in_time or job.cpus <= extra):
                free, extra = free - job.cpus, extra - (0 if is_in_time else job.cpus)
                ends.append((now + job.limit, job.cpus))
                starts.append(number)
                del self.waiting[number]
            elif shadow is None:
                extra = free - job.cpus
                for end, cpus in sorted(ends):
                    if extra < 0 or end == shadow:
                        shadow, extra = end, extra + cpus
        return starts


def replay(size, jobs, policy):
    """The mean slowdown, the utilisation, and the longest wait in hours, from an empty machine to an empty one."""
    arrivals, ends, running, waits, free, now = list(enumerate(jobs, 1))[::-1], [], {}, {}, size, 0
    while arrivals or ends:
        now = min(arrivals[-1][1].arrival if arrivals else float("inf"), ends[0][0] if ends else float("inf"))
        while ends and ends[0][0] <= now:
            free += running.pop(heapq.heappop(ends)[1])[0].cpus
        while arrivals and arrivals[-1][1].arrival <= now:
            policy.add(*arrivals.pop())
        for number in policy.choose(now, free, running):
            job = jobs[number - 1]
            running[number], waits[number], free = (job, now), now - job.arrival, free - job.cpus
            heapq.heappush(ends, (now + job.seconds, number))
        if free < 0:
            raise RuntimeError("the machine is overbooked")
    slowdowns = [max(1, (waits[n] + job.seconds) / max(job.seconds, 10)) for n, job in enumerate(jobs, 1)]
    work = sum(job.seconds * job.cpus for job in jobs)
    return statistics.mean(slowdowns), work / (size * (now - jobs[0].arrival)), max(waits.values()) / 3600


def score(size, jobs, make_policy):
    """Each figure is the mean over up to nine consecutive runs of 1,024 jobs."""
    runs = [jobs[first : first + RUN] for first in range(0, RUN * min(len(jobs) // RUN, RUNS), RUN)] or [jobs]
    return [statistics.mean(column) for column in zip(*(replay(size, run, make_policy()) for run in runs), strict=True)]


def on_a_trace(path):
    size, exact = traces.read(path) if path else traces.generate()
    print(f"scheduling {os.path.basename(path) if path else 'a seeded trace'}: {len(exact)} jobs on {size} CPUs")
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        store.try_acquire()
        policies = {
            "instar": lambda: Ours(store, size),
            "instar with backfill = false": lambda: Ours(store, size, backfill=False),
            "plain EASY": Easy,
        }
        for limits, jobs in (
            ("exact limits", exact),
            ("limits up to 5 times too long", traces.with_loose_limits(exact, 5)),
        ):
            for name, make_policy in policies.items():
                with store.transaction():
                    slowdown, used, longest = score(size, jobs, make_policy)
                figures = f"mean slowdown {slowdown:.0f}, utilisation {used:.3f}, longest wait {longest:.1f} h"
                print(f"{name}, {limits}: {figures}", flush=True)
    print("(target for instar on lublin_256.swf, with exact limits: at most 140, at least 0.80, at most 80 h)")


def behind_a_flood():
    for order in ("fair", "fifo"):
        with contextlib.closing(Simulation(queue=model.Queue(cpus=4, memory=8, order=order))) as node:
            for _ in range(200):
                node.submit(uid=1, cpus=1)
            node.settle()
            late, freed = node.submit(uid=2, cpus=1), 0
            while node.record(late).job.state == "queued":
                node.machine.mono += 60
                node.machine.end(node.machine.running()[0], 0)
                node.settle()
                freed += 1
        print(
            f"a second user behind 200 jobs, order = {order}: gets free slot {freed}"
            + " (target: 1)" * (order == "fair")
        )


def mixed_job(chance):
    """None of these may pass the first in line, so each pass must look at every size that is free."""
    return {
        "cpus": chance.randint(1, 8),
        "memory": chance.randint(1, 8) << 20,
        "time_seconds": chance.uniform(7200, 86400),
    }


def a_pass():
    """The scheduler's whole turn, over the real store, with five users and 64 sizes of job."""
    with contextlib.ExitStack() as stack:
        nodes = []
        for queued in (LONG, SHORT):
            config, chance = model.Queue(cpus=16, memory=1 << 30, order="fair"), random.Random(1)
            node = stack.enter_context(contextlib.closing(Simulation(queue=config)))
            node.submit(cpus=8, time_seconds=3600)
            node.settle()
            node.submit(uid=0, cpus=16, priority=1)
            with node.store.transaction():
                for _ in range(queued):
                    node.submit(uid=chance.randint(1, 5), **mixed_job(chance))
            node.settle()
            if node.store.bookings.counts()["queued"] != queued + 1:
                raise RuntimeError("a job has passed the first in line")
            nodes.append(node)

        def one_pass(node):
            node.scheduler.alarm.ring()
            node.turn()

        times = rig.in_turn(200, *(lambda node=node: one_pass(node) for node in nodes))
    rig.report(f"a pass with {LONG} queued against {SHORT}", *(each * 1000 for each in times), "ms", "at most 2")


def a_submit():
    """On real daemons. The reply follows the pass that the submit causes."""
    config, chance = '[queue]\ncpus = 16\nmemory = "1G"\norder = "fair"', random.Random(1)

    def submit(client):
        job = mixed_job(chance)
        client.submit(["true"], cpus=job["cpus"], memory_bytes=job["memory"], time_seconds=job["time_seconds"])

    with rig.instance(config) as (_, full), rig.instance(config) as (_, short):
        if not {"cpu", "memory"} <= set(full.status().cgroup.controllers):
            print("a submit with a long queue: needs the cpu and memory controllers")
            return
        for client, queued in ((full, LONG), (short, SHORT)):
            client.submit(["sleep", "3600"], cpus=8, time_seconds=3600)
            client.submit(["true"], cpus=16)
            client.drain()
            for _ in range(queued):
                submit(client)
            client.undrain()
        times = rig.in_turn(100, lambda: submit(full), lambda: submit(short))
    rig.report(f"a submit with {LONG} queued against {SHORT}", *(each * 1000 for each in times), "ms", "at most 2")


def main(path=None):
    on_a_trace(path or os.environ.get("INSTAR_BENCH_TRACE"))
    behind_a_flood()
    a_pass()
    a_submit()
