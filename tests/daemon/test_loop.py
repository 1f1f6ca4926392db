"""A turn of the loop is one commit, and the replies follow it."""

import contextlib
from unittest import mock

import pytest

from instard.daemon import loop
from instard.store import StoreUnwritable
from tests.support.harness import until
from tests.support.simulation import Simulation

# Notes each commit with the jobs that it adds, and fails those that hold a job called "unstorable".
SPY = """
import sqlite3
from instard.rpc import server
from instard.store.database import Database

def setup(context, write=Database.write):
    def spy(self, sql, *parameters):
        if sql == "COMMIT":
            if self.value("SELECT 1 FROM jobs WHERE instr(CAST(body AS TEXT), 'unstorable')"):
                raise sqlite3.OperationalError("database or disk is full")
            with open(context.config_dir / "commits", "a") as file:
                print(self.value("SELECT count(*) FROM jobs"), file=file)
        return write(self, sql, *parameters)
    Database.write = spy
    server.SLICE_SECONDS = 60  # So that a slow machine does not split a turn.
"""


@pytest.fixture
def node(idle):
    idle.configure(idle.plugin("spy", SPY))
    return idle.start()


def in_one_turn(node, *calls):
    with node.sent_together(*calls) as connections:
        return [each.receive() for each in connections]


def submit(**more):
    return "Submit", {"command": ["sleep", "600"], **more}


def test_calls_that_come_together_share_a_commit_and_a_refused_one_leaves_nothing(node):
    node.client.drain()
    replies = in_one_turn(node, submit(), submit(now=True, key="k"), submit(), submit())
    assert replies[1]["error"] == "io.instar.CannotStart"
    assert sorted(each["parameters"]["id"] for each in replies if "error" not in each) == ["1", "2", "3"]
    assert set((node.dir / "commits").read_text().split()) == {"0", "3"}
    assert (node.status().cursor, node.status().jobs["queued"], node.sh("true", key="k")) == (5, 3, "4")


def test_a_call_that_cannot_be_stored_fails_alone(node):
    victim = node.running()
    calls = submit(), submit(name="unstorable"), ("Cancel", {"id": victim.id}), ("Status", {}), submit()
    replies = in_one_turn(node, *calls)
    assert [each.get("error") for each in replies] == [None, "io.instar.Unavailable", None, None, None]
    assert node.client.wait(victim.id).state == "cancelled"
    until(lambda: node.status().jobs["running"] == 2)
    assert {job.id for job in node.client.list_jobs().jobs} == {replies[n]["parameters"]["id"] for n in (0, 4)}


def test_a_call_hears_of_what_a_later_call_in_its_turn_does(node):
    node.running()
    waiting, _ = in_one_turn(node, ("Drain", {"wait": True}), ("Undrain", {}))
    assert waiting["error"] == "io.instar.Interrupted"


def test_writes_sent_ahead_are_taken_in_order_even_if_the_caller_has_gone(node):
    with node.raw() as raw:
        for number in range(20):
            raw.send("Submit", {"command": ["true"], "name": str(number)}, oneway=True)
    until(lambda: node.status().jobs["succeeded"] == 20)
    assert [job.name for job in node.client.list_jobs(all=True).jobs] == list(map(str, range(20)))


def test_one_short_job_takes_three_commits_or_four_if_it_is_slow(node):
    node.finished("true")  # After this, the start has nothing more to record.
    before = len((node.dir / "commits").read_text().split())
    assert node.client.wait(node.client.submit(["true"])).state == "succeeded"
    assert len((node.dir / "commits").read_text().split()) - before in (3, 4)


@pytest.fixture
def simulated():
    """The real loop in virtual time. While `node.failures` is above 0, a commit fails."""
    with contextlib.closing(Simulation()) as node, mock.patch.object(loop, "time") as time:
        time.monotonic, write, node.failures = lambda: node.machine.mono, node.store.write, 0

        def failing(sql, *parameters):
            if sql == "COMMIT" and node.failures:
                node.failures -= 1
                raise StoreUnwritable("database or disk is full")
            return write(sql, *parameters)

        node.store.write, node.machine.keeper.resync = failing, mock.Mock()
        yield node, loop.Loop(node.store, mock.MagicMock(writers=[]), mock.Mock(), [node.job_loop, node.scheduler])


def test_an_exit_is_not_lost_with_a_commit_that_fails_for_another_reason(simulated):
    node, turns = simulated
    job = node.submit()
    node.settle()
    node.machine.end(job, 0)
    node.job_loop.on_reports(node.machine.take_reports())
    node.failures = 1
    turns.turn()
    assert node.record(job).run.exit and not node.machine.keeper.resync.called


def test_a_worker_that_cannot_commit_even_alone_tries_again_after_a_pause(simulated):
    node, turns = simulated
    node.settle()
    job, node.failures = node.submit(), 2
    for seconds, state in ((0, "queued"), (0.5, "queued"), (0.5, "starting")):
        node.machine.mono += seconds
        turns.turn()
        assert (node.record(job).job.state, node.failures) == (state, 0)
