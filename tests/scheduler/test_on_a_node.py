"""Backfill, fair shares and preemption, with real jobs. GPUs stand for every resource, as any backend can book them."""

import csv
import os
import subprocess
import sys

import pytest

from instar.errors import CannotStart
from tests.support.harness import ROOT, until

FOUR_GPUS = '[gpus]\ndevices = ["/dev/full", "/dev/random", "/dev/urandom", "/dev/zero"]\nenforce = false\n'
HOUR = 3600
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run jobs as other users")


def start(node, config=""):
    node.configure(FOUR_GPUS + config)
    return node.start().client


def test_short_jobs_use_the_gpus_that_a_big_one_waits_for_and_cannot_delay_it(idle):
    node, client = idle, start(idle)
    holder, release = node.gated("true", gpus=1, time_seconds=8 * HOUR)
    big = node.sh("true", gpus=4, time_seconds=HOUR)
    endless, long = node.sh("true", gpus=1), node.sh("true", gpus=1, time_seconds=9 * HOUR)
    node.shake()
    short, finish = node.gated("true", gpus=3, time_seconds=HOUR)
    waiting = [client.get_job(id) for id in (big, endless, long)]
    assert [job.position for job in waiting] == [1, 2, 3]
    assert [round((job.expected_start_at - holder.started_at) / HOUR, 2) for job in waiting] == [8, 9, 9]
    assert "#1, in 7h59m: waits for 4 GPUs" in node.cli("ps", big).stdout.replace("8h:", "7h59m:")
    assert node.cli("ps", short.id).stdout.splitlines()[1].split()[7] == "3"

    client.update(short.id, time_seconds=7 * HOUR)
    for more in ({"time_seconds": 9 * HOUR}, {"unlimited_time": True}):
        with pytest.raises(CannotStart, match=f"ahead of job {big}"):
            client.update(short.id, **more)
    finish()
    client.suspend(holder.id)
    assert (client.get_job(big).expected_start_at, client.get_job(long).state) == (None, "queued")
    client.resume(holder.id)
    client.update(holder.id, time_seconds=10 * HOUR)
    assert (client.wait(long).state, client.get_job(endless).state) == ("succeeded", "queued")
    release()
    assert client.wait(big).started_at < client.wait(endless).started_at


@needs_root
def test_a_user_cannot_suspend_a_backfilled_job_past_the_first_in_line(idle):
    node, client = idle, start(idle, '[access]\nusers = ["nobody"]\n')
    node.running(gpus=1, time_seconds=HOUR)
    big = node.sh("true", gpus=4)
    short = node.running(gpus=1, time_seconds=600, user="nobody", cwd="/")
    with node.raw(65534) as user:
        user.send("Suspend", {"id": short.id})
        assert f"ahead of job {big}" in user.receive()["parameters"]["message"]
        client.hold(big)
        assert user.call("Suspend", id=short.id)["job"]["state"] == "suspended"


@needs_root
@pytest.mark.long
def test_a_second_user_gets_the_next_free_gpu_and_use_outlives_the_daemon(idle):
    node, client = idle, start(idle, '[queue]\norder = "fair"\n')
    flood = node.sh("exec sleep 600", gpus=1, array="0-99%100")
    node.in_run(f"{flood}_3", 1)
    late = node.sh("exec sleep 600", gpus=1, user="nobody", cwd="/")
    assert [client.get_job(id).position for id in (late, flood)] == [1, 2]
    client.cancel(f"{flood}_0")
    node.in_run(late, 1)
    for id in (late, flood):
        client.cancel(id)
        client.wait(id)
    report = {row["user"]: row for row in csv.DictReader(node.cli("usage", "--csv").stdout.splitlines())}
    assert float(report["root"]["gpuSeconds"]) == pytest.approx(float(report["root"]["wallSeconds"]), abs=0.01)
    assert "GPU HOURS" in node.cli("usage").stdout and float(report["nobody"]["gpuSeconds"]) > 0

    client.prune(older_than_seconds=0)
    client.drain()
    ids = [node.sh("true", gpus=4), node.sh("true", gpus=4, user="daemon", cwd="/")]
    node.shake()
    node.cli("shutdown")
    assert [node.start().client.get_job(ids[0]).position, client.get_job(ids[1]).position] == [2, 1]


def test_the_fewest_jobs_are_preempted_and_none_in_vain(idle):
    node, client = idle, start(idle)
    fixed, release = node.gated("true", gpus=1)
    small, large = (node.running(gpus=gpus, preemptible=True, retries=1) for gpus in (1, 2))
    in_vain = node.sh("true", gpus=4, priority=5)
    node.shake()
    assert [client.get_job(job.id).pid for job in (small, large)] == [small.pid, large.pid]
    client.cancel(in_vain)
    assert node.finished("true", gpus=2, priority=5).state == "succeeded"
    node.in_run(large.id, 2)
    assert client.get_job(small.id).pid == small.pid and "preempted by job" in client.list_runs(large.id)[0].reason
    equal = node.sh("true", gpus=1)
    assert client.get_job(equal).reason == "waits for 1 GPU" and client.get_job(large.id).state == "running"
    client.signal(large.id, 9)  # Its one retry is still there.
    node.in_run(large.id, 3)
    release()
    assert node.metric("instar_jobs_requeued_total", cause="preemption") == 1 and client.wait(fixed.id).run == 1


def test_the_tasks_of_an_array_that_is_raised_are_not_preempted(idle):
    node, client = idle, start(idle)
    array = node.sh("exec sleep 600", gpus=4, array="0", preemptible=True, priority=-1)
    node.in_run(f"{array}_0", 1)
    client.update(array, priority=5)
    assert client.get_job(node.sh("true", gpus=1)).reason == "waits for 1 GPU"
    assert client.get_job(f"{array}_0").state == "running"


@pytest.mark.long
def test_a_training_script_saves_is_preempted_and_finishes_from_its_checkpoint(idle):
    node, client = idle, start(idle)
    command = [sys.executable, ROOT / "examples/train.py", "1500"]
    expected = subprocess.check_output(command, cwd=node.dir).splitlines()[-1]
    id = client.submit(command, cwd=node.dir, gpus=4, preemptible=True, priority=-1)
    until(lambda: b"step 100\n" in node.output(id))
    client.signal(id, 19)  # SIGSTOP, so that however slow we are, it does not finish first.
    _, release = node.gated("true", gpus=1)
    node.shake()
    assert client.get_job(id).state == "queued"
    release()
    assert client.wait(id).state == "succeeded"
    first, second = (node.output(id, run=run).splitlines() for run in (1, 2))
    assert second[0] == first[-1].replace(b"saved", b"starting") != b"starting at step 0"
    assert second[-1] == expected
