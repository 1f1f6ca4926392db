"""Guarantees 1 to 3 when a reconfigure succeeds."""

import base64
import concurrent.futures
import contextlib
import ctypes
import fcntl
import http.client
import itertools
import json
import os
import signal
import socket
import threading
from pathlib import Path

import pytest

from instar.errors import CallError
from instard import linux
from tests.support.harness import PATIENCE, alive, free_port, total, until

RECONFIGURES = 100
SYS_PIDFD_GETFD = 438


def vitals(node):
    status = node.status()
    proc = Path(f"/proc/{status.pid}")
    fields = dict(line.split(":\t") for line in (proc / "status").read_text().splitlines() if ":\t" in line)
    kinds = {}
    for name, pid in (("daemon", status.pid), ("front", status.front_pid), ("keeper", status.keeper_pid)):
        kinds[f"{name} fds"] = len(os.listdir(f"/proc/{pid}/fd"))
        kinds[f"{name} pages"] = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return {
        **kinds,
        "threads": int(fields["Threads"]),
        "environment": (proc / "environ").read_bytes(),
        "arguments": sorted(json.loads((proc / "cmdline").read_bytes().split(b"\0")[-2])),
        "cgroup": (proc / "cgroup").read_text(),
        "processes": [name for name, _ in node.processes()],
    }


def root_handle(status):
    """A duplicate of the daemon's own open file for its cgroup root."""
    folder = Path(f"/proc/{status.pid}/fd")
    (fd,) = [int(link.name) for link in folder.iterdir() if os.path.realpath(link) == status.cgroup.root]
    pidfd = linux.open_pidfd(status.pid)
    try:
        return ctypes.CDLL(None).syscall(SYS_PIDFD_GETFD, pidfd, fd, 0)
    finally:
        os.close(pidfd)


@pytest.mark.long
def test_a_hundred_reconfigures_go_unnoticed(idle):
    port = free_port()

    def configure(number):
        plugin = idle.plugin(f"p{number}", "def setup(context): context.on_event(lambda event: None)")
        idle.configure(f'[metrics]\nlisten = "127.0.0.1:{port}"\n{plugin}')

    configure(0)
    node = idle.start()
    first = node.running("setsid sleep 600 & exec sleep 600" if node.backend != "none" else "exec sleep 600")
    talker = node.running("i=0; while [ ! -e hush ]; do echo $i; i=$((i+1)); sleep 0.02; done; echo end")
    enders = [node.gated(f"exit {code}") for code in range(1, 11)]
    if node.backend != "none":
        # Status flags belong to the open file, so this mark follows the handle and no reopened path.
        marked = root_handle(node.status())
        fcntl.fcntl(marked, fcntl.F_SETFL, os.O_APPEND)
        os.close(marked)
    done = threading.Event()

    def kept_open():
        with node.raw() as raw:
            generations = [raw.call("Status")["generation"] for _ in iter(lambda: done.wait(0.002), True)]
        assert generations == sorted(generations)
        return len(generations)

    def new_connections():
        ids = []
        while not done.wait(0.05):
            with node.raw() as raw:  # No retry key, so a call that ran twice would show as a second job.
                ids.append(raw.call("Submit", command=["true"], name="once")["id"])
        return ids

    def scrape():
        kept, seen = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE), []
        kept.connect()
        kept.auto_open = False
        while not done.wait(0.05):
            for connection in (kept, fresh := http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)):
                connection.request("GET", "/metrics")
                seen.append(total(connection.getresponse().read().decode(), "instar_rpc_calls_total"))
            fresh.close()
        assert seen == sorted(seen)
        return len(seen)

    def follow_events():
        with node.raw() as raw:
            raw.send("Events", {"cursor": 0}, more=True)
            for expected in itertools.count(1):
                event = raw.receive()["parameters"]
                assert event["cursor"] == expected
                if event["job"] and event["job"]["name"] == "last":
                    return expected

    def follow_logs():
        with node.raw() as raw:
            raw.send("Logs", {"id": talker.id, "follow": True}, more=True)
            data, reply = b"", {"continues": True}
            while reply.get("continues"):
                data += base64.b64decode((reply := raw.receive())["parameters"]["data"])
        *numbers, end = data.split()
        assert ([int(number) for number in numbers], end) == (list(range(len(numbers))), b"end")
        return len(numbers)

    def reconfigure(number, caller):
        configure(number)
        if number % 2:
            assert caller.call("Reconfigure")["generation"] == number + 1
        else:
            os.kill(node.front.pid, signal.SIGHUP)
            until(lambda: caller.call("Status")["generation"] == number + 1)
        assert caller.call("Status")["plugins"] == [f"p{number}"]

    with node.raw() as caller, concurrent.futures.ThreadPoolExecutor(5) as pool:
        reconfigure(1, caller)
        before = vitals(node)
        watchers = [pool.submit(f) for f in (kept_open, new_connections, scrape, follow_events, follow_logs)]
        try:
            for number in range(2, RECONFIGURES + 1):
                if number % 10 == 0:
                    threading.Timer(number / 250, enders[number // 10 - 1][1]).start()
                reconfigure(number, caller)
        finally:
            done.set()
            node.write("hush", "")
            node.sh("true", name="last")
        calls, submitted, scrapes, events, lines = (watcher.result() for watcher in watchers)
        assert min(calls, len(submitted), scrapes, events, lines) > RECONFIGURES

        assert [node.client.wait(job.id).exit_code for job, _ in enders] == list(range(1, 11))
        assert {node.client.wait(id).state for id in submitted} == {"succeeded"}
        listed = json.loads(node.cli("ps", "--all", "--json").stdout)["jobs"]
        assert [job["id"] for job in listed if job["name"] == "once"] == submitted
        for trigger in ("rpc", "sighup"):
            assert node.metric("instar_handoffs_total", result="success", trigger=trigger) == RECONFIGURES / 2
        assert node.metric("instar_handoffs_total", result="rolled_back") == 0
        assert node.metric("instar_handoff_pause_seconds_count") == RECONFIGURES

        before["keeper fds"] -= 22  # Eleven jobs have ended, and the keeper has closed their FIFOs.
        flat = {name: pytest.approx(value, rel=0.15) if "pages" in name else value for name, value in before.items()}
        with contextlib.suppress(AssertionError):  # The last connections are still closing.
            until(lambda: vitals(node) == flat)
        assert vitals(node) == flat

    assert node.client.get_job(first.id).pid == first.pid and alive(first.pid)
    members = [process.pid for process in node.client.list_processes(first.id)]
    if node.backend != "none":
        handle = root_handle(node.status())
        assert fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_APPEND and len(members) == 2
        os.close(handle)
    node.client.cancel(first.id)
    assert node.client.wait(first.id).state == "cancelled"
    assert not any(map(alive, members))


def test_every_kind_of_connection_state_crosses(node):
    job, release = node.gated()
    big = node.finished("head -c 3000000 /dev/zero")
    with node.raw() as half_sent, node.raw() as waiting, node.raw() as slow, node.raw() as half_closed:
        half_sent.sock.sendall(b'{"method":"io.ins')
        waiting.send("Wait", {"id": job.id})
        waiting.send("Status")
        slow.send("Logs", {"id": big.id}, more=True)
        half_closed.send("Wait", {"id": job.id})
        half_closed.sock.shutdown(socket.SHUT_WR)
        node.client.reconfigure()
        half_sent.sock.sendall(b'tar.Status"}\0')
        assert half_sent.receive()["parameters"]["generation"] == 2
        release()
        assert waiting.receive()["parameters"]["job"]["exitCode"] == 7
        assert waiting.receive()["parameters"]["generation"] == 2
        assert half_closed.receive()["parameters"]["job"]["exitCode"] == 7
        chunks = iter(lambda: base64.b64decode(slow.receive()["parameters"]["data"]), b"")
        assert b"".join(chunks) == bytes(3000000)


def test_more_connections_than_one_message_carries(node):
    connections = [node.raw() for _ in range(600)]
    connections[-1].call("Status")
    node.client.reconfigure()
    for raw in connections:
        with raw:
            assert raw.call("Status")["generation"] == 2


def test_requests_during_a_run_are_merged_into_one_more(node):
    gate = "import os, time\nopen(%r, 'w').close()\nwhile not os.path.exists(%r): time.sleep(0.01)\nsetup = id"
    node.configure(node.plugin("slow", gate % (f"{node.dir}/loading", f"{node.dir}/go")))
    with node.raw() as first, node.raw() as second, node.raw() as third:
        first.send("Reconfigure")
        until((node.dir / "loading").exists)
        node.configure("[queue]\nmax_running = 5")
        second.send("Reconfigure")
        third.send("Reconfigure")
        for _ in range(3):
            os.kill(node.front.pid, signal.SIGHUP)
        node.write("go", "")
        assert [raw.receive()["parameters"]["generation"] for raw in (first, second, third)] == [2, 3, 3]
    assert node.status().plugins == []
    assert node.client.reconfigure(if_changed=True).generation == 3


def test_deadlines_and_grace_carry_over(node):
    timed = node.running(time_seconds=2)
    stubborn = node.running("trap 'echo term' TERM; echo up; while :; do sleep 0.05; done")
    until(lambda: node.output(stubborn.id))
    node.client.cancel(stubborn.id, grace_seconds=2)
    node.client.reconfigure()
    assert node.client.wait(timed.id).state == "timeout"
    ended = node.client.wait(stubborn.id)
    assert (ended.state, ended.signal, node.output(ended.id)) == ("cancelled", 9, b"up\nterm\n")


def test_dry_run_if_changed_to_and_history(node):
    plugin = node.plugin("hook", "def setup(context): pass", '{ url = "https://u:hunter2@x", retries = 3 }')
    node.configure("[queue]\nmax_running = 7\n" + plugin)
    pid = node.status().pid
    said = node.cli("reconfigure", "--dry-run").stdout
    assert "+ queue.max_running = 7" in said and "options.url = ***" in said and "retries = 3" in said
    assert (node.status().pid, node.status().plugins, len(node.client.history())) == (pid, [], 1)
    assert "generation 2 is applied" in node.cli("reload", "--if-changed").stdout
    assert "nothing has changed" in node.cli("reconfigure", "--if-changed").stdout

    node.write("hook.py", "def setup(context): pass  # edited")
    assert [change.key for change in node.client.reconfigure(if_changed=True).changes] == ["plugins.hook.code"]
    node.configure()
    assert "- queue.max_running = 7" in node.cli("reconfigure").stdout
    (node.dir / "hook.py").unlink()
    assert "generation 5" in node.cli("reconfigure", "--to", "2").stdout
    assert node.status().plugins == ["hook"]
    assert "no config is stored for generation 9" in node.cli("reconfigure", "--to", "9", status=1).stderr

    assert [attempt.generation for attempt in node.client.history()] == [1, 2, 3, 4, 5]
    shown = node.cli("history").stdout + node.cli("history", "--json").stdout + node.log()
    assert "rpc by" in shown and "hunter2" not in shown


def test_a_retry_key_returns_the_same_verdict(node):
    assert [node.client.reconfigure(key="deploy").generation for _ in range(2)] == [2, 2]


def test_a_caller_that_hangs_up_still_gets_its_reconfigure(node):
    with node.raw() as raw:
        raw.send("Reconfigure", oneway=True)
    until(lambda: node.status().generation == 2)


def test_a_dropped_listener_serves_until_the_verdict(idle):
    old, new = free_port(), free_port()
    idle.configure(f'[metrics]\nlisten = "127.0.0.1:{old}"')
    node = idle.start()
    pid = node.status().pid
    node.configure(f'[metrics]\nlisten = "127.0.0.1:{new}"')

    def scrape(port):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/metrics", headers={"Connection": "close"})
        return total(connection.getresponse().read().decode(), "instar_generation")

    with node.raw() as caller:
        caller.send("Reconfigure", {"probationSeconds": 3})
        until(lambda: node.status().pid != pid)
        assert scrape(old) and scrape(new)
        caller.receive()
    assert scrape(new) == 2
    with pytest.raises(ConnectionRefusedError):
        scrape(old)


@pytest.mark.parametrize("phase", ["load", "probation"])
@pytest.mark.parametrize("how", ["sigterm", "shutdown"])
def test_a_stop_is_honoured_in_mid_handoff(node, phase, how):
    job, pid = node.running(), node.status().pid
    if phase == "load":
        node.configure(node.plugin("hang", f"import time\nopen('{node.dir}/loading', 'w').close()\ntime.sleep(600)"))
    caller = node.popen("reconfigure", "--probation", "10m")
    until((node.dir / "loading").exists if phase == "load" else lambda: node.status().pid != pid)
    node.front.terminate() if how == "sigterm" else node.cli("shutdown")
    assert node.front.wait(PATIENCE) == 0
    assert "told to stop" in caller.communicate()[1] and caller.returncode == 1
    assert [name for name, _ in node.processes()] == ["instar-keeper"] and alive(job.pid)
    assert "1 jobs run on" in node.log() and not node.socket.exists()


def test_a_flipped_config_link_is_followed(idle):
    for name, value in (("a", 1), ("b", 2)):
        idle.write(f"{name}/site.toml", f"[queue]\nmax_running = {value}")
    (idle.dir / "current").symlink_to("a")
    idle.configure('include = ["current/site.toml"]')
    node = idle.start()
    (node.dir / "current").unlink()
    (node.dir / "current").symlink_to("b")
    assert [(change.old, change.new) for change in node.client.reconfigure().changes] == [("1", "2")]
    (node.dir / "current").unlink()
    with pytest.raises(CallError, match="cannot read"):
        node.client.reconfigure()
