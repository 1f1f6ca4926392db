"""What is in deploy/, and life as PID 1."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from instard.config.convert import convert
from instard.config.load import Document
from instard.config.sources import Sources
from tests.support.harness import PATIENCE, ROOT, until

UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc"]


def test_the_alert_rules_fire():
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, from the prometheus package")
    subprocess.run(["promtool", "test", "rules", ROOT / "deploy/alerts_test.yml"], check=True)


def test_the_example_config_is_valid(tmp_path):
    config = convert(Document(Sources(shutil.copy(ROOT / "deploy/instar.toml", tmp_path), True)))
    assert config.access.admins == ["@sudo"]


def test_as_pid_1_it_reaps_reconfigures_and_stops_gracefully(idle):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a pid namespace")
    node = idle.start(*UNSHARE)
    assert node.status().front_pid == 1
    job = node.running("trap 'echo tidied; exit 0' TERM; echo up; while :; do sleep 0.05; done")
    front = next(pid for name, pid in node.processes() if name == "instard")
    children = Path(f"/proc/{front}/task/{front}/children")
    subprocess.run(["nsenter", "--pid", "--target", str(front), "sh", "-c", "(sleep 0.1 &)"], check=True)
    os.kill(front, signal.SIGHUP)
    until(lambda: node.status().generation == 2 and node.output(job.id))
    node.client.reconfigure()
    until(lambda: len(children.read_text().split()) == 2, "all but the daemon and the keeper to be reaped")
    os.kill(front, signal.SIGTERM)
    assert node.front.wait(PATIENCE) == 0 and node.cgroups() == []
    node.start(*UNSHARE)
    assert (node.client.get_job(job.id).state, node.output(job.id)) == ("cancelled", b"up\ntidied\n")
