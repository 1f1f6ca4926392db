"""Guarantee 5: each limit bites, or the job is refused."""

import os
import signal
import stat
import time

import pytest

from instard.cgroups.files import host_has_swap
from tests.support.harness import IN_GUEST, until

HOG = "dd if=/dev/urandom of=/dev/null bs={}M count=1"  # Not zeros, which the kernel can free.


@pytest.fixture
def having(each_backend):
    def having(controller):
        if controller not in each_backend.status().cgroup.controllers:
            assert not (IN_GUEST and each_backend.backend == "v2")
            pytest.skip(f"{each_backend.backend} has no {controller} here")
        return each_backend

    return having


@pytest.mark.parametrize(
    ("controller", "option", "value"),
    [("memory", "--memory", "1G"), ("cpu", "--cpus", "1"), ("cpuset", "--cpuset", "0"), ("pids", "--max-pids", "9")],
)
def test_a_limit_is_taken_only_if_it_can_be_enforced(each_backend, controller, option, value):
    node = each_backend
    if controller in node.status().cgroup.controllers:
        node.cli("run", option, value, "true")
        return
    said = node.cli("submit", option, value, "true", status=1).stderr
    assert f"cannot enforce a {controller} limit" in said and "backend" in said
    assert "cannot enforce" in node.cli("update", node.running().id, option, value, status=1).stderr


@pytest.mark.parametrize(
    ("memory", "script", "status"),
    [("32M", "exec " + HOG.format(64), 137), ("32M", HOG.format(64) + "; exit 0", 137), ("4K", "true", 137)],
    ids=["its own", "a child's", "an instant one"],
)
def test_an_oom_is_reported(having, memory, script, status):
    said = having("memory").cli("run", "--memory", memory, "sh", "-c", script, status=status).stderr
    assert "oom: out of memory" in said and f"limit of {memory}" in said


def test_an_oom_in_a_step_is_its_jobs_too(having):
    node = having("memory")
    job, release = node.gated("true", memory_bytes=32 << 20)
    assert node.finished("exec dd if=/dev/urandom of=/dev/null bs=64M count=1", in_job=job.id).state == "oom"
    release()
    assert node.client.wait(job.id).state == "oom"


def test_a_plain_sigkill_is_no_oom(having):
    job = having("memory").finished("kill -9 $$", memory_bytes=32 << 20)
    assert (job.state, job.signal, job.usage.oom_kills) == ("failed", signal.SIGKILL, 0)


def test_page_cache_kills_nothing_and_io_is_counted(having):
    node = having("memory")
    big = f"/var/tmp/{node.top.name}"
    write = f"dd if=/dev/zero of={big} bs=1M count=64 conv=fsync status=none; echo written;"
    job, release = node.gated(f"rm {big}", before=write, memory_bytes=32 << 20)
    until(lambda: node.output(job.id))
    live = until(lambda: (usage := node.client.get_job(job.id).usage).cache_bytes > usage.memory_bytes and usage)
    release()
    ended = node.client.wait(job.id)
    assert ended.state == "succeeded" and ended.usage.write_bytes >= 64 << 20
    assert live.cache_bytes <= ended.usage.peak_memory_bytes <= 33 << 20


def test_swap_comes_on_top_of_memory(having):
    node = having("swap")
    if not host_has_swap():
        assert not IN_GUEST
        pytest.skip("this host has no swap")
    states = [node.finished(HOG.format(48), memory_bytes=32 << 20, swap_bytes=swap << 20).state for swap in (0, 4, 64)]
    assert states == ["oom", "oom", "succeeded"]


def test_cpus_caps_cpu_time(having):
    node = having("cpu")
    began = time.monotonic()
    job = node.finished("while :; do :; done", cpus=0.05, time_seconds=2)
    # An upper bound only, so a slow machine cannot fail it. The slack is for the launch and the first period.
    assert 0 < job.usage.cpu_seconds < 0.05 * (time.monotonic() - began) + 0.2


def test_cpuset_holds_against_the_job(having):
    node, cpu = having("cpuset"), max(os.sched_getaffinity(0))
    script = "taskset -p -c 0-63 $$ >/dev/null; grep Cpus_allowed_list /proc/self/status"
    assert node.cli("run", "--cpuset", str(cpu), "sh", "-c", script).stdout.split()[1] == str(cpu)
    assert "only the CPUs" in node.cli("submit", "--cpuset", "0,9999", "true", status=1).stderr


def test_max_pids_stops_forks(having):
    node = having("pids")
    job = node.finished("for i in 1 2 3 4 5; do sleep 600 & echo $i; done", max_pids=3)
    assert job.state == "failed" and node.output(job.id) == b"1\n2\n"


def test_denied_devices_cannot_be_opened(having, make_node):
    node = make_node(having("devices").backend)
    os.mknod(node.dir / "card", stat.S_IFCHR | 0o666, os.stat("/dev/full").st_rdev)
    node.configure('[jobs]\ndeny_devices = ["card"]')
    node.start()
    job, release = node.gated("head -c1 /dev/zero || exit 9; head -c1 /dev/full")
    node.configure()
    node.client.reconfigure()  # The filter outlives the daemon that attached it.
    release()
    assert node.client.wait(job.id).exit_code == 1 and b"not permitted" in node.output(job.id, stream="stderr")
    assert node.finished("head -c1 /dev/full").state == "succeeded"


def test_an_update_bites_and_survives_a_crash(having):
    node = having("memory")
    raised, release_raised = node.gated(HOG.format(48), memory_bytes=32 << 20)
    lowered, release_lowered = node.gated(HOG.format(48), memory_bytes=128 << 20)
    node.cli("update", raised.id, "--memory", "128M")
    node.cli("update", lowered.id, "--memory", "32M")
    assert "would kill it" in node.cli("update", lowered.id, "--memory", "1B", status=1).stderr
    node.kill_daemon()
    release_raised()
    release_lowered()
    assert [node.client.wait(job.id).state for job in (raised, lowered)] == ["succeeded", "oom"]
    assert node.status().free.memory_bytes == node.status().total.memory_bytes


def test_time_can_be_changed(shared):
    extended, cut = shared.running(time_seconds=600), shared.running()
    shared.cli("update", extended.id, "--time", "unlimited")
    shared.cli("update", cut.id, "--time", "10ms")
    assert shared.client.wait(cut.id).state == "timeout" and shared.client.get_job(extended.id).time_seconds is None


def test_defaults_and_maxima(having, make_node):
    node = make_node(having("memory").backend)
    node.configure('[jobs.defaults]\nmemory = "64M"\n[jobs.maxima]\nmemory = "128M"\ntime = "1h"')
    job = node.start().running()
    assert (job.limits.memory_bytes, job.limits.swap_bytes, job.time_seconds) == (64 << 20, 0, 3600)
    assert "jobs.maxima.memory, 128M" in node.cli("submit", "--memory", "1G", "true", status=1).stderr
    assert "jobs.maxima.time, 1h" in node.cli("update", job.id, "--time", "unlimited", status=1).stderr


def test_a_queued_job_never_starts_without_its_limit(having, make_node):
    node = make_node(having("pids").backend)
    node.configure("[queue]\nmax_running = 1")
    node.start().running()
    id = node.sh("true", max_pids=5)
    node.backend = "none"
    node.configure()
    node.client.reconfigure()
    assert "cannot enforce a pids limit" in node.client.wait(id).reason


def test_require_refuses_to_start_or_reconfigure(make_node):
    node = make_node("none")
    node.configure(cgroup='require = ["memory"]')
    for mode in ("--check", "--detach"):
        result = node.instard(mode)
        assert result.returncode == 1 and "cgroup.require names memory" in result.stderr
    until(lambda: not node.processes())
    node.configure()
    node.start().configure(cgroup='require = ["memory"]')
    assert "cgroup.require names memory" in node.cli("reconfigure", status=1).stderr


def test_defaults_under_which_no_job_could_run_roll_back(make_node):
    node = make_node("none").start()
    node.configure("[jobs.defaults]\nmax_pids = 10")
    assert "no job could run" in node.cli("reconfigure", status=1).stderr
    assert node.instard("--check").returncode == 1
