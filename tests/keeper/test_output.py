"""Every byte that work writes arrives, or every reader is told where it is missing."""

import gzip
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instard import linux
from instard.keeper.logs import HEADER, Writer
from instard.logs.log import Log
from tests.support.disks import REWIND, fill
from tests.support.harness import ROOT, alive, kill_keeper, until
from tests.support.logs import CAP, read


def test_the_last_line_comes_through_tee(each_backend):
    script = "exec > >(sleep 0.1; tee copy) 2>&1; echo why; exit 1"
    in_a_shell = subprocess.run(["bash", "-c", script], cwd=each_backend.dir, capture_output=True, text=True)
    result = each_backend.cli("run", "bash", "-c", script, status=in_a_shell.returncode)
    assert (result.stdout, result.stderr) == (in_a_shell.stdout, "") == ("why\n", "")


def test_a_process_substitution_finishes_its_file_also_in_a_step(shared):
    script = "seq 200000 | tee >(sleep 0.1; gzip -9 >z.gz) | wc -l"
    outer = shared.running()
    for where in ((), ("--in", outer.id)):
        assert shared.cli("run", *where, "bash", "-c", script).stdout == "200000\n"
        assert gzip.decompress((shared.dir / "z.gz").read_bytes()) == subprocess.check_output(["seq", "200000"])
    shared.client.cancel(outer.id)


def test_leftovers_that_stay_are_killed_and_counted(each_backend):
    job = each_backend.finished("sleep 600 & echo $!; sleep 600 & echo $!")
    assert (job.state, job.killed_leftovers) == ("succeeded", 2)
    assert not any(alive(int(pid)) for pid in each_backend.output(job.id).split())
    assert "2 killed" in each_backend.cli("show", job.id).stdout


def test_leftovers_get_their_time_through_everything_and_no_other_job_waits(idle):
    idle.configure('[jobs]\nlinger = "1h"')
    node = idle.start()
    assert node.finished("true").killed_leftovers == 0
    os.mkfifo(node.dir / "gate")
    id, unwanted = node.sh("(read _ <gate; echo last) & exit 3"), node.sh("sleep 600 &")
    until(lambda: all((pid := node.client.get_job(each).pid) and not alive(pid) for each in (id, unwanted)))
    for disturb in (node.client.reconfigure, node.roll_back, node.kill_daemon, lambda: kill_keeper(node)):
        disturb()
    (node.dir / "gate").write_text("\n")
    job = node.client.wait(id)
    assert (job.exit_code, job.killed_leftovers, node.output(id)) == (3, 0, b"last\n")
    node.client.cancel(unwanted)
    assert node.client.wait(unwanted).killed_leftovers == 1


@pytest.mark.parametrize("main", ["has exited", "waits"])
def test_what_was_written_by_a_job_that_ended_while_there_was_no_keeper_is_a_gap(idle, main):
    idle.configure('[jobs]\nlinger = "1h"')
    node = idle.start()
    os.mkfifo(node.dir / "gate")
    id = node.sh("(read _ <gate; echo last) & echo $!" + ("; wait" if main == "waits" else ""))
    leftover, keeper = int(until(lambda: node.output(id))), node.status().keeper_pid
    pid = until(lambda: node.client.get_job(id).pid)
    until(lambda: main == "waits" or not os.path.exists(f"/proc/{pid}"))
    assert node.finished("true").state == "succeeded"  # The keeper has since finished what it was recording.
    node.cli("shutdown")
    os.kill(keeper, signal.SIGKILL)
    (node.dir / "gate").write_text("\n")
    until(lambda: not any(map(alive, (leftover, pid, keeper))))
    assert node.start().client.wait(id).state in ("succeeded", "lost")
    assert [chunk.gap for chunk in node.client.logs(id)] == [False, True]


@pytest.mark.parametrize("main", ["exits first", "outlives the daemon"])
def test_what_leftovers_write_while_the_daemon_is_shut_down_is_kept(idle, main):
    idle.configure('[jobs]\nlinger = "1h"')
    node = idle.start()
    os.mkfifo(node.dir / "gate")
    job, let_exit = node.gated("exit 0", before="(read _ <gate; echo last) &")
    keeper = node.status().keeper_pid
    if main == "outlives the daemon":
        node.cli("shutdown")
    let_exit()
    until(lambda: not os.path.exists(f"/proc/{job.pid}"))
    if main == "exits first":
        node.cli("shutdown")
    (node.dir / "gate").write_text("\n")
    until(lambda: not alive(keeper))
    assert node.start().client.wait(job.id).state == "succeeded"
    assert [(chunk.data, chunk.gap) for chunk in node.client.logs(job.id)] == [(b"last\n", False)]


def test_a_stop_of_the_main_process_alone_ends_soon_after_it(idle):
    command = 'command = ["sh", "-c", "sleep 600 & echo $!; wait"]'
    idle.configure(f'[services.a]\n{command}\nstop_children = false\ngrace = "1h"\nsettle = "0"')
    node = idle.start()
    child = int(until(lambda: node.output("a")))
    node.cli("restart", "a")
    assert not alive(child) and node.client.list_services("a")[0].ready == 1


def test_a_restart_does_not_wait_for_the_leftovers_of_a_crash(idle):
    service = '[services.a]\ncommand = ["sh", "-c", "sleep 600 & echo $!; wait"]\nsettle = "0"\n'
    idle.configure(f'{service}[jobs]\nlinger = "1h"')
    node = idle.start()
    child = int(until(lambda: node.output("a")))
    os.kill(node.client.get_job("a:0").pid, signal.SIGKILL)
    until(lambda: node.client.list_services("a")[0].state == "stopping")
    node.cli("restart", "a")
    assert not alive(child)


def test_a_leftover_that_is_killed_while_it_waits_for_the_reader_leaves_a_gap(idle):
    idle.configure('[jobs]\nlog_size = "64K"\nlinger = "1h"')
    node = idle.start()
    os.mkfifo(node.dir / "gate")
    id = node.sh("(read _ <gate; exec seq 400000) &", attached=True)
    until(lambda: (pid := node.client.get_job(id).pid) and not os.path.exists(f"/proc/{pid}"))
    (node.dir / "gate").write_text("\n")
    until(lambda: len(node.output(id)) > 30_000)
    leftover = node.client.list_processes(id)[-1].pid
    until(lambda: linux.process_stat(leftover)[0] == b"S")
    node.client.cancel(id)
    node.client.wait(id)
    chunks = list(node.client.logs(id))
    assert chunks[0].data.startswith(b"1\n2\n") and chunks[-1].gap


def test_a_segment_that_the_cap_deletes_under_a_reader_is_no_loss_to_a_full_disk(tmp_path):
    writer = Writer(f"{tmp_path}/logs/1")
    writer.append(b"x", CAP, 0, 0, 0)
    log = Log(str(tmp_path), "1")
    for _ in range(20):
        writer.append(bytes(8000), CAP, 0, 0, 0)
    assert log.why_missing(0) == "its log is capped"


def test_an_attached_job_loses_nothing_at_its_end_with_the_smallest_log(idle):
    idle.configure('[jobs]\nlog_size = "64K"\nlinger = "1h"')
    expected = subprocess.check_output(["seq", "200000"], text=True)
    assert idle.start().cli("run", "bash", "-c", "seq 200000 > >(cat)").stdout == expected


@pytest.mark.long
def test_a_keeper_that_is_killed_in_a_flood_loses_no_byte(node):
    burst = bytes(range(251)) * 16_000
    node.write("burst", burst)
    script = "while read _; do cat burst; done <>gate"
    os.mkfifo(node.dir / "gate")
    job, log = node.running(script), node.dir / "state/logs/1/0"
    for count in range(6):
        keeper = node.status().keeper_pid
        (node.dir / "gate").write_text("\n")
        while not log.exists() or log.stat().st_size < (count + 0.2) * len(burst):
            assert alive(job.pid)  # Without a pause, so that the kill comes while the keeper copies.
        os.kill(keeper, signal.SIGKILL)
        until(lambda keeper=keeper: node.status().keeper_pid not in (None, keeper))
    received = b""
    for chunk in node.client.logs(job.id, follow=True):
        assert not chunk.gap and chunk.data == (burst * 2)[len(received) % len(burst) :][: len(chunk.data)]
        if len(received := received + chunk.data) == 6 * len(burst):
            break


@given(st.binary(min_size=1, max_size=50), st.integers(HEADER.size, 80))
def test_an_entry_that_a_kill_tore_keeps_what_was_taken_from_the_fifo(data, written):
    with tempfile.TemporaryDirectory() as state:
        writer = Writer(f"{state}/logs/1")
        writer.append(b"before", CAP, 0, 0, 0)
        start = writer.end
        writer.append(data, CAP, 0, 0, 0)
        os.truncate(f"{state}/logs/1/0", min(start + written, writer.end))
        Writer(f"{state}/logs/1").append(b"after", CAP, 0, 0, 0)
        chunks = read(state)
        assert b"".join(chunk.data for chunk in chunks) == b"before" + data[: written - HEADER.size] + b"after"
        assert not any(chunk.gap for chunk in chunks)


def give_the_store_room(node):
    """A long write-ahead log, which it will write from the start."""
    node.client.wait(node.sh("true", array="1-60"))
    inside = ["nsenter", "--mount", "--target", str(node.front.pid)]
    subprocess.run([*inside, sys.executable, "-c", REWIND, node.dir / "state/instar.db"], check=True)


def test_on_a_full_disk_every_reader_is_told_at_once_and_where(idle, cramped):
    node, filler = idle, cramped()
    give_the_store_room(node)
    for gate in ("a", "b", "c"):
        os.mkfifo(node.dir / gate)
    job = node.running("echo one; read _ <a; seq 50000; touch wrote; read _ <b; echo two")
    run = node.popen("run", "sh", "-c", "read _ <c; seq 50000")
    until(lambda: node.status().jobs["running"] == 2)
    follower = node.client.logs(job.id, follow=True)
    assert next(follower).data == b"one\n"
    fill(filler)
    for gate in ("a", "c"):
        (node.dir / gate).write_text("\n")
    gap = next(chunk for chunk in follower if chunk.gap)
    assert "full disk" in gap.reason
    assert "missing" in run.communicate()[1] and run.returncode == 125
    until((node.dir / "wrote").exists)
    filler.unlink()
    node.client.reconfigure()
    kill_keeper(node)
    (node.dir / "b").write_text("\n")
    assert b"".join(chunk.data for chunk in follower).endswith(b"two\n")
    later = list(node.client.logs(job.id))
    assert later[0].data.startswith(b"one\n") and later[-1].data.endswith(b"two\n")
    assert any(chunk.gap for chunk in later[1:-1])


def test_a_gap_that_the_disk_had_no_room_to_show_is_shown_later(tmp_path):
    (tmp_path / "logs").write_text("")  # Making the folder fails, as on a full ext4.
    writer = Writer(f"{tmp_path}/logs/1")
    for _ in range(2):
        with pytest.raises(OSError):
            writer.append(b"lost", CAP, 0, 0, 0)
        writer.skip()
    (tmp_path / "logs").unlink()
    writer.append(b"kept", CAP, 0, 0, 0)
    gap, kept = read(str(tmp_path))
    assert (gap.gap, "capped" in gap.reason, kept.data) == (True, False, b"kept")


def test_the_deleted_log_of_a_finished_job_is_a_gap(shared):
    job = shared.finished("echo gone")
    shutil.rmtree(shared.dir / "state/logs" / job.id)
    assert [chunk.gap for chunk in shared.client.logs(job.id)] == [True]


def test_an_output_file_is_wiped_by_reopening_it_as_in_a_shell_and_the_manual_says_so(shared):
    script = "echo one; echo two >/dev/stderr"
    subprocess.run(f"sh -c '{script}' >>theirs 2>&1", shell=True, cwd=shared.dir, check=True)
    shared.cli("run", "--output", "ours", "sh", "-c", script)
    assert (shared.dir / "ours").read_text() == (shared.dir / "theirs").read_text() == "two\n"
    manual = (ROOT / "docs/guides/jobs.md").read_text()
    assert "To keep everything" not in manual and ">/dev/stderr" in manual
