"""A job that runs more than once, on the real keeper. No method asks for that yet, so a plugin does."""

import contextlib
import os
import signal
import sqlite3

import pytest

from tests.support.harness import alive, hook, until

# Cancel with hangUp becomes a requeue. A run that the daemon takes for missing leaves a file.
REQUEUE = """
from pathlib import Path

from instard.jobs.changes import Jobs
from instard.model.events import AskStop, Missing, Requeue

def setup(context, apply=Jobs.apply):
    def requeue(self, record, event, **options):
        if isinstance(event, Missing):
            Path({missed!r}).touch()
        is_ours = isinstance(event, AskStop) and event.hangs_up
        apply(self, record, Requeue("requeued", event.grace) if is_ours else event, **options)
    Jobs.apply = requeue
"""


@pytest.fixture
def node(idle):
    hooks = "".join(hook(idle, event, f"echo {event} >>{idle.dir}/hooks") for event in ("prolog", "epilog"))
    idle.configure(hooks + idle.plugin("requeue", REQUEUE.format(missed=f"{idle.dir}/missed")))
    return idle.start()


def rows(node, sql):
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        return store.execute(sql).fetchall()


def run_again(node, job, lines):
    until(lambda: node.output(job.id).count(b"\n") == lines)
    node.client.cancel(job.id, hang_up=True)
    return until(lambda: (again := node.client.get_job(job.id)).pid not in (None, job.pid) and again)


def test_each_run_has_its_own_process_and_cgroup_and_the_job_ends_after_its_last(node):
    first = node.running("echo $$; read word; echo $word; exit 7", stdin=True)
    dependant = node.sh("true", after_any=[first.id])
    second = run_again(node, first, 1)
    assert not alive(first.pid) and (first.cgroup is None or second.cgroup == f"{first.cgroup}-run-2")
    node.client.reconfigure()
    node.roll_back()
    node.kill_daemon()
    assert node.client.get_job(first.id).pid == second.pid and not (node.dir / "missed").exists()
    third = run_again(node, second, 2)
    step = node.finished("echo step", in_job=first.id)
    assert (step.state, node.output(step.id)) == ("succeeded", b"step\n")
    assert third.cgroup is None or step.cgroup == f"{third.cgroup}/step-1"
    assert node.client.get_job(dependant).state == "queued"
    assert rows(node, "SELECT value FROM facts WHERE name = 'oldest_reader'") == [(b"2",)]
    node.client.input(first.id, b"last\n", offset=0)
    assert node.output(first.id, follow=True).split() == [b"%d" % run.pid for run in (first, second, third)] + [b"last"]
    assert (node.client.wait(first.id).exit_code, node.client.wait(dependant).state) == (7, "succeeded")
    assert (node.dir / "hooks").read_text().split() == ["prolog", "epilog"] * 4
    assert rows(node, "SELECT job, number FROM runs") == [(first.id, 1), (first.id, 2)]
    assert rows(node, "SELECT value FROM facts WHERE name = 'oldest_reader'") == [(b"1",)]
    assert {row.key: row.jobs for row in node.client.get_usage(by="state")} == {
        "cancelled": 2,
        "failed": 1,
        "succeeded": 1,
    }


def test_a_later_run_outlives_its_keeper_and_its_store(node):
    job = run_again(node, node.running("echo up; exec sleep 600"), 1)
    until(lambda: node.output(job.id) == b"up\nup\n")
    keeper = node.status().keeper_pid
    os.kill(keeper, signal.SIGKILL)
    until(lambda: node.status().keeper_pid not in (None, keeper))
    node.cli("shutdown")
    for path in node.dir.glob("state/instar.db*"):
        path.unlink()
    node.start()
    until(lambda: node.client.list_jobs().jobs)
    assert (node.client.get_job(job.id).pid, node.output(job.id)) == (job.pid, b"up\nup\n")
    node.client.cancel(job.id)
    assert node.client.wait(job.id).state == "cancelled" and not alive(job.pid)
