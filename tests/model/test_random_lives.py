"""Random wishes, exits, failures and crashes, against what must hold for every job."""

import contextlib
import copy
import itertools
from collections import Counter, defaultdict

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from instar.errors import CallError
from instar.messages import FINAL_STATES, Event, Limits
from instard.config import model
from instard.jobs import repair
from instard.model import arrays, events, ids
from instard.model.amounts import RESOURCES, needs
from instard.model.line import occupant_of
from instard.model.states import ARRAY_MOVES, JOB_MOVES, STARTED_STATES
from tests.support.simulation import Crash, Simulation

EVERY_HOOK = [model.Hook(event, ["hook"], 20) for event in ("prolog", "epilog", "postsuspend", "preresume")]
PICK = st.integers(0, 50)
OPTIONS = st.sampled_from(
    [
        *(
            {},
            {"cpus": 1},
            {"gpus": 1},
            {"array": "0-2%2"},
            {"hold": 30},
            {"time_seconds": 9},
            {"begin_at": 1e9 + 1020},
        ),
        {"retries": 2, "retry_delay_seconds": 4},
        {"retries": 1, "retry_delay_seconds": 4, "array": "0-2%2"},
        {"preemptible": True, "cpus": 1, "array": "0-2%2"},
        {"preemptible": True, "gpus": 1, "retries": 1},
        {"priority": 2, "gpus": 1, "cpus": 2},
    ]
)
WISHES = st.sampled_from(
    [
        events.AskStop("cancelled", "cancelled by ann", 5),
        events.AskStop("cancelled", "cancelled by ann", 0),
        events.Requeue("requeued by ann", 5),
        events.Requeue("requeued by ann", 5, turn=99.5, hold=events.Hold("ann", False)),
        events.Hold("ann", False),
        events.Unhold(),
        events.Release(0),
        events.Amend(Limits(cpus=0.5), 20, 1),
        events.Suspend("ann", False),
        events.Suspend("root", True),
        events.Resume("a", True),
        events.Resume("b", False),
        events.Resume("c", True, force=True),
    ]
)


class CommitFailed(Exception):
    pass


class Lives(RuleBasedStateMachine):
    @initialize(hooks=st.sampled_from([[], EVERY_HOOK, EVERY_HOOK * 2]))
    def begin(self, hooks):
        self.node = Simulation(queue=model.Queue(cpus=2, memory=8), hooks=hooks, gpus=1)
        self.machine, self.finished = self.node.machine, {}
        job = self.node.submit()  # Some work runs from the start, or few lives would get far.
        self.node.submit(array="0-1", retries=1, cpus=1, preemptible=True)
        for _ in range(3):
            self.hooks_accept()
        self.node.submit(step_of=job)
        self.node.settle()

    @contextlib.contextmanager
    def daemon(self):
        try:
            yield
        except Crash:
            self.node.restart()

    def pick(self, number, among):
        return among[number % len(among)] if among else None

    def unfinished(self):
        return [record for record in self.node.records() if not record.is_finished]

    @rule(
        options=OPTIONS,
        after=st.sampled_from([None, None, None, "after_ok", "after_any", "after_fail"]),
        pick=PICK,
        settles=st.booleans(),
    )
    def submit(self, options, after, pick, settles):
        earlier = self.pick(pick, self.node.records())
        if after and earlier and "hold" not in options:
            options = {**options, after: [earlier.job.id]}
        with self.daemon():
            self.node.submit(**options)
            if settles:
                self.node.settle()

    @rule(pick=PICK)
    def submit_step(self, pick):
        able = [each for each in self.unfinished() if each.kind in ("job", "task") and each.job.state == "running"]
        if job := self.pick(pick, [each for each in able if not each.suspension and not each.run.exit]):
            with self.daemon():
                self.node.submit(step_of=job.job.id)

    @rule(pick=PICK, wishes=st.lists(st.tuples(WISHES, st.booleans()), min_size=1, max_size=3))
    def wish(self, pick, wishes):
        for wish, settles in wishes:
            self.one_wish(pick, wish, settles)

    def one_wish(self, pick, wish, settles):
        last_tasks = [self.node.record(f"{each.job.id}_2") for each in self.unfinished() if each.job.array]
        untouched = [each for each in last_tasks if each and not each.is_finished]
        record = self.pick(pick, self.unfinished() + untouched * isinstance(wish, events.Hold | events.AskStop))
        if record is None or (record.kind == "step" and not isinstance(wish, events.AskStop)):
            return
        if isinstance(wish, events.Amend):
            wish = copy.deepcopy(wish)  # The record keeps its limits.
        with self.daemon(), contextlib.suppress(CallError):
            self.node.tell(record.job.id, wish)
            if settles:
                self.node.settle()

    @rule(pick=PICK, status=st.sampled_from([0, 0, 256, 15, None]), leftover=st.booleans())
    def a_process_ends(self, pick, status, leftover):
        if child := self.pick(pick, self.machine.running()):
            self.machine.end(child, status, leftover=leftover)

    @rule()
    def hooks_accept(self):
        for child in filter(ids.is_hook, self.machine.running()):
            self.machine.end(child, 0)
        with self.daemon():
            self.node.settle()

    @rule(seconds=st.sampled_from([0, 0, 0.2, 3, 11]), turns=st.integers(1, 4))
    def time_passes(self, seconds, turns):
        self.machine.mono += seconds
        with self.daemon():
            for _ in range(turns):
                self.node.turn()

    @rule(actions=st.integers(0, 3))
    def the_daemon_is_about_to_be_killed(self, actions):
        self.machine.actions_left = actions

    @rule(trouble=st.sampled_from(["handoff", "handoff", "reboot", "cgroups", "commit"]))
    def trouble(self, trouble):
        if trouble == "cgroups":
            self.machine.cgroups_fail = not self.machine.cgroups_fail
        elif trouble == "commit":
            self.node.job_loop.on_reports(self.machine.take_reports())
            with pytest.raises(CommitFailed), self.node.store.transaction():
                self.node.run_workers()
                raise CommitFailed
        else:
            if trouble == "reboot":
                self.machine.reboot()
            self.node.restart()

    @invariant()
    def nothing_runs_twice_or_is_terminated_twice(self):
        assert set(self.machine.executed.values()) <= {1} and set(self.machine.terminated.values()) <= {1}

    @invariant()
    def the_books_match_the_records(self):
        records, bookings = self.node.records(), self.node.store.bookings
        started = [each for each in records if each.job.state in STARTED_STATES and not each.job.array]
        assert bookings.booked() == {name: sum(needs(each.job).get(name, 0) for each in started) for name in RESOURCES}
        assert bookings.gpu_users() == {key: each.job.id for each in started for key in each.run.gpu_keys}
        counts = Counter(each.job.state for each in records if not each.job.array)
        for array in (each.job for each in records if each.job.array):
            without_record = array.array.tasks - sum(each.job.parent == array.id for each in records)
            counts["cancelled" if self.node.record(array.id).stop else "queued"] += without_record
        assert +Counter(bookings.counts()) == +counts
        ready = {each.job.id for each in records if arrays.standing(each) == "ready"}
        assert {id for (id,) in self.node.store.rows("SELECT id FROM ready_tasks")} == ready
        for array in (each for each in records if each.job.array):
            standings = Counter(arrays.standing(each) for each in records if each.job.parent == array.job.id)
            assert (array.ready_tasks, array.deferred_tasks) == (standings["ready"], standings["deferred"])
        occupants = {each.id: each for each in self.node.queue.occupants.all()}
        assert occupants == {each.job.id: occupant_of(each) for each in started}
        runs = [ids.job_of(child) for child in self.machine.running() if not ids.is_hook(child)]
        assert len(runs) == len(set(runs))
        for record in records:
            if record.is_finished:
                assert self.finished.setdefault(record.job.id, record.job) == record.job

    @rule()
    def recounting_changes_nothing(self):
        store = self.node.store

        def sums():
            tallies = store.rows("SELECT name, label, value FROM tallies WHERE value != 0 ORDER BY 1, 2")
            return tallies, store.bookings.gpu_users(), store.rows("SELECT number, quota FROM queue ORDER BY 1")

        before = sums()
        with store.transaction():
            repair.recount(store)
        assert sums() == before

    def teardown(self):
        if not hasattr(self, "node"):
            return
        with contextlib.closing(self.node):
            self.run_to_the_end()
            self.the_books_match_the_records()
            self.nothing_runs_twice_or_is_terminated_twice()
            assert not self.machine.children and not self.machine.cgroups and not self.machine.frozen
            assert self.node.store.facts.get("oldest_reader", int, 1) == 1
            self.check_outcomes()
            self.check_events()

    def run_to_the_end(self):
        """With no restart, so a record that forgot to ask for its next step stays unfinished."""
        self.machine.actions_left, self.machine.cgroups_fail = None, False
        for _ in range(100):
            self.node.settle()
            if not self.unfinished():
                return
            for child in self.machine.running():
                self.machine.end(child, 0)
            for array in (each for each in self.unfinished() if each.job.array and each.suspension):
                self.node.tell(array.job.id, events.Resume("z", True))
            for held in (each for each in self.unfinished() if each.job.held_by):
                self.node.tell(held.job.id, events.Unhold())
            self.machine.mono += 6
        raise AssertionError(f"stuck: {self.unfinished()}")

    def check_outcomes(self):
        for record in self.node.records():
            job, earlier = record.job, self.node.store.jobs.earlier_runs(record.job.id)
            if job.state == "succeeded" and not job.array:
                assert self.machine.statuses[ids.child_of(record)] == 0
            if job.started_at is not None:
                assert all(self.node.record(id).job.state == "succeeded" for id in job.after_ok)
                assert all(self.node.record(id).job.state != "succeeded" for id in job.after_fail)
                assert all(self.node.record(id).is_finished for id in job.after_any + job.after_fail)
            assert record.retries_used <= job.retries
            if record.kind in ("job", "task"):
                assert [each.run.number for each in earlier] == list(range(1, record.run.number))

    def check_events(self):
        seen = defaultdict(list)
        for (body,) in self.node.store.rows("SELECT body FROM events ORDER BY cursor"):
            job = msgspec.json.decode(body, type=Event).job
            seen[job.id].append(job.state)
        for record in self.node.records():
            states, moves = seen[record.job.id], ARRAY_MOVES if record.job.array else JOB_MOVES
            assert states[-1] == record.job.state and not set(states[:-1]) & set(FINAL_STATES)
            assert all(after == before or after in moves[before] for before, after in itertools.pairwise(states))
            if record.job.pid and not record.stop:
                assert "running" in states


class ManyLives(Lives):
    pass


TestLives = Lives.TestCase
TestLives.settings = settings(max_examples=40, stateful_step_count=40)
TestManyLives = pytest.mark.long(ManyLives.TestCase)
TestManyLives.settings = settings(max_examples=150, stateful_step_count=70)
