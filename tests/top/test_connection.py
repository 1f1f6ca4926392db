"""`instar top` and its daemon: one that changes, dies, is far away or old, or has other users."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.cluster import Cluster
from tests.support.harness import BIN, ENV, ROOT, alive, until
from tests.support.programs import require
from tests.support.tmux import Tmux
from tests.support.upgrades import GPU, once

pytestmark = pytest.mark.long

# Each line that is written to the pipe `feed` comes out in the log.
ECHO = "mkfifo feed; exec cat 0<>feed"


def say(node, word):
    until((node.dir / "feed").exists)
    (node.dir / "feed").write_text(f"{word}\n")


def test_it_carries_on_across_a_reconfigure_a_rollback_and_a_crash(node, top):
    job = node.running(ECHO)
    terminal = top(node)
    terminal.expect(f"^>{job.id} ")
    terminal.press("l")

    def is_live(word):
        say(node, word)
        ended = node.finished("exit 1", name=word)
        return terminal.expect(f"^{word}$", f"^ {ended.id} +{word} .* failed", without="The daemon is away")

    is_live("first")
    node.client.reconfigure()
    terminal.expect("generation 2; reconfigure applied")
    is_live("second")
    node.roll_back()
    terminal.expect("generation 2; reconfigure rolled back")
    is_live("third")

    status = node.status()
    os.kill(status.front_pid, signal.SIGSTOP)  # So that the outage lasts until we have seen it.
    try:
        os.kill(status.pid, signal.SIGKILL)
        terminal.expect("^ The daemon is away", f"^>{job.id} .* running")
        terminal.type("c")
        terminal.expect(f"Cannot cancel job {job.id}: the daemon is away", without="y/n")
    finally:
        os.kill(status.front_pid, signal.SIGCONT)
    terminal.expect("daemon restarted .*; earlier reconfigure rolled back", without="is away")
    assert "\nfirst\nsecond\nthird\nfourth\n" in is_live("fourth")

    pid = node.status().pid
    os.kill(pid, signal.SIGSTOP)
    try:
        terminal.expect("The daemon is away.*it does not answer")
    finally:
        os.kill(pid, signal.SIGCONT)
    is_live("fifth")
    assert node.client.get_job(job.id).state == "running"


def test_it_waits_for_a_daemon_that_comes_back_with_a_new_store(node, top):
    for _ in range(3):
        node.finished("true")
    old = node.running(name="old")
    terminal = top(node)
    terminal.expect(f"^>{old.id} +old")
    node.cli("shutdown", "--kill")
    node.front.wait()
    terminal.expect("The daemon is away")
    os.kill(terminal.pid(), signal.SIGSTOP)
    (node.dir / "state").rename(node.dir / "former")
    node.start().running(name="new")
    os.kill(terminal.pid(), signal.SIGCONT)
    terminal.expect("^>1 +new .* running", without="away|old ")


def test_a_question_and_a_log_do_not_pass_to_a_job_of_the_same_id_in_a_new_store(node, top):
    old = node.running("echo $((6 * 7)); exec sleep 600", name="old")
    terminal = top(node)
    terminal.expect(f"^>{old.id} +old")
    terminal.type("lc")
    terminal.expect("^42$", f"Cancel job {old.id} .old")
    node.cli("shutdown", "--kill")
    node.front.wait()
    terminal.expect("The daemon is away")
    os.kill(terminal.pid(), signal.SIGSTOP)
    (node.dir / "state").rename(node.dir / "former")
    new = node.start().running("echo $((7 * 7)); exec sleep 600", name="new")
    assert new.id == old.id
    os.kill(terminal.pid(), signal.SIGCONT)
    terminal.expect(f"^>{new.id} +new .* running", without="away")
    terminal.press("y")
    terminal.expect(f"^Cannot cancel job {new.id}: another job", "^49$", without="^42$")
    assert node.client.get_job(new.id).state == "running"


def test_it_works_through_ssh(daemons, top, on_terminal):
    require("sshd")
    cluster = Cluster(1)
    try:
        node = cluster.nodes["n1"]
        job = node.running(ECHO)
        terminal = top(node, "--host", "n1", env=cluster.env)
        terminal.expect(f"^>{job.id} .* running")
        terminal.press("l")
        say(node, "before")
        terminal.expect("^before$")
        node.kill_daemon()
        say(node, "after")
        terminal.expect("^before\nafter$", "daemon restarted", without="away")
        terminal.type("cy")
        terminal.expect(f"^>{job.id} .* cancelled")
        with open(f"/proc/{terminal.pid()}/task/{terminal.pid()}/children") as file:
            tunnels = list(map(int, file.read().split()))
        terminal.press("C-c")
        terminal.expect("ended with 0")
        assert tunnels and not any(map(alive, tunnels))
        assert "top takes no --nodelist" in cluster.cli("top", "-w", "n1", status=2).stderr
        cluster.cut_off("n1")
        on_terminal(node, "top", "--host", "n1", env=cluster.env).expect("no daemon at n1", "ended with 3")
    finally:
        cluster.close()


def test_a_user_who_is_no_admin_sees_what_ps_shows_and_no_more(idle):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    idle.configure('[access]\nusers = ["nobody"]')
    node = idle.start()
    node.client.reconfigure()
    # The daemon goes by who connects. All else stays root's, as that account may be unable to read this Python.
    program = """
import os, sys, instar._link as link, instarctl.main
connect = link._is_accepted
def as_nobody(*arguments):
    os.seteuid(65534)
    try:
        return connect(*arguments)
    finally:
        os.seteuid(0)
link._is_accepted = as_nobody
sys.exit(instarctl.main.main(["top"]))
"""
    with Tmux([sys.executable, "-c", program], node.env) as terminal:
        terminal.expect("No job runs", "^Config generation 2$", "whole host")
        job = node.running("echo $((6 * 7)) secrets; exec sleep 600")
        terminal.expect(f"^>{job.id} .* root +running")
        terminal.type("lcy")
        terminal.expect(f"Cannot cancel job {job.id}: only its owner", r"^\(only its owner", without="42 secrets")
        node.client.cancel(job.id)
        terminal.expect("No job runs")


@once
def test_it_shows_less_of_an_older_daemon(make_node, old, top):
    node = make_node(bin=old / "bin")
    node.configure(GPU + '[services.web]\ncommand = ["sleep", "600"]\n')
    node.start()
    job = node.running("echo hello; exec sleep 600", gpus=1)
    waiting = node.sh("true", gpus=1)
    node.bin = BIN
    terminal = top(node)
    terminal.expect(
        r"^GPUs .* \? used +1 booked of 1",
        f"^ full +job {job.id}, ",
        "^ web +running",
        rf"^>{job.id} .* running +\d+s",
        f"^ {waiting} .* waits for 1 GPU",
        without="whole host|away",
    )
    terminal.type("lry")
    terminal.expect("^hello$", f"Cannot requeue job {job.id}: this daemon is too old")
    terminal.type("l\tcy")
    terminal.expect("^Stopped service web")


def test_it_says_why_it_cannot_start(idle, on_terminal):
    on_terminal(idle, "top").expect("no daemon at", "ended with 3")
    on_terminal(idle, "top", "--json").expect("top has no --json", "ended with 2")
    piped = idle.cli("top", status=1)
    assert piped.stdout == "" and "top needs a terminal" in piped.stderr and "instar ps" in piped.stderr
    with Tmux(["sh", "-c", f"{BIN}/instar top | cat"], idle.env) as terminal:
        terminal.expect("top needs a terminal", "ended with")


def test_without_its_extra_it_says_what_to_install():
    """-S hides all that is installed, and the command itself needs none of it."""
    source = ":".join(str(ROOT / folder) for folder in ("protocol", "supervisor"))
    command = [sys.executable, "-S", "-m", "instarctl", "top"]
    ended = subprocess.run(command, env={**ENV, "PYTHONPATH": source}, capture_output=True, text=True)
    advice = f"instar: top needs Textual, the extra `top`: {sys.executable} -m pip install 'textual>=6'\n"
    assert (ended.returncode, ended.stderr) == (1, advice)
