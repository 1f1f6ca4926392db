"""Real installs, upgrades and broken packages, outside the checkout."""

import os
import shutil
import signal
import sysconfig
import zipfile

import pytest

from instar import __version__
from tests.support.harness import alive, until
from tests.support.installs import Environment, build_wheel, copy_source, run

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    return [build_wheel(copy_source(tmp_path_factory.mktemp("source"), version)) for version in (__version__, "99.0")]


def test_an_upgrade_changes_all_three_processes_under_a_running_job(make_node, wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheels[0])
    node = make_node(bin=environment.bin).start()
    job, release = node.gated("echo after; exit 7")
    before = node.status()
    environment.install(wheels[1])
    assert f"instar.version: {__version__} -> 99.0" in node.cli("reconfigure", "--if-changed").stdout
    after = node.status()
    assert (after.version, after.keeper_version, after.front_version) == (
        "99.0",
        "99.0",
        "99.0",
    ) and not after.front_is_old
    assert (after.keeper_pid, after.front_pid) == (before.keeper_pid, before.front_pid) and alive(job.pid)
    release()
    assert (node.client.wait(job.id).exit_code, node.output(job.id)) == (7, b"after\n")
    assert "already running" in node.instard().stderr
    node.kill_daemon()
    node.assert_healthy()


def test_no_caller_and_no_signal_is_lost_while_the_front_changes_its_code(make_node, wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheels[0])
    node = make_node(bin=environment.bin).start()
    front, watch = node.status().front_pid, environment.site / "instard/front/watch.py"
    descriptors, listener = len(os.listdir(f"/proc/{front}/fd")), node.socket.stat().st_ino
    # The new code waits at its start, with the signals blocked, for a gate to open.
    wait = f"while os.path.exists('{node.dir}/gate') and '--self-check' not in sys.argv and sys.flags.isolated: pass"
    watch.write_text(f"{watch.read_text()}\n{wait}\n")
    gate = node.write("gate", "")
    node.client.reconfigure()
    os.kill(daemon := node.status().pid, signal.SIGKILL)
    node.front.send_signal(signal.SIGHUP)
    until(lambda: not alive(daemon))
    with node.raw() as queued:
        gate.unlink()
        assert queued.call("Status")["frontPid"] == front
    until(lambda: node.status().generation == 4)
    assert (len(os.listdir(f"/proc/{front}/fd")), node.socket.stat().st_ino) == (descriptors, listener)
    assert node.log().count("upgraded front") == 1


def test_flipping_a_current_link_upgrades_and_downgrades(make_node, wheels, tmp_path):
    for name, wheel in zip(("old", "new"), wheels, strict=True):
        Environment(tmp_path / name).install(wheel)
    (current := tmp_path / "current").symlink_to("old")
    node = make_node(bin=current / "bin").start()
    job = node.running()
    for name, version in (("new", "99.0"), ("old", __version__)):
        current.unlink()
        current.symlink_to(name)
        node.client.reconfigure()
        assert (node.status().version, node.status().keeper_version, alive(job.pid)) == (version, version, True)


def test_a_broken_package_rolls_back_and_the_old_daemon_does_everything(make_node, wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheels[0])
    node = make_node(bin=environment.bin).start()
    job, package = node.running(), environment.site / "instard"
    front = package / "front/watch.py"
    front.write_text(front.read_text().replace("self._on_serving()", "self._on_srving()"))
    assert "the front's new code fails its self-check" in node.cli("reconfigure", status=1).stderr
    keeper = package / "keeper/children.py"
    keeper.write_text(keeper.read_text().replace("= Journal(", "= Jornal("))
    assert "the keeper's new code fails its self-check" in node.cli("reconfigure", status=1).stderr
    (package / "store/jobs.py").write_text("def broken(:")
    said = node.cli("reconfigure", status=1).stderr
    assert 'store/jobs.py", line 1' in said and "SyntaxError" in said
    package.rename(tmp_path / "away")
    assert "No module named 'instard'" in node.cli("reconfigure", status=1).stderr
    assert node.metric("instar_handoffs_total", result="rolled_back") == 4

    old_keeper = node.status().keeper_pid
    run("kill", "-9", str(old_keeper))
    until(lambda: node.status().keeper_pid not in (None, old_keeper))
    assert node.finished("sleep 600", time_seconds=0.05).state == "timeout" and alive(job.pid)
    for command in ("doctor", "history", "metrics", "usage", "ps"):
        node.cli(command)
    with zipfile.ZipFile(wheels[0]) as wheel:
        wheel.extractall(environment.site)
    node.assert_healthy()


def test_it_installs_beside_supervisord(wheels, tmp_path):
    environment = Environment(tmp_path)
    theirs = shutil.copytree(f"{sysconfig.get_path('purelib')}/supervisor", environment.site / "supervisor")
    before = {path: path.read_bytes() for path in theirs.rglob("*") if path.is_file()}
    environment.install(wheels[0])
    assert {path: path.read_bytes() for path in theirs.rglob("*") if path.is_file()} == before
    assert run(environment.bin / "python", "-m", "supervisor.supervisord", "--version", cwd="/").startswith("4.")
    with zipfile.ZipFile(wheels[0]) as wheel:
        tops = {name.split("/")[0] for name in wheel.namelist()}
    assert tops == {"instar", "instard", "instarctl", "instarslurm", "instartop", f"instar-{__version__}.dist-info"}
