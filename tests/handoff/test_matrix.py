"""Each process is killed, and stopped, at each step of a handoff, while a client submits jobs."""

import contextlib
import os
import signal
import threading

import pytest

from instar.client import Client
from tests.support.harness import PATIENCE, alive, until

pytestmark = pytest.mark.long

STEPS = [
    *("old load", "new load", "new transfer", "old transfer", "new switch", "old switch", "old unlocked"),
    *("new locked", "new probation", "old probation", "old probed", "new commit", "new promote", "new retire"),
    *("old retire", "new serve", "new hand_back", "old recover", "old serve"),
]
OF_A_ROLLBACK = STEPS[-3:]
TRAP = """
import contextlib, os, signal
from pathlib import Path
import trio
from instard import linux
from instard.handoff import link, phases
from instard.handoff.outgoing import Outgoing
from instard.rpc.varlink import Varlink
from instard.store.database import Database

HERE, databases = Path(__file__).parent, []
initialise, invoke, expect = Database.try_acquire, Varlink._invoke, Outgoing._expect

def spy_on_lock(self):
    databases[:] = [self]
    return initialise(self)

def spy_on_call(self, method, envelope, *rest):
    if envelope.method == "io.instar.Submit" and not (databases and databases[0].is_writer):
        (HERE / "second-owner").touch()
    return invoke(self, method, envelope, *rest)

async def let_it_load(self, kind, *rest):
    # The short timeout is for a stopped successor. On a busy machine, a healthy one imports for longer.
    while True:
        try:
            return await expect(self, kind, *rest)
        except trio.TooSlowError:
            if kind is not link.Loaded or linux.process_stat(self._successor.pid)[0] == b"T":
                raise

def observe(step):
    with contextlib.suppress(FileNotFoundError):
        wanted, victim, signum, old, front, keeper = (HERE / "trap").read_text().split(",")
        if wanted == step:
            children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
            new = os.getpid() if step.startswith("new") else next(iter(children), 0)
            pid = int({"old": old, "new": new, "front": front, "keeper": keeper}[victim])
            (HERE / "trap").unlink()
            (HERE / "sprung").write_text(str(pid))
            with contextlib.suppress(ProcessLookupError):
                pid and os.kill(pid, int(signum))

async def fail_if_asked():
    with contextlib.suppress(FileNotFoundError):
        if int((HERE / "doomed").read_text()) == os.getppid():
            raise RuntimeError("as asked")

def setup(context):
    Database.try_acquire, Varlink._invoke, Outgoing._expect = spy_on_lock, spy_on_call, let_it_load
    phases.observers.append(observe)
    context.add_task(fail_if_asked)
"""


@contextlib.contextmanager
def submitting(node, ids):
    done, errors = threading.Event(), []
    client = Client(dir=node.dir, reconnect_seconds=PATIENCE)
    client.status()  # Before any kill: a client waits only for a daemon that it has seen.

    def submit():
        try:
            with client:
                while not done.wait(0.1):
                    ids.append(client.submit(["sh", "-c", "echo $INSTAR_JOB_ID >>ran"], cwd=node.dir))
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=submit)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert not errors


def strike(node, step, victim, signum):
    before, sprung = node.status(), node.dir / "sprung"
    node.write("doomed", str(before.pid if step in OF_A_ROLLBACK else 0))
    node.write("trap", f"{step},{victim},{signum},{before.pid},{before.front_pid},{before.keeper_pid}")
    known = node.client.history()[-1].id
    caller = node.popen("reconfigure")
    pid = int(until(lambda: sprung.exists() and sprung.read_text(), f"the trap at {step}"))
    sprung.unlink()
    if (victim, signum) == ("front", signal.SIGKILL):
        node.front.wait()
        node.start()  # At once, while its daemons may still be there.
    caller.communicate(timeout=PATIENCE)
    if (victim, signum) == ("front", signal.SIGSTOP):  # Nothing of ours watches the front.
        os.kill(pid, signal.SIGCONT)
    assert node.finished("true").state == "succeeded"
    one_of_each = ["instar-daemon", "instar-keeper", "instard"]
    until(lambda: [name for name, _ in node.processes()] == one_of_each and node.status().keeper_pid, "one owner")
    verdicts = [each.verdict for each in node.client.history() if each.id > known and each.trigger == "rpc"]
    assert (caller.returncode, verdicts) in ((0, ["applied"]), (1, ["rolled_back"])), step


@pytest.mark.parametrize("victim", ["old", "new", "front", "keeper"])
@pytest.mark.parametrize("signum", [signal.SIGSTOP, signal.SIGKILL], ids=["stop", "kill"])
def test_one_owner_and_no_job_lost_or_run_twice(idle, victim, signum):
    node, ids = idle, []
    patience = f"{PATIENCE / 20}s" if signum == signal.SIGSTOP and victim in ("old", "new") else f"{PATIENCE}s"
    node.configure(node.plugin("trap", TRAP) + f'[daemon]\nwatchdog = "{patience}"', timeout=patience, probation="50ms")
    job, release = node.start().gated()
    with submitting(node, ids):
        for step in STEPS:
            print("striking at", step)
            if STEPS.index(step) == 9:  # The front gives up on what looks like a crash loop.
                node.front.kill()
                node.front.wait()
                node.start()
            strike(node, step, victim, signum)
    states = [node.client.wait(id).state for id in ids]
    ran = (node.dir / "ran").read_text().split()
    assert len(set(ran)) == len(ran) and not (node.dir / "second-owner").exists()
    if (victim, signum) == ("keeper", signal.SIGKILL):  # What was starting just then is reported, and never repeated.
        assert {id for id, state in zip(ids, states, strict=True) if state == "succeeded"} <= set(ran) <= set(ids)
        assert set(states) <= {"succeeded", "lost"} and alive(job.pid)
    else:
        release()
        assert set(ran) == set(ids) and set(states) == {"succeeded"} and node.client.wait(job.id).exit_code == 7
    node.configure()
    node.client.shutdown()
    node.front.wait()
    node.start().assert_healthy()
