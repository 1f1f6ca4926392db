"""Services: policies, readiness, health, and all-or-nothing changes."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.support.harness import PATIENCE, alive, free_port, until
from tests.support.services import SLEEP, deploy, lines, look, pids, service

NOTIFY = """
import os, socket, time
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", "\\0" + os.environ["NOTIFY_SOCKET"][1:])
time.sleep(600)
"""
ANSWER = """
import contextlib, os, socket
assert (os.environ["LISTEN_FDS"], os.environ["LISTEN_PID"]) == ("2", str(os.getpid()))
import selectors
listeners = selectors.DefaultSelector()
for fd in (3, 4):
    listeners.register(socket.socket(fileno=fd), selectors.EVENT_READ)
while True:
    with listeners.select()[0][0].fileobj.accept()[0] as client, contextlib.suppress(ConnectionError):
        client.recv(999)
        client.send(b"HTTP/1.0 %d x\\r\\n\\r\\n" % (500 if os.path.exists(f"sick-{os.getpid()}") else 200))
"""


@pytest.mark.long
def test_only_what_changed_is_touched_and_a_dry_run_says_why(node):
    deploy(node, service("a"), service("b", env={"TOKEN": "one"}), service("c"), service("gone"))
    before = {name: pids(node, name) for name in ("a", "b", "c", "gone")}
    node.configure(service("a") + service("b", env={"TOKEN": "two"}) + service("c", instances=2) + service("new"))
    said = node.cli("reconfigure", "--dry-run").stdout
    for words in (
        "replace services.b: env changed; with a gap",
        "update services.c",
        "start services.new",
        "stop services.gone",
    ):
        assert words in said
    assert "services.a" not in said and "two" not in said and pids(node, "b") == before["b"]
    node.cli("reconfigure")
    assert pids(node, "a") == before["a"] and pids(node, "c")[:1] == before["c"] and look(node, "c").ready == 2
    assert not alive(before["b"][0]) and not alive(before["gone"][0])
    assert [each.name for each in node.client.list_services()] == ["a", "b", "c", "new"]
    assert node.metric("instar_service_instances_ready") == 5


@pytest.mark.long
def test_with_the_second_of_two_broken_both_end_on_their_old_spec(node):
    def both(version, second):
        script = f"echo {version} >>$INSTAR_SERVICE.ran; "
        return service("a", script + SLEEP, overlap=True), service("b", script + second, after=["a"], settle="0.3s")

    deploy(node, *both("old", SLEEP), service("dropped"))
    generation, before = node.status().generation, [pids(node, name) for name in ("a", "dropped")]
    said = deploy(node, *both("new", "echo out of cheese >&2; exit 3"), status=1)
    assert "instance b:0" in said and "exited with status 3" in said and "out of cheese" in said
    assert (node.status().generation, [pids(node, name) for name in ("a", "dropped")]) == (generation, before)
    assert (lines(node, "a.ran"), lines(node, "b.ran")) == (["old", "new"], ["old", "new", "old"])
    assert look(node, "b").state == "running" and len(node.client.list_jobs().jobs) == 3


@pytest.mark.parametrize("how", ["reconfigure", "restart"])
@pytest.mark.parametrize("victim", ["serving", "front"])
@pytest.mark.long
def test_a_kill_in_mid_roll_ends_with_exactly_the_wanted_instances(node, how, victim):
    def both(version):
        keys = {"instances": 2, "ready": {"command": ["test", "!", "-e", "hold"]}, "env": {"V": version}}
        script = "echo $$ >>started; " + SLEEP
        return service("a", script, overlap=True, **keys) + service("b", script, **keys)

    deploy(node, both("old"))
    old = pids(node, "a")
    node.write("hold", "")
    node.configure(both("new" if how == "reconfigure" else "old"))
    caller = node.popen(how, *(["a", "b"] if how == "restart" else []))
    until(lambda: len(lines(node, "started")) == 8)
    if victim == "front":
        node.front.kill()
        node.front.wait()
        node.configure(both("old"))
        node.start()
    else:
        os.kill(node.status().pid, signal.SIGKILL)
    (node.dir / "hold").unlink()
    assert caller.wait() == (how == "reconfigure")
    until(lambda: [(len(each.instances), each.state) for each in node.client.list_services()] == [(2, "running")] * 2)
    until(lambda: {*pids(node, "a"), *pids(node, "b")} <= set(map(int, lines(node, "started"))))
    assert sorted(filter(alive, map(int, lines(node, "started")))) == sorted(pids(node, "a") + pids(node, "b"))
    assert (pids(node, "a") == old) == (how == "reconfigure") and len(node.client.list_jobs().jobs) == 4


@pytest.mark.long
def test_a_restart_crosses_a_reconfigure_and_one_that_changes_the_service_waits_for_it(node):
    keys = {"ready": {"command": ["test", "!", "-e", "hold"]}, "overlap": True}
    deploy(node, service("a", "echo one >>ran; " + SLEEP, **keys))
    node.write("hold", "")
    restart = node.popen("restart", "a")
    until(lambda: len(lines(node, "ran")) == 2)
    node.cli("reconfigure")
    node.roll_back()
    node.configure(service("a", "echo two >>ran; " + SLEEP, **keys))
    pid, reconfigure = node.status().pid, node.popen("reconfigure")
    until(lambda: node.status().pid != pid)
    (node.dir / "hold").unlink()
    assert (restart.wait(), reconfigure.wait(), lines(node, "ran")) == (0, 0, ["one", "one", "two"])


def test_a_stop_and_a_scale_hold(node):
    deploy(node, service("a"), service("b"), service("manual", autostart=False))
    for _ in range(2):
        node.cli("stop", "a")
        node.cli("scale", "b", "3")
    deploy(node, service("a", env={"X": 1}), service("b", env={"X": 1}), service("manual", autostart=False))
    node.kill_daemon()
    node.cli("shutdown", "--kill")
    node.front.wait()
    node.start()
    until(lambda: look(node, "b").ready == 3)
    assert [each.state for each in node.client.list_services()] == ["stopped", "running", "stopped"]
    deploy(node, service("a"), service("b", env={"X": 1}, instances=2))
    node.cli("start", "a")
    started = pids(node, "a")
    node.cli("start", "a")
    assert pids(node, "a") == started and len(pids(node, "b")) == 2
    assert "instar stop" in node.cli("cancel", "a", status=1).stderr
    assert "instar cancel 12" in node.cli("stop", "12", status=1).stderr


@pytest.mark.long
def test_restart_policies(idle):
    def counted(name, status, **keys):
        return service(name, f"echo x >>{name}; exit {status}", backoff="10ms", max_backoff="20ms", **keys)

    config = counted("always", 0) + counted("limited", 1, max_restarts=2) + counted("never", 1, restart="never")
    idle.configure(config + counted("clean", 0, restart="on-failure") + counted("quits", 0, max_restarts=1))
    node = idle.start()
    until(lambda: len(lines(node, "always")) > 30)
    node.kill_daemon()
    node.client.reconfigure()
    assert [len(lines(node, name)) for name in ("limited", "never", "clean")] == [3, 1, 1]
    assert [look(node, name).state for name in ("limited", "never", "clean")] == ["failed", "failed", "exited"]
    assert (look(node, "quits").state, look(node, "quits").ready) == ("failed", 0)
    assert node.metric("instar_service_instances_failed", service="quits") == 1
    assert len(node.client.list_jobs(all=True).jobs) < 25 and node.metric("instar_service_restarts_total") > 30


def test_services_start_in_order_and_stop_in_reverse_with_their_own_signal(idle):
    def traced(name, **keys):
        script = (
            f"trap 'echo -{name} >>trace; exit' USR1; echo {name} >>trace; touch {name}; while :; do sleep 0.02; done"
        )
        return service(name, script, ready={"command": ["test", "-e", name]}, stop_signal="USR1", **keys)

    migrate = service("migrate", "sleep 0.1; echo migrate >>trace", ready="exit", after=["db"])
    idle.configure(traced("app", after=["migrate", "db"]) + migrate + traced("db"))
    idle.start()
    until(lambda: look(idle, "app").ready)
    idle.cli("shutdown", "--kill")
    assert lines(idle, "trace") == ["db", "migrate", "app", "-app", "-db"]


@pytest.mark.long
def test_an_essential_service_ends_instard_with_its_status(idle):
    idle.configure(
        service("main", "echo last words; test -e stay && exec sleep 600; exit 9", essential=True, log="inherit")
    )
    with open(idle.dir / "stdout", "w") as stdout:
        idle.write("stay", "")
        node = idle.start(stdout=stdout)
    until(lambda: node.cli("logs", "main").stdout.count("last words") == 1)
    node.cli("restart", "main")
    node.client.reconfigure()
    until(lambda: node.cli("logs", "main").stdout.count("last words") == 2)
    node.cli("signal", "USR1", "main")
    assert node.front.wait(PATIENCE) == 128 + signal.SIGUSR1
    assert (node.dir / "stdout").read_text() == "last words\n" * 2
    node.start()
    until(lambda: look(node, "main").ready)


@pytest.mark.long
def test_only_an_instances_own_processes_make_it_ready(node):
    node.write("notify.py", NOTIFY)
    script = f"echo $NOTIFY_SOCKET >address; until test -e go; do sleep 0.02; done; setsid {sys.executable} notify.py"
    node.configure(service("a", script, ready="notify"))
    caller = node.popen("reconfigure")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as stranger:
        stranger.sendto(b"READY=1", "\0" + until(lambda: lines(node, "address"))[0][1:])
    node.finished("true")
    assert look(node, "a").instances[0].state == "starting"
    node.write("go", "")
    assert caller.wait() == 0
    assert "never sent READY=1" in deploy(node, service("a", ready="notify", ready_timeout="0.2s"), status=1)


@pytest.mark.parametrize("family", ["tcp", "unix"])
def test_a_health_check_restarts_the_one_instance_that_is_sick_and_pauses_while_it_is_suspended(node, family):
    node.write("answer.py", ANSWER)
    address = f"127.0.0.1:{free_port()}" if family == "tcp" else "./web.sock"
    health = {"http": "/", "interval": "20ms", "failures": 2}
    deploy(node, service("web", f"exec {sys.executable} answer.py", listen=[address], instances=2, health=health))
    well, sick = pids(node, "web")
    assert node.json("suspend", "web")["processes"] == 2 and look(node, "web").state == "suspended"
    node.write(f"sick-{sick}", "")
    node.kill_daemon()
    assert pids(node, "web") == [well, sick]
    node.cli("resume", "web")
    until(lambda: not alive(sick) and look(node, "web").ready == 2)
    assert pids(node, "web")[0] == well and "failed 2 health checks: GET / gave status 500" in node.log()
    assert str(well) in node.cli("show", "web").stdout and node.json("show", "web:0")["pid"] == well


@pytest.mark.long
def test_a_command_probe_that_hangs_is_killed_and_a_tcp_probe_waits_for_the_port(node):
    probe = {"command": ["sh", "-c", "echo $$ >>probes; exec sleep 600"], "timeout": "0.1s"}
    assert "no answer within" in deploy(node, service("a", ready=probe, ready_timeout="0.3s"), status=1)
    until(lambda: not any(map(alive, map(int, lines(node, "probes")))))
    port = free_port()
    deploy(
        node,
        service("a", f"exec {sys.executable} -m http.server -b 127.0.0.1 {port}", ready={"tcp": f"127.0.0.1:{port}"}),
    )
    socket.create_connection(("127.0.0.1", port)).close()


@pytest.mark.long
def test_a_change_of_limits_restarts_nothing_and_a_rollback_undoes_it(make_node):
    node = make_node("auto").start()
    if "pids" not in node.status().cgroup.controllers:
        assert "cannot enforce a pids limit" in deploy(node, service("a", max_pids=5), status=1)
        return
    deploy(node, service("a", max_pids=5))
    job = node.client.get_job("a:0")
    own = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{job.pid}/cgroup").read_text().splitlines())
    limit = Path(f"/sys/fs/cgroup/pids{own['pids']}" if "pids" in own else job.cgroup, "pids.max")
    deploy(node, service("a", max_pids=7))
    deploy(node, service("a", max_pids=9), service("b", "exit 1", settle="9s"), status=1)
    assert pids(node, "a") == [job.pid] and node.client.get_job("a:0").limits.max_pids == 7
    assert limit.read_text() == "7\n"


def test_a_port_that_is_taken_rolls_back_in_the_load(node):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = deploy(node, service("a", listen=[f"127.0.0.1:{taken.getsockname()[1]}"]), status=1)
    assert "in load" in said and "service a: cannot listen" in said


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (service("a", after=["b"]) + service("b", after=["a"]), "a cycle: a after b after a"),
        (service("a", after=["c"]), "no service 'c'"),
        (service("a", command="sleep 1"), "list of words"),
        (service("a", ready="notfy"), "up, notify, exit"),
        (service("a", ready={"http": "/"}), "needs listen"),
        (service("a", listen=["127.0.0.1:1"], ready={"tcp": "127.0.0.1:1"}), "proves nothing"),
        (service("a", instances=2, ready={"http": "http://localhost:1/"}), "another instance could answer"),
        (service("a", env_files=["absent"]), "services.a.env_files[0]: cannot read"),
        (service("a", env={"DEBUG": True}), "in quotes"),
        (service("a", user="no-such-user"), "no user"),
        (service("a", cwd="absent"), "not a directory"),
    ],
)
def test_a_bad_service_is_named(idle, config, words):
    idle.configure(config)
    checked = idle.instard("--check")
    assert checked.returncode == 1 and words in checked.stdout + checked.stderr


def test_env_files_are_part_of_the_config(node):
    node.write("app.env", "export A='café au lait'  \r\nB=file\r\n".encode("utf-16"))
    config = service("a", 'echo "$A,$B,$INSTAR_SERVICE_INDEX"; ' + SLEEP, env_files=["app.env"], env={"B": 2})
    deploy(node, config)
    until(lambda: node.output("a"))
    node.write("app.env", "A=tea")
    assert "services.a.env.A: *** -> ***" in deploy(node, config)
    until(lambda: node.output("a").decode() == "café au lait,2,0\ntea,2,0\n")


@pytest.mark.long
def test_a_rollback_does_not_run_the_old_migration_again(node):
    def both(version, app):
        return service("migrate", f"echo {version} >>ran", ready="exit"), service(
            "app", app, after=["migrate"], settle="0.3s"
        )

    deploy(node, *both("old", SLEEP))
    deploy(node, *both("new", "exit 1"), status=1)
    assert lines(node, "ran") == ["old", "new"] and look(node, "app").state == "running"


def test_a_reconfigure_can_replace_a_dependency_that_never_got_ready(idle):
    idle.configure(service("old", ready="notify") + service("web", after=["old"]))
    idle.start()
    until(lambda: look(idle, "web").reason == "waits for old")
    deploy(idle, service("new", settle="0.2s"), service("web", after=["new"]))


def test_a_stop_in_mid_deploy_rolls_it_back_and_a_probes_output_is_not_public(node):
    deploy(node, service("a"))
    node.configure(service("a", "exec sleep 601", ready={"command": ["sh", "-c", "echo hunter2; exit 1"]}))
    caller = node.popen("reconfigure")
    until(lambda: "probe failed" in (look(node, "a").reason or ""))
    assert "hunter2" not in node.cli("services", "--json").stdout
    node.cli("stop", "a")
    assert "has stopped it" in caller.communicate()[1] and look(node, "a").state == "stopped"


def test_a_sockets_mode_changes_with_no_restart_and_children_can_be_spared_the_signal(node):
    script = "(trap 'touch signalled' TERM; touch up; until test -e done; do sleep 0.01; done) &"
    script += " trap 'touch done; wait; exit' TERM; wait"
    for mode in ("666", "600"):
        deploy(node, service("a", script, listen=["unix:./a.sock"], socket_mode=mode, stop_children=False))
        assert (node.dir / "a.sock").stat().st_mode & 0o777 == int(mode, 8)
    until((node.dir / "up").exists)
    node.cli("stop", "a")
    assert not (node.dir / "signalled").exists() and not (node.dir / "a.sock").exists()
