"""What can befall the disk of a node, and how it must end. They take what those in `greed` take."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys

import pytest

from instar.errors import CallError
from tests.support.disks import Disk
from tests.support.greed import ACCESS, USER, send_many
from tests.support.harness import alive, until

# A keeper is replaced after 3 s of silence, and calls wait 1 s for a locked store, in place of 30 s and 5 s.
IMPATIENT = """
from instard.daemon import loop
from instard.runner import keeper_link
def setup(context):
    keeper_link._ANSWER_SECONDS, loop._PATIENCE_SECONDS = 3, 1
"""
FAILS_ON_POISON = """
from instard.model import lifecycle
def setup(context, handle=lifecycle.handle):
    def poisoned(record, *arguments, **options):
        assert record.job.name != "poison" or not (context.config_dir / "armed").exists()
        return handle(record, *arguments, **options)
    lifecycle.handle = poisoned
"""
HOLD = """
import sqlite3, sys
store = sqlite3.connect(sys.argv[1], timeout=60)
store.executescript(sys.argv[2])
print(flush=True)
input()
"""


@contextlib.contextmanager
def outsider(node, script, prefix=()):
    """Another program, which runs `script` on the store and then keeps its connection."""
    command = [*prefix, sys.executable, "-c", HOLD, node.dir / "state/instar.db", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        try:
            yield
        finally:
            process.communicate(b"\n")


@contextlib.contextmanager
def on_a_disk(node, folder="state", megabytes=64):
    with Disk(node.dir / folder, megabytes) as disk:
        node.start(*disk.prefix)
        try:
            yield disk
        finally:
            if node.front.poll() is None:
                node.cli("shutdown", "--kill")


def assert_said(node, words, subject):
    until(lambda: words in " ".join(node.status().problems), f"status to say {words!r}")
    assert words in node.cli("status").stdout and words in node.cli("doctor", status=1).stdout
    assert node.metric("instar_problems", subject=subject) >= 1


def assert_recovers(node):
    until(lambda: not node.status().problems, "the problems to end")
    node.assert_healthy()


def logs_fill_the_disk(node, size, watch):
    node.configure(ACCESS + "[store]\nmax_logs_per_user = '1T'")  # So only the reserve is left to help.
    with on_a_disk(node), node.raw(USER) as user, watch():
        hogs = [user.call("Submit", command=["yes"])["id"] for _ in range(max(int(2 * size), 2))]
        assert_said(node, "less than store.reserve", "disk")
        assert node.cli("run", "echo", "root writes").stdout == "root writes\n"
        assert node.client.reconfigure().applied
        for hog in hogs:
            node.client.cancel(hog)
        assert sum(node.client.wait(hog).dropped_output_bytes or 0 for hog in hogs) > 0
        assert node.cli("prune", "--older-than", "0", "--user", "nobody").stdout == f"pruned: {len(hogs)}\n"
        assert_recovers(node)


def something_else_fills_the_disk(node, size, watch):
    with on_a_disk(node) as disk:
        old = [node.finished("head -c 100000 /dev/zero").id for _ in range(max(int(10 * size), 2))]
        jobs = [node.running() for _ in range(max(int(10 * size), 2))]
        with watch(), disk.full():
            assert_said(node, "less than store.reserve", "disk")
            with pytest.raises(CallError, match=r"nothing was changed.*full.*store\.reserve"):
                node.sh("true")
            for job in jobs:
                node.client.cancel(job.id)
            assert {node.client.wait(job.id).state for job in jobs} == {"cancelled"}
            assert node.client.reconfigure().applied and node.client.prune(ids=old) == len(old)
        assert_recovers(node)


def _frozen(node, size, watch, folder, words):
    node.configure('[daemon]\nwatchdog = "3s"\n' + (node.plugin("impatient", IMPATIENT) if size < 1 else ""))
    with on_a_disk(node, folder) as disk:
        before, old = node.status(), node.finished("echo to prune")
        gated = [node.gated("echo last words; exit 7") for _ in range(max(int(size), 1))]
        with watch(), disk.frozen(), node.raw() as waiting:
            for _, release in gated:
                release()
            until(lambda: not any(alive(job.pid) for job, _ in gated))
            waiting.send(
                "Update", {"id": gated[0][0].id, "timeSeconds": 0.1}
            )  # A limit is nothing to one that has ended.
            with node.raw() as submitting:
                submitting.send("Submit", {"command": ["true"], "timeSeconds": 2, "name": "late"})
                assert_said(node, words, "disk")
                if folder != "state":
                    assert "is frozen" in node.cli("prune", old.id, status=1).stderr and node.client.list_jobs()
                subprocess.run(["sleep", "7" if size < 1 else "45"], check=True)  # Longer than any patience.
                assert_said(node, words, "disk")
        for job, _ in gated:
            assert (node.client.wait(job.id).exit_code, node.output(job.id)) == (7, b"last words\n")
        late = until(lambda: [job for job in node.client.list_jobs(all=True).jobs if job.name == "late"])[0]
        assert [node.client.wait(id).state for id in (gated[0][0].id, late.id)] == ["failed", "succeeded"]
        assert (node.status().pid, node.status().keeper_pid) == (before.pid, before.keeper_pid)
        assert_recovers(node)


def frozen_logs(node, size, watch):
    (node.dir / "state").mkdir(0o700)
    _frozen(node, size, watch, "state/logs", "state/logs is frozen")


def frozen_state(node, size, watch):
    _frozen(node, size, watch, "state", "the daemon has waited")


def outside_write_lock(node, size, watch):
    node.configure(
        '[jobs]\ngrace = "0.1s"\n[daemon]\nwatchdog = "3s"\n' + node.plugin("impatient", IMPATIENT) * (size < 1)
    )
    daemon = node.start().status().pid
    ending = [node.gated() for _ in range(max(int(10 * size), 1))]
    overdue = node.running(time_seconds=3)
    with watch(), node.raw() as patient:
        with outsider(node, "BEGIN IMMEDIATE"):
            for _, release in ending:
                release()
            with pytest.raises(CallError, match="another program holds its write lock"):
                node.sh("true")
            assert_said(node, "another program holds its write lock", "store")
            until(lambda: not alive(overdue.pid), "the time limit")
        assert {node.client.wait(job.id).exit_code for job, _ in ending} == {7}
        assert patient.call("Status")["pid"] == daemon and node.client.wait(overdue.id).state == "timeout"
    assert_recovers(node)


def _unwritable(node, size, watch, types):
    with on_a_disk(node) as disk:
        tasks = max(int(50 * size), 10)
        job, release = node.gated(before="echo so there are logs;")
        until(lambda: node.output(job.id))
        array = node.sh("echo $INSTAR_ARRAY_INDEX >>ran", array=f"1-{tasks}", after_any=[job.id])
        with disk.unwritable(types), contextlib.ExitStack() as watched:
            watched.enter_context(watch())
            release()
            assert_said(node, "is not writable", "disk")
            until(lambda: len(node.status().problems) > 3, "the keeper or the store to fail")
            with contextlib.suppress(CallError):
                node.client.reconfigure()
            assert node.status().jobs["failed"] <= 1 and not (node.dir / "ran").exists()
            watched.close()  # No daemon answers while the next one waits for the disk.
            if "f" in types:
                os.kill(node.status().pid, signal.SIGKILL)
                until(lambda: node.log().count("Operation not permitted; trying again") > 1)
        assert node.client.wait(array).array.counts == {"succeeded": tasks}
        assert sorted(map(int, (node.dir / "ran").read_text().split())) == list(range(1, tasks + 1))
        assert_recovers(node)


def unwritable_folders(node, size, watch):
    _unwritable(node, size, watch, "d")


def unwritable_state(node, size, watch):
    _unwritable(node, size, watch, "d,f")


def swept_files(node, size, watch):
    jobs = [node.start().gated("echo still here; exit 7")] + [node.gated() for _ in range(int(10 * size))]
    before = node.status()
    with watch():
        shutil.rmtree(node.dir / "state/keeper")
        assert node.finished("echo hello").state == "succeeded"
        for name in ("instar.sock", "instard.pid", "instard.lock"):
            (node.dir / name).unlink()
        node.front.send_signal(signal.SIGHUP)
        until(lambda: node.socket.exists() and node.status().generation == 2)
        node.socket.unlink()
        until(node.socket.exists, "the socket, with no signal")
    node.kill_daemon()
    assert node.status().keeper_pid == before.keeper_pid and "already running" in node.instard().stderr
    assert (node.dir / "instard.pid").read_text() == f"{before.front_pid}\n"
    for job, release in jobs:
        release()
        assert node.client.wait(job.id).exit_code == 7
    assert node.output(jobs[0][0].id) == b"still here\n"
    assert_recovers(node)


def deleted_state(node, size, watch):
    """Once under a running daemon, and once while none runs."""
    jobs = [node.start().running()] + [node.running() for _ in range(int(10 * size))]
    keeper = node.status().keeper_pid
    node.client.drain()
    with watch():
        shutil.rmtree(node.dir / "state")
        queued = node.sh("true")
    node.kill_daemon()
    assert node.client.get_job(queued).state == "queued"
    node.cli("shutdown")
    shutil.rmtree(node.dir / "state")
    node.start()
    until(lambda: node.status().jobs["running"] == len(jobs))
    assert node.status().keeper_pid == keeper and node.client.get_job(jobs[0].id).pid == jobs[0].pid
    node.cli("shutdown", "--kill")
    until(lambda: not alive(keeper) and not any(alive(job.pid) for job in jobs))


def damaged_store(node, size, watch):
    node.configure(ACCESS)
    job, release = node.start().gated()
    node.client.drain()
    count = max(int(2000 * size), 1000)
    send_many(node, count, "Submit", command=["true"], name="x" * 200)
    with outsider(node, "PRAGMA wal_checkpoint(TRUNCATE)"):
        pass
    path = node.dir / "state/instar.db"
    with watch():
        with open(path, "r+b") as file:
            file.seek(path.read_bytes().index(b'{"job":{"id":"100"') // 4096 * 4096)
            file.write(b"\xff" * 4096)
        acknowledged = node.sh("exit 3")
    assert "set aside" in node.cli("doctor").stdout and list(node.dir.glob("state/damaged-*/instar.db"))
    node.cli("shutdown")
    node.start()  # This checks all of it.
    assert node.client.get_job(acknowledged).state == "queued" and node.client.get_job(job.id).pid == job.pid
    listed = len(node.json("ps", "--state", "queued")["jobs"])
    assert count - 8 < listed == node.status().jobs["queued"]  # A page has a few.
    release()
    assert node.client.wait(job.id).exit_code == 7


def destroyed_table(node, size, watch):
    """No job's row is left, and all the other tables still name them."""
    job, release = node.start().gated()
    with outsider(node, "PRAGMA wal_checkpoint(TRUNCATE)"):
        pass
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        (page,) = store.execute("SELECT rootpage FROM sqlite_master WHERE name = 'jobs'").fetchone()
    with watch():
        with open(node.dir / "state/instar.db", "r+b") as file:
            file.seek((page - 1) * 4096)
            file.write(bytes(4096))
        assert node.finished("exit 3").exit_code == 3
        until(lambda: node.status().jobs["running"] == 1)
    release()
    assert node.client.wait(job.id).exit_code == 7


def outside_reader(node, size, watch):
    node.configure('[retention]\nrerun = "0"')
    node.start().client.drain()
    log = node.dir / "state/instar.db-wal"
    with watch():
        with outsider(node, "BEGIN; SELECT count(*) FROM jobs"):
            secret = node.client.submit(["true"], env={"PASSWORD": "hunter2"})
            while log.stat().st_size < max(124 * size, 12) * 2**20:
                node.client.cancel(node.client.submit(["true", "x" * 100_000]))
            node.client.cancel(secret)
        until(lambda: log.stat().st_size < 2**20, "the write-ahead log to shrink")
    assert not any(b"hunter2" in path.read_bytes() for path in node.dir.glob("state/instar.db*"))


def bad_records(node, size, watch):
    node.has_bad_records = True
    node.configure(ACCESS + node.plugin("poison", FAILS_ON_POISON))
    garbled, release = node.start().gated(time_seconds=3600)
    poisoned, healthy = node.running(name="poison"), node.running()
    node.client.drain()
    count = int(10_000 * size)
    first, array = node.sh("true"), node.sh("true", array="1-3")
    follower = node.sh("true", after_ok=[first])
    send_many(node, count, "Submit", command=["true"])
    with watch():
        with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db", timeout=60)) as store, store:
            store.execute("UPDATE jobs SET body = x'7b' WHERE id IN (?, ?, ?)", (garbled.id, first, array))
        node.client.list_jobs()
        assert node.client.wait(follower).state == "cancelled"
        node.write("armed", "")
        with pytest.raises(CallError, match="set aside"):
            node.client.cancel(poisoned.id)
        until(lambda: not alive(poisoned.pid))
    node.kill_daemon()
    assert [node.client.get_job(id).state for id in (first, array, poisoned.id)] == ["lost"] * 3
    assert f"job {first} was set aside" in node.cli("doctor").stdout and alive(healthy.pid)
    assert (node.status().jobs["queued"], node.status().jobs["running"]) == (count, 2)
    assert node.client.get_job(garbled.id).time_seconds == 3600
    release()
    assert node.client.wait(garbled.id).exit_code == 7


SCENARIOS = [
    logs_fill_the_disk,
    something_else_fills_the_disk,
    frozen_logs,
    frozen_state,
    outside_write_lock,
    unwritable_folders,
    unwritable_state,
    swept_files,
    deleted_state,
    damaged_store,
    destroyed_table,
    outside_reader,
    bad_records,
]
