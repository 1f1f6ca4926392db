"""The queue, GPUs, dependencies, draining and pruning."""

import json
import os
import stat

import pytest

from instar.errors import CallError
from instard.gpus.drivers import discover
from tests.support.harness import USABLE, until

CARDS = {"card0": "/dev/full", "card1": "/dev/random"}


def gpu_config(node, enforce):
    for name, twin in CARDS.items():
        if os.geteuid() == 0:
            os.mknod(node.dir / name, stat.S_IFCHR | 0o666, os.stat(twin).st_rdev)
        else:
            (node.dir / name).symlink_to(twin)
    return f"[gpus]\ndevices = {list(CARDS)}\nenforce = {enforce}\n"


def test_a_big_job_is_not_starved_and_priority_goes_first(make_node):
    node = make_node("none")
    node.configure(gpu_config(node, "false"))
    first, release = node.start().gated("true", gpus=1)
    big, small, urgent = (
        node.sh(f"echo {name} $CUDA_VISIBLE_DEVICES >>order", gpus=gpus)
        for name, gpus in (("big", 2), ("small", 1), ("urgent", 2))
    )
    node.cli("update", urgent, "--priority", "5")
    assert node.finished("true").state == "succeeded"  # It needs nothing that they wait for.
    assert f"behind job {urgent}, which waits for 2 GPUs" in node.cli("ps").stdout
    assert "cannot start now" in node.cli("submit", "--now", "--gpus", "1", "true", status=1).stderr
    assert "this node has 2 GPUs" in node.cli("submit", "--gpus", "3", "true", status=1).stderr
    node.roll_back()
    node.kill_daemon()
    assert "1 of 2 free" in node.cli("status").stdout
    release()
    node.cli("wait", first.id, big, small, urgent)
    assert (node.dir / "order").read_text().splitlines() == ["urgent 0,1", "big 0,1", "small 0"]


@pytest.mark.parametrize("backend", USABLE)
def test_a_job_can_open_only_its_own_gpus(make_node, backend):
    node = make_node(backend)
    node.configure(gpu_config(node, "true"))
    if "devices" not in node.start().status().cgroup.controllers:
        assert "enforce = false" in node.cli("submit", "--gpus", "1", "true", status=1).stderr
        return
    probe = "for card in card0 card1; do head -c1 $card >/dev/null && echo $card; done; echo [$CUDA_VISIBLE_DEVICES]"
    holder, release = node.gated(probe, gpus=1)
    node.client.reconfigure()
    # CUDA counts only the devices that it can open, so the second card is that job's 0.
    assert node.cli("run", "--gpus", "1", "sh", "-c", probe).stdout.split() == ["card1", "[0]"]
    assert node.cli("run", "--env", "CUDA_VISIBLE_DEVICES=0,1", "sh", "-c", probe).stdout.split() == ["[]"]
    release()
    assert node.output(holder.id, follow=True).split() == [b"card0", b"[0]"]


def test_nvidia_gpus_are_found_in_bus_order(tmp_path):
    for bus, minor, extra in (("0000:b1:00.0", 0, ""), ("0000:3b:00.0", 2, ""), ("0000:af:00.0", 1, "Yes")):
        (tmp_path / bus).mkdir()
        text = f"Model: \t\t A100\nGPU UUID: \t GPU-ab{minor}\nDevice Minor: \t {minor}\nGPU Excluded:\t {extra}\n"
        (tmp_path / bus / "information").write_text(text)
    found = [(gpu.name, gpu.index, gpu.uuid) for gpu in discover(tmp_path)]
    assert found == [("/dev/nvidia2", 0, "GPU-ab2"), ("/dev/nvidia0", 1, "GPU-ab0")]


def test_cpus_and_memory_are_booked(make_node):
    node = make_node("auto")
    node.configure('[queue]\ncpus = 2\nmemory = "256M"')
    if not {"cpu", "memory"} <= set(node.start().status().cgroup.controllers):
        pytest.skip("no cpu and memory controllers here")
    job = node.running(cpus=1.5, memory_bytes=200 << 20)
    waiting = [node.sh("true", cpus=1), node.sh("true", memory_bytes=100 << 20)]
    node.client.suspend(job.id)
    assert [node.client.get_job(id).reason for id in waiting] == ["waits for 1 CPU", "waits for 100M of memory"]
    assert "free on this node" in node.cli("update", job.id, "--cpus", "3", status=1).stderr
    assert f"job {waiting[0]} waits for" in node.cli("update", job.id, "--cpus", "2", status=1).stderr
    node.client.cancel(job.id)
    node.cli("wait", *waiting)
    assert node.status().free == node.status().total


def test_dependencies(node):
    first, release = node.gated("exit 3")
    anyway, if_ok = (node.cli("submit", f"--after-{how}", first.id, "true").stdout.strip() for how in ("any", "ok"))
    chained = node.sh("true", after_ok=[anyway, if_ok])
    assert f"waits for job {first.id}" in node.cli("ps").stdout
    node.client.reconfigure()
    node.kill_daemon()
    release()
    assert [node.client.wait(id).state for id in (anyway, if_ok, chained)] == ["succeeded", "cancelled", "cancelled"]
    assert f"job {first.id} ended as failed" in node.client.get_job(if_ok).reason
    assert node.finished("true", after_ok=[anyway]).state == "succeeded"
    assert "no job 999" in node.cli("submit", "--after-ok", "999", "true", status=1).stderr


def test_a_drain_and_the_queue_outlive_the_daemon(node):
    _, release = node.gated("true")
    drain = node.popen("drain", "--reason", "new driver", "--wait")
    until(lambda: node.status().drained)
    id = node.sh("true")
    node.client.reconfigure()
    assert drain.poll() is None
    release()
    assert drain.wait() == 0
    node.cli("shutdown")
    assert "new driver" in node.start().client.get_job(id).reason and node.metric("instar_drained") == 1
    node.cli("undrain")
    node.cli("wait", id)


def test_old_jobs_are_pruned_with_their_logs_and_stay_in_the_accounts(idle):
    idle.configure('[retention]\ntime = "1s"\n[plugins.accounts]\nuse = "accounting"\noptions = { path = "jobs" }')
    node = idle.start()
    running = node.running("echo up; exec sleep 600")
    ids = [node.sh("echo hi; exit 3"), node.sh("echo hi", array="0-2")]
    node.kill_daemon()
    until(lambda: [job.id for job in node.client.list_jobs(all=True, tasks=True).jobs] == [running.id])
    with pytest.raises(CallError, match="pruned"):
        node.client.get_job(ids[0])
    assert os.listdir(node.dir / "state/logs") == [running.id] and node.client.get_usage()[0].jobs == 4
    lines = [json.loads(line) for line in (node.dir / "jobs").read_text().splitlines()]
    expected = [(ids[0], 3), (ids[1], 0), *((f"{ids[1]}_{index}", 0) for index in range(3))]
    assert sorted((line["id"], line["exitCode"]) for line in lines) == expected
