"""A running release hands everything over to this tree and takes it back. Each one's clients work with the other."""

import base64
import contextlib
import os
import socket
import sqlite3
import subprocess
import sys

import pytest

from tests.support.harness import PATIENCE, alive, free_port, hook, until
from tests.support.installs import check_out, copy_source
from tests.support.load import Load
from tests.support.services import deploy, look, service
from tests.support.site import Site
from tests.support.upgrades import FAILS_WHEN_TOLD, GPU, NEW, installed, once, point

pytestmark = pytest.mark.long

ANSWER = """
import socket
listener = socket.socket(fileno=3)
listener.setblocking(True)
while True:
    with listener.accept()[0] as connection:
        connection.send(b"hi")
"""


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
@pytest.mark.parametrize("path", [os.defpath, "/no/git/here"])
def test_without_history_it_is_skipped_but_never_in_ci(tmp_path, monkeypatch, ci, outcome, path):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", path)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="needs commit 0000000") as raised:
        check_out("0" * 40, tmp_path, repository=tmp_path)
    assert raised.type is outcome.Exception


def with_library_of(environment, node, program):
    command = [environment / "bin/python", "-c", f"from instar.client import Client\nclient = Client()\n{program}"]
    return subprocess.check_output(command, env=node.env, cwd="/", text=True, timeout=PATIENCE).strip()


@once
def test_an_earlier_commit_hands_over_to_this_tree_and_back(make_node, tmp_path, old, new):
    point(current := tmp_path / "current", old)
    node, port = make_node(bin=current / "bin"), free_port()
    node.write("answer.py", ANSWER)
    web = f'[services.web]\ncommand = ["{sys.executable}", "-IS", "{node.dir}/answer.py"]\n'
    web += f'listen = ["127.0.0.1:{port}"]\nsettle = "0"\n'
    node.configure(GPU + web + hook(node, "preresume", "until test -e $0.go; do sleep 0.02; done"))
    client, earlier = node.start().client, node.status().version
    done, frozen = node.finished("echo kept; exit 3"), node.running()
    job, release = node.gated("echo after; exit 7", before="echo before;", gpus=1)
    queued = node.sh("true", array="0-2", after_any=[job.id])
    wants_gpu = node.sh("echo mine", gpus=1)
    array = node.sh(
        f"echo $INSTAR_ARRAY_INDEX >>ran; until test -e {node.dir}/preresume.go; do sleep 0.1; done", array="0-2%1"
    )
    step = node.running(in_job=job.id)
    fed = node.running("cat", stdin=True)
    shell = node.running(
        "stty -echo; echo on; read a; read b; read c; echo $a$b$c; stty size", terminal={"rows": 24, "columns": 80}
    )
    until(lambda: b"on" in node.output(shell.id))
    by_library = 'print(client.submit(["true"], key="library", cwd="/"))'
    by_command = ("submit", "--key", "command", "true")
    keyed = with_library_of(old, node, by_library), node.cli(*by_command).stdout
    client.suspend(frozen.id)

    def assert_nothing_changed(version, instance):
        assert (node.status().version, node.status().keeper_version) == (version, version)
        assert all(alive(each.pid) for each in (job, step, shell)) and client.get_job("web:0").pid == instance
        assert (client.get_job(done.id).exit_code, node.output(done.id)) == (3, b"kept\n")
        assert (client.get_job(job.id).gpu_devices, client.get_job(wants_gpu).state) == (["/dev/full"], "queued")
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
            assert connection.recv(2) == b"hi"

    with node.raw() as logs, node.raw() as waiting, node.raw() as events, node.raw() as resuming:
        logs.send("Logs", {"id": job.id, "follow": True}, more=True)
        waiting.send("Wait", {"id": job.id})
        events.send("Events", {"cursor": 0}, more=True)
        resuming.send("Resume", {"id": frozen.id})
        serving, later = earlier, []
        for offset, (environment, version) in enumerate(((new, NEW), (old, earlier), (new, NEW))):
            instance = until(lambda: client.get_job("web:0").pid)
            point(current, environment)
            if offset < 2:  # Each of the two serves in probation, and gives everything back to the other.
                node.roll_back()
                assert_nothing_changed(serving, instance)
            client.reconfigure()
            assert_nothing_changed(serving := version, instance)
            # A retry is the same request, whichever release's client sends it.
            assert (with_library_of(old, node, by_library), node.cli(*by_command).stdout) == keyed
            assert client.submit(["true"], key="library", cwd="/") == keyed[0]
            later.append(node.sh(f"echo {offset}", after_any=[job.id], key=f"later-{offset}"))
            for number, id in enumerate(later):
                assert node.sh(f"echo {number}", after_any=[job.id], key=f"later-{number}") == id
            client.restart_services("web")
            client.input(fed.id, b"x", offset=offset, close=offset == 2)
            client.input(shell.id, b"y\n", offset=2 * offset)
        release()
        node.write("preresume.go", "")
        output = b""
        while (reply := logs.receive()).get("continues"):
            output += base64.b64decode(reply["parameters"]["data"])
        assert output == b"before\nafter\n" and waiting.receive()["parameters"]["job"]["exitCode"] == 7
        assert resuming.receive()["parameters"]["job"]["state"] == "running"
        assert client.wait(queued).state == "succeeded" and node.output(fed.id, follow=True) == b"xxx"
        assert node.output(shell.id, follow=True) == b"on\r\nyyy\r\n24 80\r\n"
        assert node.output(wants_gpu, follow=True) == b"mine\n" and client.wait(step.id).state == "cancelled"
        assert client.wait(array).state == "succeeded" and (node.dir / "ran").read_text() == "0\n1\n2\n"
        assert [node.output(id, follow=True) for id in later] == [b"0\n", b"1\n", b"2\n"]
        last = node.status().cursor
        assert [events.receive()["parameters"]["cursor"] for _ in range(last)] == list(range(1, last + 1))
    node.kill_daemon()  # The earlier front starts this tree's daemon.
    node.assert_healthy()


@once
def test_handoffs_and_rollbacks_both_ways_go_unnoticed_under_load(make_node, tmp_path, old, new):
    point(current := tmp_path / "current", old)
    node, port = make_node("auto", bin=current / "bin"), free_port()  # The backend that can book CPUs and memory.
    load = Load(node, port)
    command = [sys.executable, "-IS", str(node.write("answer.py", ANSWER))]
    config = load.config + service("web", command=command, listen=[f"127.0.0.1:{port}"])
    node.configure(config)
    earlier = node.start().status().version
    node.client.start_services("web")
    instance = node.client.get_job("web:0")

    def serve_in_probation_and_roll_back(version):
        before = node.status().version
        node.configure(config + node.plugin("doomed", FAILS_WHEN_TOLD))
        with load.work_across():
            reconfigure = node.popen("reconfigure", "--probation", "10m")
            until(lambda: reconfigure.poll() is not None or node.status().version == version, "the probation")
            assert reconfigure.returncode is None, reconfigure.communicate()
        with load.work_across():
            load.await_a_round()
            assert node.status().version == version
            order = node.write("fail", "")
            _, errors = reconfigure.communicate(timeout=PATIENCE)
            assert reconfigure.returncode == 1 and "ZeroDivisionError" in errors, errors
            assert node.status().version == before
        order.unlink()
        node.configure(config)

    with load:
        load.await_a_round()
        for environment, version in ((new, NEW), (old, earlier)) * 2 + ((new, NEW),):
            point(current, environment)
            serve_in_probation_and_roll_back(version)
            load.await_a_round()
            with load.work_across():
                node.client.reconfigure()
                assert (node.status().version, node.status().keeper_version) == (version, version)
            load.await_a_round()
        load.finish_and_check(instance.id)
    assert node.client.get_job("web:0").pid == instance.pid
    node.assert_healthy()


EVERY_REPLY = """
id = client.submit(["sh", "-c", "echo hi; exec sleep 600"])
assert next(client.logs(id, follow=True)).data == b"hi\\n"
assert client.suspend(id).job.state == "suspended" and client.resume(id).state == "running"
assert client.list_processes(id) and client.update(id, time_seconds=500).id == id
client.cancel(id)
assert client.wait(id).state == "cancelled" and id in [job.id for job in client.list_jobs(all=True).jobs]
assert client.restart_services("web")[0].name == client.list_services()[0].name == "web"
assert client.doctor() and client.history() and client.get_usage() and next(client.events(0)).cursor == 1
print(client.status().version)
"""


@once
@pytest.mark.parametrize("daemon", ["old", "new"])
def test_the_clients_of_one_work_with_the_daemon_of_the_other(make_node, old, new, daemon):
    serves, asks = (old, new) if daemon == "old" else (new, old)
    node = make_node(bin=serves / "bin")
    node.configure('[services.web]\ncommand = ["sh", "-c", "echo up; exec sleep 600"]\nsettle = "0"\n')
    node.start().bin = asks / "bin"
    assert with_library_of(asks, node, EVERY_REPLY) == node.status().version
    ran = node.cli("run", "sh", "-c", "cat; echo err >&2; exit 7", input="in\n", status=7)
    assert (ran.stdout, ran.stderr) == ("in\n", "err\n")
    assert "/dev/pts/" in node.cli("run", "--pty", "tty").stdout
    array = node.cli("submit", "--array", "0-2%1", "--output", "o%a", "sleep", "600").stdout.strip()
    until(lambda: node.client.get_job(f"{array}_0").state == "running")
    for words, expected in (
        (["ps", "--all"], "sleep"),
        (["ps", "--state", "running"], "sleep"),
        (["show", array], "sleep"),
        (["show", ran_id := node.finished("exit 3").id], "failed"),
        (["services"], "web"),
        (["show", "web"], "web"),
        (["logs", "web"], "up"),
        (["status"], str(node.status().pid)),
        (["usage"], "CPU"),
        (["reconfigure"], "generation 2"),
        (["history"], "rpc"),
    ):
        assert expected in node.cli(*words).stdout, words
    node.cli("wait", ran_id, status=3)
    node.cli("restart", "web")
    node.cli("cancel", array)
    assert node.client.wait(array).state == "cancelled"


@once
def test_a_release_that_lacks_rlimits_never_gets_a_job_that_chose_some(make_node, tmp_path, old, new):
    point(current := tmp_path / "current", old)
    node = make_node(bin=current / "bin").start()
    point(current, new)
    node.configure('[services.a]\ncommand = ["sleep", "600"]\nrlimits = { nofile = 99 }')
    assert "upgrade in one reconfigure" in node.cli("reconfigure", status=1).stderr

    def submit_in_probation(raw, verdict):
        (node.dir / "verdict").unlink(missing_ok=True)
        judge = f"until test -s {node.dir}/verdict; do sleep 0.02; done; exit $(cat {node.dir}/verdict)"
        node.configure(f'[services.judge]\ncommand = ["sh", "-c", "{judge}"]\nready = "exit"')
        reconfigure = node.popen("reconfigure")
        until(lambda: raw.call("Status")["version"] == NEW)
        raw.send("Submit", {"command": ["sh", "-c", "ulimit -n"], "rlimits": {"nofile": "99"}})
        assert node.finished("true").state == "succeeded"
        node.write("verdict", str(verdict))
        assert reconfigure.wait(PATIENCE) == verdict
        return raw.receive()

    with node.raw() as raw:
        assert submit_in_probation(raw, 1)["parameters"]["parameter"] == "rlimits"
        assert node.output(submit_in_probation(raw, 0)["parameters"]["id"], follow=True) == b"99\n"

    node.client.drain()
    queued = node.sh("ulimit -n", rlimits={"nofile": 98})
    point(current, old)
    assert "much newer instar" in node.cli("reconfigure", status=1).stderr
    node.client.undrain()
    assert node.output(queued, follow=True) == b"98\n"
    slow = "import time\ndef setup(context):\n (context.config_dir / 'loading').touch()\n"
    slow += " while not (context.config_dir / 'go').exists(): time.sleep(0.01)"
    node.configure(node.plugin("slow", slow))
    reconfigure = node.popen("reconfigure")
    until((node.dir / "loading").exists)
    with node.raw() as raw:
        raw.send("Submit", {"command": ["true"], "rlimits": {"nofile": "99"}})
        assert node.finished("true").state == "succeeded"
        node.write("go", "")
        assert raw.receive()["parameters"]["parameter"] == "rlimits"
    assert reconfigure.wait(PATIENCE) == 0 and node.status().version != NEW


@once
def test_an_old_front_is_named_and_works_on_even_after_its_socket_was_deleted(make_node, tmp_path, old, new):
    point(current := tmp_path / "current", old)
    node = make_node(bin=current / "bin").start()
    point(current, new)
    node.client.reconfigure()
    assert node.status().front_is_old and "it is old" in node.cli("status").stdout
    node.socket.unlink()
    until(node.socket.exists)
    node.kill_daemon()
    node.assert_healthy()


@once
def test_the_earlier_release_runs_long_commands_whole_and_keeps_the_sums_right(make_node, tmp_path, old, new):
    point(current := tmp_path / "current", new)
    node = make_node(bin=current / "bin").start()
    script = f"until test -e go; do sleep 0.02; done; echo $INSTAR_ARRAY_INDEX >>ran; : {'x' * 5000}"
    array = node.sh(script, array="1-3%1")
    until(lambda: node.client.get_job(f"{array}_1").pid)
    large = node.sh("true", env={"LARGE": "x" * 100_000}, after_any=[array])
    point(current, old)
    assert "much newer" in node.cli("reconfigure", status=1).stderr
    node.client.cancel(large)
    node.client.reconfigure()
    node.write("go", "")
    assert node.client.wait(array).state == "succeeded" and (node.dir / "ran").read_text() == "1\n2\n3\n"
    point(current, new)
    node.client.reconfigure()
    assert node.client.get_job(f"{array}_1").command == ["sh", "-c", script]
    assert node.client.prune(older_than_seconds=0) == 2
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        assert store.execute("SELECT sum(abs(value)) FROM tallies WHERE name GLOB 'stored*'").fetchone() == (0,)
        assert store.execute("SELECT count(*) FROM environments").fetchone() == (0,)


@once
def test_a_proxy_follows_an_upgrade_outlives_the_next_and_bars_going_back(make_node, tmp_path, old, new):
    point(current := tmp_path / "current", old)
    site = Site(node := make_node(bin=current / "bin"))
    site.release("v1")
    plain = service("plain", cwd="current")
    node.configure(plain)
    node.start().client.restart_services("plain")
    point(current, new)
    assert "upgrade in one reconfigure" in deploy(node, plain, site.config(), status=1)
    deploy(node, plain)
    deploy(node, plain, site.config())
    proxy = site.proxy().pid

    with site.under_load() as seen:
        point(current, old)
        assert "much newer instar" in deploy(node, plain, status=1)
        point(current, installed(copy_source(tmp_path / "source", "99.1"), tmp_path / "newer"))
        deploy(node, plain, site.config())
        assert (node.status().keeper_version, site.proxy().pid) == ("99.1", proxy)
        site.release("v2")
        node.cli("restart", "--all")
        node.cli("rollback", "web", "plain")  # To a release that the earlier instar deployed, and never recorded.
    assert set(seen()) == {"v1 200", "v2 200"} and look(node, "plain").cwd.endswith("v1")

    deploy(node, plain)
    until(lambda: len(node.client.list_services()) == 1)
    point(current, old)
    node.client.reconfigure()
    node.client.restart_services("plain")
    point(current, new)
    node.client.reconfigure()
    last = node.client.list_releases("plain")[-1]
    assert (last.action, last.is_live, os.path.basename(last.cwd)) == ("unknown", True, "v2")
