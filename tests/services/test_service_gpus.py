"""A service keeps its GPUs while no instance runs, and a job that they keep out holds up nobody."""

import os
import signal

import pytest

from tests.support.harness import alive, until
from tests.support.services import SLEEP, deploy, lines, look, pids, service

ONE = '[gpus]\ndevices = ["/dev/full"]\nenforce = false\n'
TWO = '[gpus]\ndevices = ["/dev/full", "/dev/zero"]\nenforce = false\n'
FRAGILE = "test -e broken && exit 1; " + SLEEP


def free(node):
    count = node.status().free.gpus
    assert node.metric("instar_free_gpus") == count
    return count


def is_queued(node, id):
    node.finished("true")  # The queue has had its turn.
    return node.client.get_job(id).state == "queued"


def crash(node, instance):
    pid = node.client.get_job(instance).pid
    os.kill(pid, signal.SIGKILL)
    until(lambda: not alive(pid))


@pytest.mark.long
def test_a_waiting_job_does_not_get_the_gpu_in_a_deploy_or_a_rollback(node):
    deploy(node, ONE, service("a", FRAGILE, gpus=1))
    job = node.sh(SLEEP, gpus=1)
    node.cli("restart", "a")
    deploy(node, ONE, service("a", FRAGILE, gpus=1, env={"V": 2}))
    deploy(node, ONE, service("a", "exit 1", gpus=1, settle="60s"), status=1)
    deploy(node, ONE, service("a", "exit 1", settle="60s"), status=1)  # The release that fails needs none.
    assert look(node, "a").state == "running" and is_queued(node, job) and free(node) == 0
    deploy(node, ONE, service("a"))
    until(lambda: node.client.get_job(job).state == "running")


@pytest.mark.long
def test_the_gpu_is_held_through_back_off_whatever_happens_to_the_daemon(node):
    deploy(node, ONE, service("a", gpus=1, backoff="1h", max_backoff="1h"), service("b", gpus=1, autostart=False))
    job = node.sh(SLEEP, gpus=1)
    crash(node, "a:0")
    until(lambda: look(node, "a").state == "backoff")
    keeper = node.status().keeper_pid
    for event in (node.client.reconfigure, node.roll_back, node.kill_daemon, lambda: os.kill(keeper, signal.SIGKILL)):
        event()
        assert is_queued(node, job) and free(node) == 0
    assert "0 are free" in node.cli("start", "b", status=1).stderr
    assert "0 are free" in node.cli("scale", "a", "2", status=1).stderr
    node.cli("start", "a")
    assert is_queued(node, job)


def test_a_job_that_services_keep_out_says_so_and_holds_up_nobody(make_node):
    node = make_node("auto").start()
    cpus = 1 if "cpu" in node.status().cgroup.controllers else None
    deploy(node, TWO, "[queue]\ncpus = 1\nmax_running = 1\n", service("a", gpus=1))
    big = node.sh("true", gpus=2, cpus=cpus)
    assert "cannot start while service a holds 1 of this node's 2 GPUs" in node.client.get_job(big).reason
    assert node.finished("true", cpus=cpus).state == "succeeded"
    assert node.finished("true", gpus=1, cpus=cpus).state == "succeeded"  # It is in the same lane.
    assert "service a holds" in node.cli("submit", "--now", "--gpus", "2", "true", status=1).stderr
    node.cli("stop", "a")
    assert node.client.wait(big).state == "succeeded" and free(node) == 2


def test_scaling_down_giving_up_finishing_and_removal_free_them(node):
    deploy(node, TWO, service("a", gpus=1, instances=2, restart="never"))
    for release in (lambda: node.cli("scale", "a", "1"), lambda: crash(node, "a:0")):
        before = free(node)
        job = node.sh("true", gpus=before + 1)
        assert is_queued(node, job)
        release()
        assert node.client.wait(job).state == "succeeded" and free(node) == before + 1
    deploy(node, TWO, service("once", "true", gpus=1, ready="exit"), service("b", gpus=1))
    job = node.sh("true", gpus=2)
    assert is_queued(node, job) and free(node) == 1
    deploy(node, TWO)
    assert node.client.wait(job).state == "succeeded"


def test_each_instance_comes_back_to_its_own_gpu(node):
    deploy(node, TWO, service("a", "echo $INSTAR_GPUS >>on-$INSTAR_SERVICE_INDEX; " + SLEEP, gpus=1, instances=2))
    until(lambda: lines(node, "on-0") and lines(node, "on-1"))
    node.cli("restart", "a")
    until(lambda: len(lines(node, "on-0")) == len(lines(node, "on-1")) == 2)
    crash(node, "a:1")
    until(lambda: len(lines(node, "on-1")) == 3)
    assert (lines(node, "on-0"), lines(node, "on-1")) == (["/dev/full"] * 2, ["/dev/zero"] * 3)


def test_at_a_fresh_start_a_service_comes_before_the_queue_even_while_it_waits_for_another(idle):
    idle.configure(ONE)
    node = idle.start()
    running, release = node.gated("true", gpus=1)
    job = node.sh(SLEEP, gpus=1)
    node.cli("shutdown")
    node.front.wait()
    release()
    until(lambda: not alive(running.pid))
    first = service("db", ready={"command": ["test", "-e", "go"]})
    node.configure(ONE + first + service("a", gpus=1, after=["db"]))
    node.start().client.wait(running.id)
    assert is_queued(node, job) and look(node, "a").reason == "waits for db"
    node.write("go", "")
    until(lambda: look(node, "a").ready)


def test_an_instance_waits_for_the_job_on_its_gpu_and_one_that_cannot_fit_holds_nothing(idle):
    idle.configure(ONE)
    node = idle.start()
    _, release = node.gated("true", gpus=1)
    job = node.sh("true", gpus=1)
    node.cli("shutdown")
    node.front.wait()
    node.configure(ONE + service("a", gpus=2) + service("b", gpus=1, restart="never"))
    node.start()
    until(lambda: look(node, "b").reason == "it needs 1 GPU, and 0 are free")
    release()
    until(lambda: look(node, "b").ready)
    assert is_queued(node, job) and look(node, "a").state == "waiting"
    node.cli("stop", "b")
    assert node.client.wait(job).state == "succeeded"


def test_a_reconfigure_that_adds_a_gpu_and_its_service_does_not_lose_it_to_the_queue(node):
    deploy(node, ONE, service("a", gpus=1))
    job = node.sh(SLEEP, gpus=1)
    deploy(node, TWO, service("a", gpus=1), service("b", gpus=1))
    assert is_queued(node, job)


@pytest.mark.parametrize("works", [True, False])
def test_one_reconfigure_can_move_a_gpu_between_services(node, works):
    deploy(node, ONE, service("a", gpus=1))
    job = node.sh(SLEEP, gpus=1)
    taker = service("b", SLEEP if works else "exit 1", gpus=1, after=["a"], settle="0" if works else "60s")
    said = deploy(node, ONE, service("a"), taker, status=int(not works))
    assert works or ("exited with status 1" in said and "either" not in said)
    assert node.client.get_job("b:0" if works else "a:0").gpu_devices == ["/dev/full"] and is_queued(node, job)


def test_after_a_deploy_with_overlap_the_old_instances_gpu_is_free(node):
    deploy(node, TWO, service("a", gpus=1, overlap=True))
    node.cli("restart", "a")
    until(lambda: len(pids(node, "a")) == 1)
    assert node.running(gpus=1).gpu_devices == ["/dev/full"]
    assert "overlap = false" in node.cli("restart", "a", status=1).stderr and look(node, "a").state == "running"


def test_a_service_starts_once_its_gpu_appears(make_node):
    node = make_node("none")
    node.configure('[gpus]\ndevices = ["card"]\nenforce = false\n' + service("a", gpus=1, restart="never"))
    node.start()
    until(lambda: look(node, "a").reason == "it needs 1 GPU, and 0 are free")
    (node.dir / "card").symlink_to("/dev/full")
    until(lambda: look(node, "a").ready)
    assert free(node) == 0


def test_an_instance_has_its_gpus_in_the_nodes_order(node):
    deploy(node, TWO)
    job = node.running(gpus=1)
    deploy(node, TWO, service("a", gpus=1))
    node.client.cancel(job.id)
    node.client.wait(job.id)
    deploy(node, TWO, service("a", gpus=2))
    assert node.client.get_job("a:0").gpu_devices == ["/dev/full", "/dev/zero"]
