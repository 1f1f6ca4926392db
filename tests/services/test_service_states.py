"""What a service reads as, when it gives up, and what is not held against it."""

import contextlib
import json
import os
import signal
import socket
import sqlite3
import subprocess
import threading
import time

import pytest

from instarctl import services as command
from instard.frames import MAX_FDS, Frames
from instard.linux import raise_fd_limit
from tests.support.harness import ROOT, alive, until
from tests.support.services import SLEEP, deploy, lines, look, pids, service

FRAGILE = "echo x >>ran-$INSTAR_SERVICE_INDEX; test -e broken-$INSTAR_SERVICE_INDEX && exit 1; " + SLEEP
WORKS = {"command": ["sh", "-c", "test ! -e broken-$INSTAR_SERVICE_INDEX"]}


def states(node, name):
    return [instance.state for instance in look(node, name).instances]


def break_instance(node, index):
    node.write(f"broken-{index}", "")
    os.kill(pids(node, "a")[index], signal.SIGKILL)
    until(lambda: states(node, "a")[index] == "failed")
    return len(lines(node, f"ran-{index}"))


def test_a_failed_service_is_not_put_back_into_a_crash_loop_by_a_restart_or_a_start_that_fails(node):
    deploy(node, service("a", FRAGILE, max_restarts=1, ready=WORKS))
    runs = break_instance(node, 0)
    node.cli("start", "a", status=1)
    assert (look(node, "a").state, look(node, "a").reason) == ("stopped", "stopped by a start that failed")
    node.kill_daemon()
    node.roll_back()
    assert look(node, "a").state == "stopped" and len(lines(node, "ran-0")) == runs + 1
    (node.dir / "broken-0").unlink()
    node.cli("start", "a")
    runs = break_instance(node, 0)
    node.cli("restart", "a", status=1)
    assert look(node, "a").state == "failed" and len(lines(node, "ran-0")) == runs + 1


def test_a_start_that_fails_spares_the_instances_that_run(node):
    deploy(node, service("a", FRAGILE, max_restarts=1, ready=WORKS, instances=2))
    runs, well = break_instance(node, 1), pids(node, "a")[0]
    node.cli("start", "a", status=1)
    assert states(node, "a") == ["running", "failed"] and len(lines(node, "ran-1")) == runs + 1
    (node.dir / "broken-1").unlink()
    node.cli("start", "a")
    assert states(node, "a") == ["running", "running"] and pids(node, "a")[0] == well


def test_a_service_is_running_while_an_old_instance_drains(node):
    script = "trap 'until test -e drained; do sleep 0.05; done; exit' TERM; echo $$ >>up; while :; do sleep 0.05; done"
    deploy(node, service("a", script, overlap=True, grace="10m"))
    until(lambda: lines(node, "up"))
    caller = node.popen("restart", "a")
    until(lambda: states(node, "a") == ["stopping", "running"])
    assert look(node, "a").state == "running" and node.cli("services").stdout.split()[6:9] == ["a", "running", "1/1"]
    until(lambda: len(lines(node, "up")) == 2)
    stop = node.popen("stop", "a")
    until(lambda: look(node, "a").state == "stopping")
    node.write("drained", "")
    assert (caller.wait(), stop.wait()) == (0, 0)


@pytest.mark.long
def test_restart_window_decides_which_restarts_are_in_a_row(node):
    def crash(name):
        (pid,) = until(lambda: look(node, name).state == "running" and pids(node, name))
        os.kill(pid, signal.SIGKILL)
        until(lambda: pids(node, name) != [pid] and look(node, name).state in ("running", "failed"))

    keys = {"max_restarts": 2, "backoff": "10ms"}
    deploy(node, service("long", restart_window="1h", **keys), service("short", restart_window="0", **keys))
    for name in ("long", "short") * 2:
        crash(name)
    node.kill_daemon()
    node.client.reconfigure()
    assert [look(node, name).instances[0].recent_restarts for name in ("long", "short")] == [2, 0]
    assert node.cli("services").stdout.count("2 recent restarts") == 1
    assert "2 recent restarts" in node.cli("show", "long").stdout
    crash("long")
    crash("short")
    assert [look(node, name).state for name in ("long", "short")] == ["failed", "running"]


def test_the_time_up_comes_from_the_monotonic_clock(node, monkeypatch):
    before = time.monotonic()
    deploy(node, service("a"))
    reply = node.json("services")
    (shown,) = reply["services"]
    (instance,) = shown["instances"]
    assert before < instance["startedMonotonic"] < reply["nowMonotonic"] < time.monotonic()
    assert node.client.list_services() == node.client.list_services()  # Callers compare them to see a change.
    monkeypatch.setattr(time, "time", lambda: instance["startedAt"] + 7200)
    assert command._row(shown, instance["startedMonotonic"] + 120)[4] == "2m"
    del instance["startedMonotonic"], instance["recentRestarts"]  # As from an older daemon.
    assert command._row(shown, None)[4] == "2h"


def test_a_command_probe_has_the_umask_and_niceness_of_its_instance(node):
    probe = {"command": ["sh", "-c", "echo $(umask) $(nice) >probed"]}
    deploy(node, service("a", ready=probe, umask="027", nice=19))
    assert lines(node, "probed") == ["0027", "19"]


def test_a_probe_does_not_fail_because_the_keeper_was_killed_under_it(node):
    script = "echo $$ >>probes; while test -e hold; do sleep 0.02; done"
    health = {"command": ["sh", "-c", script], "interval": "20ms", "failures": 1, "timeout": "10m"}
    node.write("hold", "")
    deploy(node, service("a", health=health))
    before, (probe,) = pids(node, "a"), until(lambda: lines(node, "probes"))
    os.kill(node.status().keeper_pid, signal.SIGKILL)
    until(lambda: not alive(int(probe)))
    (node.dir / "hold").unlink()
    until(lambda: len(lines(node, "probes")) > 2)
    assert pids(node, "a") == before and "health checks" not in node.log()


@pytest.mark.long
def test_a_probe_does_not_fail_because_the_keeper_is_stopped(node):
    health = {"command": ["sh", "-c", "echo x >>probes"], "interval": "20ms", "failures": 1, "timeout": "1.9s"}
    deploy(node, service("a", health=health))
    before, keeper = pids(node, "a"), node.status().keeper_pid
    os.kill(keeper, signal.SIGSTOP)  # The daemon continues it after 2 s of silence, which is past the time-out.
    count = len(lines(node, "probes"))
    until(lambda: len(lines(node, "probes")) > count + 3)
    assert pids(node, "a") == before and "health checks" not in node.log()


@pytest.mark.long
def test_a_probe_does_not_fail_because_the_daemon_was_stalled(node):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = "http://{}:{}/".format(*server.getsockname())
        is_set_up = threading.Event()

        def answer():
            while not is_set_up.is_set():
                with server.accept()[0] as probe:
                    probe.recv(4096)
                    probe.sendall(b"HTTP/1.0 200 OK\r\n\r\n")

        (answering := threading.Thread(target=answer, daemon=True)).start()
        deploy(node, service("a", health={"http": url, "interval": "20ms", "failures": 1, "timeout": "2s"}))
        before, daemon = pids(node, "a"), node.status().pid
        is_set_up.set()
        answering.join()
        with server.accept()[0] as first:
            os.kill(daemon, signal.SIGSTOP)
            first.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        time.sleep(3)  # The stall is the input here.
        os.kill(daemon, signal.SIGCONT)
        until(lambda: "does not count" in node.log() or "health checks" in node.log())
        assert pids(node, "a") == before and "health checks" not in node.log()


def test_a_deploy_does_not_fail_because_no_daemon_was_there_to_probe_it(node):
    deploy(node, service("a", ready={"command": ["test", "!", "-e", "hold"]}, overlap=True))
    old = pids(node, "a")
    node.write("hold", "")
    with node.raw() as raw:
        raw.send("RestartServices", {"names": ["a"]})
        until(lambda: "probe failed" in (look(node, "a").reason or ""))
    node.cli("shutdown")
    node.front.wait()
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store, store:  # As if long after.
        id, body = store.execute("SELECT id, body FROM rolls WHERE open").fetchone()
        store.execute("UPDATE rolls SET body = ? WHERE id = ?", (json.dumps({**json.loads(body), "deadline": 1}), id))
    (node.dir / "hold").unlink()
    node.start()
    until(lambda: states(node, "a") == ["running"])
    assert pids(node, "a") != old


@pytest.mark.long
def test_an_address_that_comes_late_is_waited_for_and_a_mistyped_one_rolls_back(idle):
    if subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs `ip` and a network namespace")
    config = service("never", listen=["192.0.2.1:80"], restart="never")
    config += service("limited", listen=["192.0.2.1:81"], max_restarts=0) + service("path", listen=["./late/a.sock"])
    idle.configure(config)
    node = idle.start("unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$0"')
    until(lambda: node.cli("services").stdout.count("cannot listen on") == 3)
    for event in (node.client.reconfigure, node.roll_back, node.kill_daemon):
        event()
        assert [each.state for each in node.client.list_services()] == ["waiting"] * 3
    assert "192.0.2.1:80: Cannot assign requested address" in look(node, "never").reason
    subprocess.run(
        ["nsenter", "--net", "--target", str(node.front.pid), "ip", "addr", "add", "192.0.2.1/32", "dev", "lo"],
        check=True,
    )
    (node.dir / "late").mkdir()
    until(lambda: [each.state for each in node.client.list_services()] == ["running"] * 3)
    assert node.metric("instar_service_restarts_total") == 0
    assert "cannot listen on 192.0.2.9:80" in deploy(node, config.replace(".1:80", ".9:80"), status=1)


@pytest.mark.parametrize("count", [MAX_FDS, MAX_FDS + 1, 3 * MAX_FDS])
def test_a_frame_carries_any_number_of_descriptors(count):
    raise_fd_limit()
    sender, receiver = map(Frames, socket.socketpair())
    fds = [os.eventfd(number + 1) for number in range(count + 1)]
    sender.queue(b"0")
    sender.queue(b"1", fds[:count])
    sender.queue(b"2", fds[count:])
    frames = []
    while len(frames) < 3:
        sender.flush()
        frames += receiver.receive()
    received = receiver.take_fds(count + 1)
    assert list(map(json.loads, frames)) == [0, 1, 2]
    assert list(map(os.eventfd_read, received)) == list(range(1, count + 2))
    for fd in received:
        os.close(fd)
    sender.close()
    receiver.close()


def many(prefix, **keys):
    return service("a", listen=[f"./{prefix}{number}.sock" for number in range(130)], **keys)


@pytest.mark.long
def test_replacing_130_sockets_rolls_back_like_any_other_change(node):
    deploy(node, many("old"))
    status, before = node.status(), pids(node, "a")
    node.configure(many("new", ready="notify"))
    caller = node.popen("reconfigure")
    until(lambda: len(list(filter(None, pids(node, "a")))) == 2)
    os.kill(node.status().pid, signal.SIGKILL)
    assert caller.wait() == 1
    assert node.finished("true").state == "succeeded" and pids(node, "a") == before
    assert (node.status().keeper_pid, node.status().pid) == (status.keeper_pid, status.pid)
    until(lambda: not list(node.dir.glob("new*.sock")))
    deploy(node, many("new"))
    assert len(list(node.dir.glob("new*.sock"))) == 130


@pytest.mark.long
def test_the_first_releases_keeper_is_not_given_more_sockets_than_it_can_send(idle, tmp_path):
    archive = subprocess.run(["git", "archive", "b434bb6"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    (old := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)

    def install(tree):
        (tmp_path / "link").symlink_to(tree)
        (tmp_path / "link").replace(tmp_path / "current")

    install(old)
    idle.env["PYTHONPATH"] = f"{tmp_path}/current/protocol:{tmp_path}/current/supervisor"
    node = idle.start()
    deploy(node, many("old"))
    keeper, before = node.status().keeper_pid, pids(node, "a")
    install(ROOT)
    assert "upgrade in one reconfigure" in deploy(node, many("new"), status=1)
    assert not list(node.dir.glob("new*.sock"))
    deploy(node, many("old"))
    install(old)
    node.configure(many("new", ready="notify"))
    caller = node.popen("reconfigure")
    until(lambda: len(list(filter(None, pids(node, "a")))) == 2)
    install(ROOT)
    os.kill(node.status().pid, signal.SIGKILL)
    assert caller.wait() == 1 and node.finished("true").state == "succeeded"
    assert (node.status().keeper_pid, pids(node, "a")) == (keeper, before)


def test_a_reconfigure_gets_a_service_before_the_restarts_that_wait_for_it(node):
    def release(version):
        return service("a", f"echo {version} >>ran; until test -e go; do sleep 0.02; done", ready="exit")

    go = node.write("go", "")
    deploy(node, release("old"))
    go.unlink()
    with node.sent_together(*[("RestartServices", {"names": ["a"]})] * 2) as restarts:
        until(lambda: lines(node, "ran") == ["old", "old"])
        node.configure(release("new"))
        before, reconfigure = node.status().pid, node.popen("reconfigure")
        until(lambda: node.status().pid != before)
        node.write("go", "")
        assert reconfigure.wait() == 0 and all("error" not in each.receive() for each in restarts)
    assert lines(node, "ran") == ["old", "old", "new", "new"]
