"""Suspending and resuming, and the hooks about them."""

import os
import signal
import sys
import time

import pytest

from instar.errors import CallError
from instard import linux
from tests.support.harness import USABLE, alive, hook, until

SPIN = "while :; do :; done"
FORKS = f"sh -c '{SPIN}' & sh -c '{SPIN}' & setsid sh -c 'echo $$; {SPIN}' & {SPIN}"


def cpu_nanoseconds(pids):
    return [open(f"/proc/{pid}/schedstat").read().split()[0] for pid in pids]


def refused(call, *arguments, **options):
    with pytest.raises(CallError) as caught:
        call(*arguments, **options)
    return f"{caught.value.name}: {caught.value}"


@pytest.mark.parametrize("backend", USABLE)
def test_a_wrapped_job_and_its_escaped_child_get_no_cpu_while_suspended(make_node, backend):
    node = make_node(backend)
    node.write("wrapper", '#!/bin/bash\nnice -n 19 "$@"\n', 0o755)
    node.configure('[jobs]\nwrapper = ["./wrapper"]')
    job = node.start().running(FORKS)
    escaped = int(until(lambda: node.output(job.id)))
    assert node.json("suspend", job.id)["processes"] == 5
    pids = [process.pid for process in node.client.list_processes(job.id)]
    assert len(pids) == 5 and escaped in pids and os.getpriority(os.PRIO_PROCESS, escaped) == 19
    before = cpu_nanoseconds(pids)
    node.client.reconfigure()
    node.roll_back()
    node.kill_daemon()
    assert cpu_nanoseconds(pids) == before
    event = next(event for event in node.client.events(0) if event.job and event.job.state == "suspended")
    shown = node.cli("show", job.id).stdout
    assert event.job.processes == 5 and "5 processes" in shown and ("SIGSTOP" in shown) == (backend == "none")
    node.cli("resume", job.id)
    until(lambda: cpu_nanoseconds([escaped]) != [before[pids.index(escaped)]])


def test_the_time_limit_pauses_and_the_booking_stays(each_backend):
    node = each_backend
    job = node.running(time_seconds=600)
    node.client.suspend(job.id)
    limit = time.time() - job.started_at + 0.3
    node.client.update(job.id, time_seconds=limit)
    assert node.finished("sleep 600", time_seconds=0.6).state == "timeout"
    assert node.client.get_job(job.id).state == "suspended" and node.status().jobs["suspended"] == 1
    node.client.resume(job.id)
    ended = node.client.wait(job.id)
    assert ended.state == "timeout" and ended.suspended_seconds >= 0.6


def test_cancel_thaws_so_that_a_handler_runs(each_backend):
    node = each_backend
    job = node.running("trap 'echo tidied; exit' TERM; echo up; while :; do sleep 0.05; done")
    until(lambda: node.output(job.id))
    node.client.suspend(job.id)
    assert "use instar resume" in node.cli("signal", "CONT", job.id, status=1).stderr
    node.client.cancel(job.id)
    assert (node.client.wait(job.id).state, node.output(job.id)) == ("cancelled", b"up\ntidied\n")
    assert "not running" in node.cli("suspend", job.id, status=1).stderr


def test_steps_and_tasks_are_suspended_with_their_job(each_backend):
    node = each_backend
    job = node.running()
    step = node.running(in_job=job.id)
    assert node.client.suspend(job.id).processes == 2 and node.client.get_job(step.id).state == "suspended"
    node.client.resume(job.id)
    assert node.client.get_job(step.id).state == "running"
    array = node.sh("exec sleep 600", array="0-4%2")
    until(lambda: all(node.client.get_job(f"{array}_{index}").state == "running" for index in (0, 1)))
    assert node.client.suspend(f"{array}_1").processes == 1
    assert node.client.suspend(array).processes == 2
    node.client.cancel(f"{array}_0")
    node.client.wait(f"{array}_0")
    assert node.client.get_job(array).array.counts == {"queued": 3, "suspended": 1, "cancelled": 1}
    node.client.resume(array)
    until(lambda: node.client.get_job(array).array.counts.get("running") == 2)
    for id in (job.id, array):
        node.client.cancel(id)
        node.client.wait(id)


@pytest.mark.parametrize(
    ("script", "outcome", "words"),
    [
        ("echo the GPU is hot >&2; exit 1", "rejected", "the GPU is hot"),
        ("kill -SEGV $$", "crashed", "SIGSEGV"),
        ("sleep 600 & echo $! >$0.child; wait", "timeout", "no answer within"),
        (None, "crashed", "not found"),
    ],
)
def test_a_hook_that_does_not_accept_leaves_the_job_suspended(idle, script, outcome, words):
    timeout = "1s" if outcome == "timeout" else "60s"
    config = "".join(hook(idle, event, script or "", timeout) for event in ("postsuspend", "preresume"))
    idle.configure(config + hook(idle, "preresume", "touch $0.ran", name="later"))
    node = idle.start()
    if script is None:
        for event in ("postsuspend", "preresume"):
            (node.dir / event).unlink()
    job = node.running()
    node.cli("suspend", job.id)
    assert words in node.cli("resume", job.id, status=1).stderr
    job = node.client.get_job(job.id)
    assert job.state == "suspended" and not (node.dir / "later.ran").exists()
    assert [(each.event, each.outcome) for each in job.hooks] == [("postsuspend", outcome), ("preresume", outcome)]
    if outcome == "timeout":
        until(lambda: not alive(int((node.dir / "preresume.child").read_text())))
    node.cli("resume", "--force", job.id)
    assert node.client.get_job(job.id).state == "running"
    assert node.metric("instar_hooks_total", outcome=outcome) == 2


def test_a_vote_is_used_up_by_the_thaw_and_expires(idle):
    config = hook(idle, "preresume", "echo x >>$0.ran; ! test -e $0.no")
    idle.configure(config)
    node, client = idle.start(), idle.client
    id = node.running().id
    client.suspend(id)
    vote = client.vote_resume(id).vote
    node.kill_daemon()
    assert client.get_job(id).state == "suspended"
    assert client.resume(id, vote=vote).state == "running" and (node.dir / "preresume.ran").read_text() == "x\n"
    client.suspend(id)
    assert "VoteExpired" in refused(client.resume, id, vote=vote)
    vote = client.vote_resume(id).vote
    (node.dir / "preresume.no").touch()
    assert "Rejected" in refused(client.vote_resume, id) and "VoteExpired" in refused(client.resume, id, vote=vote)
    node.configure('[jobs]\nvote_ttl = "10ms"')
    client.reconfigure()
    vote = client.vote_resume(id).vote
    node.finished("sleep 0.02")
    assert "VoteExpired" in refused(client.resume, id, vote=vote) and client.get_job(id).state == "suspended"


def test_a_verdict_that_is_lost_rejects(idle):
    idle.configure(hook(idle, "preresume", "echo $$ >$0.pid; exec sleep 600"))
    node = idle.start()
    id = node.running().id
    node.client.suspend(id)
    resume, pidfile = node.popen("resume", id), node.dir / "preresume.pid"
    pid = int(until(lambda: pidfile.exists() and pidfile.read_text()))
    status = node.status()
    os.kill(status.pid, signal.SIGSTOP)
    os.kill(status.keeper_pid, signal.SIGKILL)
    until(lambda: not alive(status.keeper_pid))
    os.kill(pid, signal.SIGKILL)
    until(lambda: not linux.process_stat(pid))
    os.kill(status.pid, signal.SIGCONT)
    assert "was lost" in resume.communicate()[1] and resume.returncode == 1
    assert node.client.get_job(id).state == "suspended"


def test_an_array_goes_on_although_the_caller_of_its_resume_has_left(idle):
    idle.configure(hook(idle, "preresume", "touch $0.ran; until test -e $0.go; do sleep 0.02; done"))
    node = idle.start()
    id = node.sh("exec sleep 600", array="0-1%1")
    until(lambda: node.client.get_job(f"{id}_0").state == "running")
    node.client.suspend(id)
    with node.raw() as raw:
        raw.send("Resume", {"id": id})
        until((node.dir / "preresume.ran").exists)
    node.write("preresume.go", "")
    until(lambda: node.client.get_job(id).state == "running")


def test_one_key_can_vote_and_then_thaw_and_an_admins_suspend_voids_a_vote(shared):
    client, id = shared.client, shared.running().id
    client.suspend(id)
    vote = client.vote_resume(id).vote
    client.suspend(id)
    assert "VoteExpired" in refused(client.resume, id, vote=vote)
    vote = client.vote_resume(id, key="mine").vote
    client.vote_resume(id)
    assert client.resume(id, vote=vote, key="mine").state == "running"


def test_a_parent_that_waits_in_vfork_can_be_suspended(each_backend):
    node = each_backend
    os.mkfifo(gate := node.dir / "vfork")
    blocks = f"[(os.POSIX_SPAWN_OPEN, 0, '{gate}', os.O_RDONLY, 0)]"
    spawn = f"import os; os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={blocks}); os.wait()"
    id = node.client.submit([sys.executable, "-c", spawn])
    until(lambda: sorted(each.state for each in node.client.list_processes(id)) == ["D", "S"])
    assert node.client.suspend(id).processes == 2
    node.client.resume(id)
    gate.write_text("")
    assert node.client.wait(id).state == "succeeded"
