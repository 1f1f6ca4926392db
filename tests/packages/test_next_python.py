"""The link by which an installer has a reconfigure try another Python."""

import os
import sys

import pytest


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
