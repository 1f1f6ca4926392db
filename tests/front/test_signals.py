"""Signals to instard, the daemon and the keeper: stopping, reopening the logs, and the host's shutdown."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from instard.cgroups.site import site_of
from tests.support.harness import PATIENCE, Node, alive, until

UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc"]
MEANINGLESS = {
    **{name: getattr(signal, name) for name in ("SIGALRM", "SIGVTALRM", "SIGPROF", "SIGIO", "SIGXCPU", "SIGSYS")},
    "SIGRTMIN": signal.SIGRTMIN,
    "SIGRTMIN+20": signal.SIGRTMIN + 20,
}


def pids(node):
    status = node.status()
    return {"front": status.front_pid, "daemon": status.pid, "keeper": status.keeper_pid}


@pytest.fixture(scope="module")
def detached(daemons):
    node = Node()
    assert node.instard("--detach").returncode == 0
    yield node
    node.close()


def rotate(node):
    for name in ("instard.log", "keeper/keeper.log"):
        (node.dir / "state" / name).rename(node.dir / "state" / f"{name}.1")


def has_reopened(node):
    for role, pid in pids(node).items():
        path = (node.dir / "state").resolve() / ("keeper/keeper.log" if role == "keeper" else "instard.log")
        if {os.readlink(f"/proc/{pid}/fd/{fd}") for fd in (1, 2)} != {str(path)}:
            return False
    return True


@pytest.mark.parametrize("role", ["front", "daemon"])
@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_reopens_the_logs_of_all_three(detached, role, signum):
    before = pids(detached)
    rotate(detached)
    os.kill(before[role], signum)
    until(lambda: has_reopened(detached))
    assert pids(detached) == before and (detached.dir / "state/instard.log").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("event", ["reconfigure", "roll_back", "kill_daemon"])
def test_a_new_daemon_reopens_the_logs_and_takes_the_next_signal(detached, event):
    rotate(detached)
    (detached.client.reconfigure if event == "reconfigure" else getattr(detached, event))()
    until(lambda: has_reopened(detached))
    rotate(detached)
    os.kill(pids(detached)["front"], signal.SIGUSR1)
    until(lambda: has_reopened(detached))


def test_a_truncated_log_gets_no_hole_and_one_that_cannot_be_reopened_goes_on(detached):
    log, front = detached.dir / "state/instard.log", pids(detached)["front"]
    for _ in range(2):
        os.truncate(log, 0)
        os.kill(front, signal.SIGALRM)
        assert "\0" not in until(log.read_text)
    old = log.rename(log.with_name("old.log"))
    log.mkdir()
    os.kill(front, signal.SIGUSR1)
    until(lambda: set(re.findall(r"(\w+)\[\d+\]: cannot reopen", old.read_text())) == {"front", "daemon"})
    log.rmdir()
    os.kill(front, signal.SIGUSR1)
    until(lambda: has_reopened(detached))


def test_other_signals_are_logged_and_ignored_but_not_by_jobs(detached):
    before = pids(detached)
    for role, pid in before.items():
        for name, signum in MEANINGLESS.items():
            os.kill(pid, signum)
            until(lambda: f"{role}[{pid}]: ignoring {name}\n" in detached.log())  # noqa: B023
    for signum in (signal.SIGQUIT, signal.SIGPWR, signal.SIGUSR1, signal.SIGUSR2, signal.SIGRTMIN + 3):
        os.kill(before["keeper"], signum)
    masks = detached.output(detached.client.submit(["grep", "^Sig[BI]", "/proc/self/status"]), follow=True)
    assert masks.split()[1::2] == [b"0" * 16] * 2 and pids(detached) == before


def test_a_fault_of_the_keeper_leaves_its_stack(detached):
    keeper = pids(detached)["keeper"]
    os.kill(keeper, signal.SIGABRT)
    until(lambda: pids(detached)["keeper"] not in (None, keeper))
    assert "Fatal Python error: Aborted" in detached.log()


@pytest.mark.parametrize(
    ("role", "signum"), [("front", signal.SIGQUIT), ("front", signal.SIGRTMIN + 4), ("daemon", signal.SIGPWR)]
)
def test_the_kin_of_sigterm_stop_it_and_leave_jobs_running(node, role, signum):
    job = node.running()
    os.kill(pids(node)[role], signum)
    assert node.front.wait(PATIENCE) == 0 and alive(job.pid) and "stopped; 1 jobs run on" in node.log()


def test_as_pid_1_the_signal_of_podman_stop_ends_jobs_gracefully(idle):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a pid namespace")
    node = idle.start(*UNSHARE)
    job = node.running("trap 'echo saved >saved; exit 0' TERM; echo up; sleep 600 & wait")
    until(lambda: node.output(job.id))
    os.kill(dict(node.processes())["instard"], signal.SIGRTMIN + 3)
    assert node.front.wait(PATIENCE) == 0 and (node.dir / "saved").exists()
    assert "stopping on SIGRTMIN+3" in node.log()


def is_frozen(pid):
    cgroups = site_of(pid, "", []).cgroups
    files = [Path(cgroups.get("freezer", "/"), "freezer.state"), Path(cgroups.get("v2", "/"), "cgroup.freeze")]
    return any(path.exists() and path.read_text() in ("FROZEN\n", "1\n") for path in files)


@pytest.mark.parametrize("new_keeper", [False, True])
def test_a_shutdown_of_the_host_thaws_jobs_but_a_sigterm_to_the_keeper_does_not(node, new_keeper):
    if node.backend == "none":
        pytest.skip("the none backend has no freezer")
    script = "trap 'echo saved >{}; exit 0' TERM; echo up; sleep 600 & wait"
    first, second = (node.running(script.format(name)) for name in ("first", "second"))
    for job in (first, second):
        until(lambda: node.output(job.id))  # noqa: B023
        node.client.suspend(job.id)
    keeper = pids(node)["keeper"]
    if new_keeper:
        os.kill(keeper, signal.SIGKILL)
        until(lambda: pids(node)["keeper"] not in (None, keeper))
        keeper = pids(node)["keeper"]
    node.client.shutdown()
    node.front.wait(PATIENCE)
    os.kill(keeper, signal.SIGTERM)
    os.kill(first.pid, signal.SIGTERM)
    until(lambda: not alive(first.pid))
    assert (node.dir / "first").exists()
    assert is_frozen(second.pid)
