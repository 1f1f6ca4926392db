"""Waiting for an array or a deploy shows a bar on a terminal, and nowhere else."""

import pytest

from tests.support.cluster import Cluster
from tests.support.harness import Terminal, until
from tests.support.programs import require
from tests.support.services import deploy, look, pids, service
from tests.support.tmux import Tmux

pytestmark = pytest.mark.long

BAR = r"\[[# ]{20}\]"
# An instance is ready unless a file has its index.
WEB = service("web", instances=2, ready={"command": ["sh", "-c", "test ! -e slow$INSTAR_SERVICE_INDEX"]})


def test_waiting_for_an_array(node, on_terminal):
    array = node.sh("until [ -e go$INSTAR_ARRAY_INDEX ]; do sleep 0.1; done; exit $INSTAR_ARRAY_INDEX", array="0-1")
    terminal, piped = on_terminal(node, "wait", array), node.popen("wait", array)
    held = node.sh("true", array="0-2", hold=True)
    both, some = on_terminal(node, "wait", held, array, f"{array}_1"), on_terminal(node, "wait", f"{array}_[0-1]")
    terminal.expect(rf"^{BAR} 0/2 ended; 2 running")
    node.write("go0", "")
    terminal.expect(r"^\[#{10} {10}\] 1/2 .*1 succeeded")
    both.expect(f"^{BAR} 1/5 ended; 1 succeeded, 1 running, 3 queued$")
    some.expect(f"^{BAR} 1/2 ended; 1 succeeded, 1 running$")
    node.write("go1", "")
    both.expect(f"^{BAR} 2/5 ended; 1 failed, 1 succeeded, 3 queued$")
    terminal.expect(f"^instar: job {array} failed", "ended with 1", without=BAR)
    out, err = piped.communicate()
    assert (piped.returncode, out, err.count("\n")) == (1, "", 1) and err.startswith("instar: job")


def test_waiting_for_a_deploy(node, on_terminal):
    deploy(node, WEB)
    slow = node.write("slow1", "")
    with Tmux(["sh", "-c", f"{node.bin}/instar restart web >{node.dir}/out"], node.env) as terminal:
        terminal.expect(r"^\[#{10} {10}\] 1/2 ready; deploying web")
        slow.unlink()
        assert terminal.expect("ended with 0").split() == ["ended", "with", "0"]
    assert [line.split()[:2] for line in (node.dir / "out").read_text().splitlines()] == [
        ["NAME", "STATE"],
        ["web", "running"],
    ]

    slow = node.write("slow1", "")
    node.configure(WEB + 'env = { A = "1" }\n')
    terminal = on_terminal(node, "reconfigure")
    terminal.expect(f"^{BAR} 1/2 ready; deploying web")
    terminal.press("C-c")
    terminal.expect("the verdict is unknown", "ended with 4", without=BAR)
    slow.unlink()
    until(lambda: look(node, "web").state == "running")

    slow = node.write("slow1", "")
    piped = node.popen("restart", "web")
    until(lambda: (progress := look(node, "web").deploy) and (progress.ready, progress.wanted) == (1, 2))
    slow.unlink()
    assert piped.communicate()[1] == "" and look(node, "web").deploy is None


def test_waiting_through_ssh_for_a_deploy_that_is_rolled_back(daemons, on_terminal):
    require("sshd")
    cluster = Cluster(1)
    try:
        node = cluster.nodes["n1"]
        deploy(node, WEB)
        slow = node.write("slow0", "")
        terminal = on_terminal(node, "--host", "n1", "restart", "web", env=cluster.env)
        terminal.expect(f"^{BAR} [01]/2 ready; deploying web")
        with node.popen("abort", "web"):
            until(lambda: node.client.list_releases("web")[-1].verdict == "rolled_back")
            slow.unlink()
        terminal.expect("^instar: rolled back", "ended with 1", without=BAR)
    finally:
        cluster.close()


def test_a_deploy_does_without_its_bar_where_no_thread_can_start(node):
    deploy(node, WEB)
    before = pids(node, "web")
    limits = "ulimit -s 4000000 && ulimit -v 2000000"  # A thread's stack would not fit.
    with Tmux(["sh", "-c", f"{limits} && {node.bin}/instar restart web"], node.env) as terminal:
        terminal.expect("^web +running", "ended with 0")
    assert pids(node, "web") != before


def test_a_terminal_too_narrow_for_a_bar_holds_up_nothing(node):
    deploy(node, WEB)
    slow = node.write("slow1", "")
    with Terminal(node, "restart", "web") as terminal:
        terminal.expect("ready; deploying")
        terminal.resize(24, 1)
        terminal.expect("\r…\x1b[K")
        slow.unlink()
        assert terminal.status() == 0
