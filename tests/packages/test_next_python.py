"""The link by which an installer has a reconfigure try another Python."""

import json
import os
import sys

import pytest

from instard.errors import LoadError
from instard.handoff.successor import successor_command


def test_a_reconfigure_runs_it_and_a_restart_does_not(node):
    (link := node.dir / "next-python").symlink_to("absent/python")
    assert f"cannot run {node.dir}/absent/python" in node.cli("reconfigure", status=1).stderr
    node.kill_daemon()
    link.unlink()
    link.symlink_to(sys.executable)
    node.cli("reconfigure")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_root_daemon_refuses_another_users(node):
    (link := node.dir / "next-python").symlink_to(sys.executable)
    os.lchown(link, 65534, -1)
    assert f"{link} belongs to uid 65534" in node.cli("reconfigure", status=1).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_users_daemon_refuses_another_users_too(tmp_path, monkeypatch):
    (link := tmp_path / "next-python").symlink_to("/other/python")
    os.lchown(link, 65534, -1)
    own = ["python", json.dumps({"run_dir": str(tmp_path)})]
    monkeypatch.setattr(os, "geteuid", lambda: 65534)
    assert successor_command(own)[0] == "/other/python"
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(LoadError, match="belongs to uid 65534"):
        successor_command(own)
