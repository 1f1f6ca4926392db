"""A host that misbehaves: a full disk, a damaged store, few descriptors, a clock that jumps, an old kernel."""

import contextlib
import os
import resource
import signal
import subprocess
import sys

import pytest

from instar._units import parse_duration
from instar.errors import CallError
from tests.support.disks import fill
from tests.support.harness import USABLE, alive, until

pytestmark = pytest.mark.long

# Fails pidfd_send_signal, pidfd_open, clone3 and close_range with ENOSYS, as Linux 4.18 does.
OLD_KERNEL = """
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0)]
for number in (424, 434, 435, 436):
    rules += [(0x15, 0, 1, number), (6, 0, 0, 0x50000 | 38)]
rules.append((6, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
OLD_CGROUPS = """
from instard.cgroups.files import Folder
def setup(context, has=Folder.has):
    Folder.has = lambda self, file: file not in ("cgroup.kill", "cgroup.freeze", "memory.peak") and has(self, file)
"""
NO_RESERVE = '[store]\nreserve = "0"\n'
NO_FALLOCATE = "from instard import linux\ndef setup(context):\n linux.reserve_blocks = lambda *_: None"
BACK_UP = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).backup(sqlite3.connect(sys.argv[2]))"
JUMPING_CLOCK = """
import time
def setup(context, real=time.time):
    time.time = lambda: real() + float((context.config_dir / "skew").read_text())
"""
SKEWED = "import time; time.time = lambda real=time.time: real() + {}"


def test_when_only_the_keeper_finds_the_disk_full_jobs_wait_and_no_probe_fails(idle, cramped):
    health = 'health = { command = ["true"], interval = "10ms", failures = 1 }'
    idle.configure(f'[services.a]\ncommand = ["sleep", "600"]\nsettle = "0"\n{health}\n{NO_RESERVE}')
    node, filler = idle, cramped()
    instance = until(lambda: (job := node.client.get_job("a:0")).pid and job)
    fill(filler)
    array = node.sh("echo $INSTAR_ARRAY_INDEX >>ran", array="10-49")
    until(lambda: "the disk is full, so" in node.log())
    filler.unlink()
    assert node.client.wait(array).state == "succeeded" and node.client.get_job("a:0").pid == instance.pid
    assert sorted((node.dir / "ran").read_text().split()) == [str(index) for index in range(10, 50)]


def test_on_a_full_disk_that_reserves_no_blocks_it_supervises_refuses_and_recovers_unaided(idle, cramped):
    idle.configure(NO_RESERVE + idle.plugin("plain", NO_FALLOCATE))
    node, filler = idle, cramped()
    hog = node.running()
    job, release = node.gated("seq 100000; exit 7")
    other = node.running()
    fill(filler)
    with pytest.raises(CallError, match=r"nothing was changed.*full"):
        node.sh("touch ran")
    assert "nothing was changed" in node.cli("reconfigure", status=1).stderr
    release()
    until(lambda: not alive(job.pid))
    assert alive(other.pid) and node.client.get_job(other.id).state == "running"
    node.cli("signal", "KILL", hog.id)
    until(lambda: not alive(hog.pid))
    os.kill(node.status().pid, signal.SIGKILL)
    until(lambda: "cannot record the restart" in node.log())
    filler.unlink()
    ended = node.client.wait(job.id)
    assert ended.exit_code == 7 and ended.dropped_output_bytes > 0 and not (node.dir / "ran").exists()
    node.assert_healthy()


def test_a_restored_backup_gives_out_no_id_twice_and_a_garbled_record_costs_no_other(node):
    store = node.dir / "state/instar.db"
    job = node.running()
    subprocess.run([sys.executable, "-c", BACK_UP, store, node.dir / "backup"], check=True)
    later = node.finished("echo secret")
    node.cli("shutdown")
    for path in node.dir.glob("state/instar.db*"):
        path.unlink()
    backup = (node.dir / "backup").read_bytes()
    store.write_bytes(backup.replace(b'{"job":{', b'{"job"!{'))
    node.has_bad_records = True
    assert int(node.start().sh("true")) > int(later.id)
    assert f"job {job.id} was set aside" in node.cli("doctor").stdout and not list(node.dir.glob("state/damaged-*"))
    assert node.client.wait(node.client.cancel(job.id).id).state == "cancelled" and not alive(job.pid)


@pytest.mark.parametrize("offset", [0, 8192])
def test_a_damaged_store_is_named_and_set_aside_and_live_work_is_found(idle, offset):
    idle.configure('[services.a]\ncommand = ["sleep", "600"]\nsettle = "0"')
    node, store = idle.start(), idle.dir / "state/instar.db"
    job, release = node.gated("echo after; exit 7", name="nine-days")
    array = node.sh("exec sleep 600", array="3")
    instance, task = (until(lambda id=id: node.client.get_job(id).pid) for id in ("a:0", f"{array}_3"))
    last = node.finished("echo old")
    node.cli("shutdown")
    subprocess.run([sys.executable, "-c", f"import sqlite3; sqlite3.connect('{store}').execute('VACUUM')"], check=True)
    with open(store, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 30_000)
    damaged, refused = store.read_bytes(), node.instard("--detach")
    (kept,) = node.dir.glob("state/damaged-*/instar.db")
    assert refused.returncode == 1 and str(kept.parent) in refused.stderr and kept.read_bytes() == damaged
    node.start()
    until(lambda: node.client.list_services("a")[0].ready and not alive(instance))
    assert (node.client.get_job(job.id).name, node.client.get_job(f"{array}_3").pid) == ("nine-days", task)
    assert int(node.sh("true")) > int(last.id) and "set aside" in node.cli("doctor").stdout
    release()
    assert (node.client.wait(job.id).exit_code, node.output(job.id)) == (7, b"after\n")


def test_with_few_descriptors_a_crowd_is_turned_away_and_a_reconfigure_works(idle):
    node = idle.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    array = node.sh("sleep 0.05", array="1-60%60")
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(node.raw()) for _ in range(200)]
        assert "ulimit -Hn" in crowd[-1].receive()["parameters"]["message"]
        node.client.reconfigure()
        assert crowd[0].call("Status")["generation"] == 2
    assert node.client.wait(array).state == "succeeded"


@pytest.mark.parametrize("skew", [-1e9, 1e9])
def test_a_clock_jump_moves_no_deadline(idle, skew):
    idle.write("skew", "0")
    idle.configure(idle.plugin("clock", JUMPING_CLOCK) + '[services.a]\ncommand = ["sleep", "600"]\nsettle = "0.1s"')
    node = idle.start()
    long, short = node.running(time_seconds=3600), node.sh("sleep 600", time_seconds=0.5)
    node.write("skew", str(skew))
    assert node.client.wait(short).state == "timeout"
    node.cli("restart", "a")
    node.client.reconfigure()
    assert node.client.get_job(long.id).state == "running"


@pytest.mark.parametrize("skew", [-1e9, 1e9])
def test_a_clock_jump_changes_no_duration_that_is_shown(idle, skew):
    idle.write("skew", "0")
    idle.configure(idle.plugin("clock", JUMPING_CLOCK))
    node = idle.start()
    job, release = node.gated()
    array = node.sh("exec sleep 600", array="1")
    until(lambda: node.client.get_job(f"{array}_1").pid)
    node.write("skew", str(skew))
    env = {**node.env, "PYTHONPATH": str(node.write("late/sitecustomize.py", SKEWED.format(skew)).parent)}

    def shown():
        rows = [line.split() for line in node.cli("ps", "--all", env=env).stdout.splitlines()[1:]]
        return [0 < parse_duration(row[4]) < 3600 for row in rows]

    assert shown() == [True, True]
    release()
    node.client.cancel(array)
    assert node.client.wait(job.id).elapsed_seconds > 0 < node.client.wait(array).elapsed_seconds
    node.kill_daemon()
    assert shown() == [True, True]


def test_a_store_that_was_emptied_or_deleted_is_named(node):
    store, job = node.dir / "state/instar.db", node.running(name="nine-days")
    node.cli("shutdown")
    store.write_bytes(b"")
    refused = node.instard("--detach")
    assert refused.returncode == 1 and "has been emptied" in refused.stderr
    assert node.start().client.get_job(job.id).name == "nine-days" and "set aside" in node.cli("doctor").stdout
    node.cli("shutdown")
    for path in node.dir.glob("state/instar.db*"):
        path.unlink()
    assert "has been deleted" in node.start().log()


@pytest.mark.parametrize("backend", USABLE)
def test_an_old_kernel_does_everything(make_node, backend):
    node = make_node(backend)
    node.configure(node.plugin("old", OLD_CGROUPS))
    node.start(sys.executable, "-c", OLD_KERNEL)
    assert node.output(node.sh("ls /proc/$$/fd"), follow=True).split() == [b"0", b"1", b"2"]
    forking = node.running("trap '' TERM; sleep 600 & echo $!; wait")
    child = int(until(lambda: node.output(forking.id)))
    node.client.reconfigure()
    node.roll_back()
    assert node.client.suspend(forking.id).processes == 2
    node.client.cancel(forking.id, grace_seconds=0.05)
    assert node.client.wait(forking.id).state == "cancelled" and not alive(child)
    orphan, release = node.gated("exit 0")
    os.kill(keeper := node.status().keeper_pid, signal.SIGKILL)
    until(lambda: node.status().keeper_pid not in (None, keeper))
    release()
    assert node.client.wait(orphan.id).state == "lost"  # Never guessed.
