"""Guarantee 3: kill -9 of any of the three processes costs no job."""

import contextlib
import os
import random
import signal
import threading
import time

import pytest

from instar.client import Client
from tests.support.harness import PATIENCE, alive, until

PIDFD_TELLS_STATUS = tuple(map(int, os.uname().release.split("-")[0].split(".")[:2])) >= (6, 15)


def kill(node, victim, before):
    daemons = {pid for name, pid in node.processes() if name == "instar-daemon"}
    pids = {"daemon": before.pid, "front": before.front_pid, "keeper": before.keeper_pid}
    pid = next(iter(daemons - {before.pid}), before.pid) if victim == "successor" else pids[victim]
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    until(lambda: not alive(pid))
    if victim == "front":
        node.front.wait()
        until(lambda: not any(map(alive, daemons)), "the daemons to follow their front")
        node.configure()
        node.start()
    if victim == "keeper":
        until(lambda: node.status().keeper_pid not in (None, pid))


def assert_true_end(node, job, release, victim):
    assert alive(job.pid) and node.client.get_job(job.id).pid == job.pid
    release()
    ended = node.client.wait(job.id)
    expected = ("lost", None) if victim == "keeper" and not PIDFD_TELLS_STATUS else ("failed", 7)
    assert (ended.state, ended.exit_code, node.output(job.id)) == (*expected, b"after\n")


@pytest.mark.long
@pytest.mark.parametrize(
    ("victim", "moment"),
    [
        (victim, moment)
        for victim in ("daemon", "successor", "front", "keeper")
        for moment in ("rest", "load", "probation")
        if (victim, moment) != ("successor", "rest")
    ],
)
def test_a_kill_costs_no_job(node, victim, moment):
    job, release = node.gated("echo after; exit 7")
    before, caller = node.status(), None
    if moment == "load":
        wait = f"import os, time\nopen('{node.dir}/loading', 'w').close()\n"
        node.configure(
            node.plugin("slow", wait + f"while not os.path.exists('{node.dir}/go'): time.sleep(0.01)\nsetup = id")
        )
    if moment != "rest":
        caller = node.popen("reconfigure", "--probation", "3s" if victim == "keeper" else "10m")
        until((node.dir / "loading").exists if moment == "load" else lambda: node.status().pid != before.pid)
    kill(node, victim, before)
    node.write("go", "")
    if caller:
        caller.communicate(timeout=PATIENCE)
        verdicts = [attempt.verdict for attempt in node.client.history() if attempt.trigger == "rpc"]
        assert (caller.returncode, verdicts) == ((0, ["applied"]) if victim == "keeper" else (1, ["rolled_back"]))
    assert_true_end(node, job, release, victim)
    node.assert_healthy()


@pytest.mark.long
def test_kills_at_random_instants_lose_no_job_and_run_none_twice(node):
    chance, done, ids = random.Random(1), threading.Event(), []
    job, release = node.gated("echo after; exit 7")

    def submit():
        with Client(dir=node.dir) as client:
            while not done.wait(0.02):
                ids.append(client.submit(["sh", "-c", "echo $INSTAR_JOB_ID >>ran"], cwd=node.dir))

    submitter = threading.Thread(target=submit)
    submitter.start()
    try:
        for victim in ["daemon", "successor", "front"] * 4:
            began = time.monotonic()
            node.client.reconfigure()
            took, before = time.monotonic() - began, node.status()
            os.kill(before.front_pid, signal.SIGHUP)
            time.sleep(took * chance.uniform(0.8, 1.1))  # Around the switch.
            kill(node, victim, before)
    finally:
        done.set()
        submitter.join()
    assert {node.client.wait(id).state for id in ids} == {"succeeded"}
    assert sorted((node.dir / "ran").read_text().split()) == sorted(ids)
    assert_true_end(node, job, release, "daemon")
    node.assert_healthy()


def test_a_job_that_ends_while_no_daemon_runs_keeps_its_status_and_output(node):
    job, release = node.gated("echo after; exit 7")
    overdue = node.running(time_seconds=1)
    node.cli("shutdown")
    assert node.front.wait(PATIENCE) == 0
    release()
    until(lambda: not alive(job.pid))
    node.start()
    assert (node.client.wait(job.id).exit_code, node.output(job.id)) == (7, b"after\n")
    assert node.client.wait(overdue.id).state == "timeout"
    assert node.status().generation == 2


def test_an_exit_on_disk_outlives_the_keeper_and_an_unseen_one_is_lost(node):
    (seen, release_seen), (unseen, release_unseen) = node.gated(), node.gated("exit 0")
    keeper = node.status().keeper_pid
    node.cli("shutdown")
    release_seen()
    until(lambda: b'"exit"' in (node.dir / "state/keeper/journal").read_bytes())
    os.kill(keeper, signal.SIGKILL)
    until(lambda: not alive(keeper))
    release_unseen()
    until(lambda: not os.path.exists(f"/proc/{unseen.pid}"))
    node.start()
    assert node.client.wait(seen.id).exit_code == 7
    assert "lost: its keeper was killed" in node.cli("wait", unseen.id, status=125).stderr


def test_a_job_is_found_again_although_the_journal_is_gone(node):
    job, release = node.gated("echo after; exit 7")
    (node.dir / "state/keeper/journal").unlink()
    kill(node, "keeper", node.status())
    until(lambda: b'"pid"' in (node.dir / "state/keeper/journal").read_bytes())
    assert_true_end(node, job, release, "keeper")


def test_a_crash_restarts_the_applied_config_not_a_half_made_edit(idle):
    idle.configure(idle.plugin("good", "def setup(context): pass"))
    node = idle.start()
    node.finished("exit 1")
    node.client.reconfigure()
    node.write("instar.toml", "[half")
    node.write("good.py", "def setup(")
    node.kill_daemon()
    assert (node.status().plugins, node.status().generation) == (["good"], 3)
    assert node.metric("instar_handoffs_total", result="success") == 1
    assert node.metric("instar_jobs_finished_total", state="failed") == 1
    assert node.metric("instar_daemon_restarts_total") == 1


def test_a_stuck_daemon_is_replaced(idle):
    idle.configure('[daemon]\nwatchdog = "3s"')
    node = idle.start()
    job, pid = node.running(), node.status().pid
    os.kill(pid, signal.SIGSTOP)
    assert node.status().pid != pid and alive(job.pid)


@pytest.mark.long
def test_the_front_gives_up_on_a_crash_loop_and_leaves_the_work(idle):
    idle.configure(idle.plugin("fragile", f"import os\nassert not os.path.exists('{idle.dir}/broken')\nsetup = id"))
    node = idle.start()
    job = node.running()
    node.write("broken", "")
    os.kill(node.status().pid, signal.SIGKILL)
    assert node.front.wait(PATIENCE * 2) == 1
    assert alive(job.pid) and "giving up" in node.log()


def test_streams_resume_across_a_crash(node):
    job, release = node.gated("seq 1000")
    events, logs = node.popen("events", "--cursor", "0"), node.popen("logs", "-f", job.id)
    lines = [events.stdout.readline() for _ in range(4)]
    until(lambda: node.metric("instar_connections") == 3)
    node.kill_daemon()
    release()
    assert logs.communicate()[0].split() == [str(number) for number in range(1, 1001)]
    lines += (events.stdout.readline() for _ in range(2))
    events.kill()
    events.communicate()
    assert [int(line.split()[0]) for line in lines] == [1, 2, 3, 4, 5, 6] and "succeeded" in lines[-1]


def test_a_stopped_keeper_is_noticed(node):
    job, keeper = node.running(), node.status().keeper_pid
    os.kill(keeper, signal.SIGSTOP)
    assert node.finished("true").state == "succeeded"
    assert node.status().keeper_pid == keeper and alive(job.pid)


def test_a_stopped_successor_dies_with_the_stuck_daemon(idle):
    idle.configure('[daemon]\nwatchdog = "3s"')
    node = idle.start()
    old = node.status().pid
    caller = node.popen("reconfigure", "--probation", "10m")
    new = until(lambda: (pid := node.status().pid) != old and pid)
    for pid in (old, new):
        os.kill(pid, signal.SIGSTOP)
    assert "died before the verdict" in caller.communicate()[1] and not alive(new)


LATE_PARENT = """
import os, sys, time

def setup(context):
    real, old = os.getppid, os.getppid()

    def getppid():
        if sys._getframe(1).f_code.co_name != "_retire":
            return real()
        while os.path.exists(f"/proc/{old}"):
            time.sleep(0.01)
        open(__file__ + ".ran", "w").close()
        return old

    os.getppid = getppid
"""


def test_the_old_daemon_may_be_gone_just_as_its_successor_ends_it(node):
    node.configure(node.plugin("late", LATE_PARENT))
    generation = node.client.reconfigure().generation
    until((node.dir / "late.py.ran").exists)
    assert node.status().generation == generation and "crashed" not in node.log()
