"""The zygote forks for the keeper, and is nothing to lose."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from instard import linux
from tests.support.harness import alive, kill_keeper, until


def zygote_of(keeper):
    children = Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split()
    return next(int(pid) for pid in children if Path(f"/proc/{pid}/comm").read_text() == "instar-zygote\n")


def test_jobs_are_the_keepers_own_and_outlive_the_zygote(node):
    job, release = node.gated()
    keeper = node.status().keeper_pid
    assert int(linux.process_stat(job.pid)[1]) == keeper
    os.kill(zygote_of(keeper), signal.SIGTERM)
    array = node.sh("echo $INSTAR_ARRAY_INDEX >>ran", array="1-40%8")
    until((node.dir / "ran").exists)
    os.kill(zygote_of(keeper), signal.SIGKILL)
    assert node.client.wait(array).state == "succeeded"
    assert sorted(map(int, (node.dir / "ran").read_text().split())) == list(range(1, 41))
    release()
    assert node.client.wait(job.id).exit_code == 7


def test_it_goes_with_its_keeper(node):
    node.finished("true")
    zygote = zygote_of(node.status().keeper_pid)
    kill_keeper(node)
    until(lambda: not alive(zygote))
    assert node.finished("true").state == "succeeded"


def test_where_clone_is_unknown_the_child_still_ends_up_with_the_subreaper():
    ours, theirs = socket.socketpair()
    program = """
import os
from instard import linux
from instard.keeper.zygote import _fork_twice
linux.become_subreaper()
if os.fork() == 0:
    pid = _fork_twice()
    os._exit(7) if pid == 0 else os._exit(os.write(0, b"%d" % pid) * 0)
print(*sorted((os.waitstatus_to_exitcode(status), pid) for pid, status in (os.wait(), os.wait()))[1])
"""
    with ours, theirs:
        said = subprocess.check_output([sys.executable, "-c", program], stdin=theirs, text=True)
        assert said.split() == ["7", ours.recv(32).decode()]
