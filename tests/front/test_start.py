"""Starting, finding and stopping an instance."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.harness import ENV, PATIENCE, ROOT, alive, until
from tests.support.installs import Environment, copy_source


def test_detach_returns_once_it_serves_and_a_second_one_is_refused(idle):
    (idle.dir / "instar.toml").unlink()
    assert idle.instard("--detach").returncode == 0
    status = idle.status()
    assert (status.generation, int((idle.dir / "instard.pid").read_text())) == (1, status.front_pid)
    second = idle.instard("--detach")
    assert second.returncode == 1 and f"as pid {status.front_pid}" in second.stderr
    assert idle.status().pid == status.pid and (idle.dir / "instard.pid").exists()
    idle.cli("shutdown")
    assert not idle.socket.exists()
    until(lambda: not idle.processes() and not idle.cgroups())


@pytest.mark.parametrize("mode", [(), ("--detach",), ("--check",)])
def test_a_bad_config_fails_with_its_cause(idle, mode):
    idle.configure("[metrics]\nlisen = 1")
    result = idle.instard(*mode)
    assert result.returncode == 1 and "line 2: metrics.lisen" in result.stderr and "Traceback" not in result.stderr
    until(lambda: not idle.processes())


def test_check_changes_nothing(idle):
    idle.configure(idle.plugin("fine", "def setup(context): pass"))
    before = sorted(idle.dir.iterdir())
    result = idle.instard("--check")
    assert result.returncode == 0 and "fine" in result.stdout
    assert sorted(idle.dir.iterdir()) == before and not idle.cgroups()
    assert "cannot read /no/such.toml" in idle.instard("--check", "--config", "/no/such.toml").stderr


def test_a_long_path_and_a_deleted_directory_do_no_harm(make_node):
    node = make_node(subfolder="long name é" * 15)
    (node.top / "cwd").mkdir()
    node.start(cwd=node.top / "cwd")
    (node.top / "cwd").rmdir()
    node.assert_healthy()


def test_shutdown_kill_ends_all_work_and_removes_the_cgroups(node):
    job = node.running("trap '' TERM; echo up; while :; do sleep 1; done")
    until(lambda: node.output(job.id))
    node.cli("shutdown", "--kill")
    assert not alive(job.pid) and node.cgroups() == []
    assert node.front.wait(PATIENCE) == 0 and node.processes() == []
    assert node.start().client.get_job(job.id).reason == "cancelled by a shutdown"


@pytest.mark.long
def test_shutdown_kill_outlasts_a_queue_that_is_slow_to_cancel(idle):
    as_slow_as_a_huge_queue = """
        import time
        from instard.daemon import shutdown
        from instard.jobs.changes import Jobs
        from instard.model.events import AskStop

        def slowly(self, record, event, apply=Jobs.apply, **options):
            if isinstance(event, AskStop):
                time.sleep(0.2)
            apply(self, record, event, **options)

        def setup(context):
            shutdown._BATCH, Jobs.apply = 1, slowly
    """
    idle.configure("[queue]\nmax_running = 1\n" + idle.plugin("slow", as_slow_as_a_huge_queue))
    job = idle.start().running()
    queued = [idle.sh("true") for _ in range(125)]
    idle.cli("shutdown", "--kill")
    assert not alive(job.pid) and idle.front.wait(PATIENCE) == 0
    assert idle.start().client.get_job(queued[-1]).state == "cancelled"


def test_the_cgroups_are_removed_before_the_keeper_leaves(idle):
    if idle.backend == "none":
        pytest.skip("the none backend has no cgroup")
    source = """
        import sys
        from instard.runner.keeper_code import KeeperCode

        def setup(context):
            def audit(event, arguments):
                if event == "os.rmdir" and "/cgroup/" in str(arguments[0]):
                    context.log.info("rmdir with keeper %s", KeeperCode(context.options["state"]).running_pid())
            sys.addaudithook(audit)
    """
    idle.configure(idle.plugin("spy", source, f'{{state = "{idle.dir}/state"}}'))
    keeper = idle.start().status().keeper_pid
    idle.cli("shutdown")
    assert set(re.findall(r"rmdir with keeper (\w+)", idle.log())) == {str(keeper)}


def test_the_socket_takes_calls_from_the_moment_it_exists(idle):
    preempted_before_listen = """
        import socket, time
        listen = socket.socket.listen
        socket.socket.listen = lambda *arguments: time.sleep(0.5) or listen(*arguments)
    """
    slow = idle.write("slow/sitecustomize.py", preempted_before_listen).parent
    idle.write("instar.sock.new", "left by a front that was killed as it started")
    idle.front = subprocess.Popen([idle.bin / "instard"], env={**idle.env, "PYTHONPATH": str(slow)})
    until(idle.socket.exists)
    assert idle.status().front_pid == idle.front.pid
    assert list(idle.dir.glob("*.new")) == []


def test_sighup_straight_after_the_start_is_not_fatal(idle):
    idle.front = subprocess.Popen([idle.bin / "instard"], env=idle.env, stderr=subprocess.DEVNULL)
    until(idle.socket.exists)
    idle.front.send_signal(signal.SIGHUP)
    until(lambda: idle.status().generation == 2)


def test_a_stalled_log_reader_stalls_nothing(idle):
    idle.configure(
        idle.plugin("noisy", "def setup(context): context.on_event(lambda e: context.log.error('x' * 99999))")
    )
    idle.front = subprocess.Popen([idle.bin / "instard"], env=idle.env, stderr=subprocess.PIPE)
    until(idle.socket.exists)
    assert [idle.finished("true").state for _ in range(3)] == ["succeeded"] * 3


def test_an_ordinary_user_needs_no_config_and_no_runtime_dir(idle, ordinary_user):
    home = idle.dir / "home"
    home.mkdir()
    os.chown(home, ordinary_user.uid, -1)
    env = {"PATH": ENV["PATH"], "HOME": str(home)}
    try:
        ordinary_user.run("instard", "--detach", env=env)
        assert ordinary_user.run("instar", "run", "id", "-u", env=env).stdout == f"{ordinary_user.uid}\n"
        assert "generation 2" in ordinary_user.run("instar", "reconfigure", "--probation", "0", env=env).stdout
        assert json.loads(ordinary_user.run("instar", "status", "--json", env=env).stdout)["generation"] == 2
        assert (home / ".local/state/instar/instar.db").exists()
    finally:
        ordinary_user.run("instar", "shutdown", "--kill", env=env)


def test_python_m_instard_is_instard_and_follows_a_current_link(make_node, tmp_path):
    for name, version in (("old", "1.0"), ("new", "2.0")):
        site, source = Environment(tmp_path / name).site, copy_source(tmp_path / f"{name}-source", version)
        (site / "instar.pth").write_text(f"{source}/protocol\n{source}/supervisor\n")
    (current := tmp_path / "current").symlink_to("old")
    (tmp_path / "argparse.py").write_text("raise SystemExit('imported from the current folder')")
    node = make_node()
    command = ["current/bin/python", "-m", "instard", "--detach"]
    subprocess.run(command, env=node.env, cwd=tmp_path, check=True, timeout=PATIENCE)
    assert node.status().version == "1.0" and dict(node.processes())["instard"] == node.status().front_pid
    current.unlink()
    current.symlink_to("new")
    node.client.reconfigure()
    assert node.status().version == "2.0"


def test_the_demo_runs_and_cleans_up(daemons, tmp_path):
    env = {**ENV, "TMPDIR": str(tmp_path)}
    demo = subprocess.run([sys.executable, ROOT / "examples/demo.py"], env=env, capture_output=True, text=True)
    assert demo.returncode == 0 and "answered by 2 daemons" in demo.stdout and "did you mean" in demo.stderr
    assert list(tmp_path.iterdir()) == []
