"""Guarantee 1 when a reconfigure fails: the caller hears the real cause, and nothing is harmed."""

import os
import socket

import pytest

from tests.support.harness import Node, alive, until

IN_PROBATION = "import ctypes, os, time\nasync def task():\n    {}\ndef setup(context): context.add_task(task)"
SLOW_STACK = """import faulthandler, os, signal, time
def preempted(*_):
    os.write(2, b"Stack") and time.sleep(0.3)
    faulthandler.dump_traceback(all_threads=False)
faulthandler.unregister(signal.SIGUSR1)
signal.signal(signal.SIGUSR1, preempted)
time.sleep(600)
"""

# The config, the plugin, and the phase, reason and words of the verdict.
CASES = {
    "bad TOML": ("[queue]\nmax_running = = 3", None, "load config", ["instar.toml, line 2", "not valid TOML"]),
    "unknown key": (
        "[queue]\n\nmax_runing = 3",
        None,
        "load config",
        ["instar.toml, line 3", "queue.max_runing", "did you mean queue.max_running?"],
    ),
    "missing file": ('[plugins.x]\nuse = "./gone.py"', None, "load plugin", ["line 2", "plugins.x.use", "gone.py"]),
    "missing module": ('[plugins.x]\nuse = "no.such"', None, "load plugin", ["line 2", "no.such is neither"]),
    "no setup": ("", "x = 1", "load plugin", ["def setup(context)"]),
    "syntax error": ("", "def setup(:", "load plugin", ['bad.py", line 1', "SyntaxError"]),
    "raises": (
        "",
        "def setup(context):\n    raise KeyError('boom')",
        "load plugin",
        ['bad.py", line 2, in setup', "raise KeyError('boom')"],
    ),
    "exits": ("", "import sys\nsys.exit(0)", "load plugin", ['bad.py", line 2', "SystemExit"]),
    "exits hard": ("", "import os\nos._exit(0)", "load died", ["exited with status 0 while loading"]),
    "exits, leaving a child with the pipe": (
        "",
        "import os, time\nif os.fork(): os._exit(3)\ntime.sleep(600)",
        "load died",
        ["exited with status 3"],
    ),
    "segfaults": ("", "import ctypes\nctypes.string_at(0)", "load died", ["SIGSEGV", 'bad.py", line 2']),
    "hangs": ("", "import time\ntime.sleep(600)", "load timeout", ["hung while loading", 'bad.py", line 2']),
    "hangs, and is slow to say where": ("", SLOW_STACK, "load timeout", ["hung while loading", 'bad.py", line 7']),
    "kills in probation": ("", IN_PROBATION.format("os.kill(os.getpid(), 9)"), "* died", ["killed by SIGKILL"]),
    "segfaults in probation": ("", IN_PROBATION.format("ctypes.string_at(0)"), "* died", ['bad.py", line 3']),
    "wedges in probation": ("", IN_PROBATION.format("time.sleep(600)"), "* timeout", ["hung", 'bad.py", line 3']),
    "raises in probation": ("", IN_PROBATION.format("1 / 0"), "* plugin", ["ZeroDivisionError"]),
    "port taken": ('[metrics]\nlisten = "127.0.0.1:PORT"', None, "load listen", ["Address already in use"]),
}


@pytest.fixture(scope="module")
def veteran(daemons):
    """One daemon for all cases, with a job that must outlive them."""
    node = Node().start()
    job = node.running()
    yield node
    assert alive(job.pid) and node.client.get_job(job.id).state == "running"
    node.close()


@pytest.mark.parametrize("case", CASES)
def test_a_failure_rolls_back(veteran, case):
    node, (config, plugin, verdict, words) = veteran, CASES[case]
    if "timeout" in verdict:
        node.configure(timeout="6s")
        node.client.reconfigure()
    before, failures = node.status(), node.metric("instar_handoffs_total", result="rolled_back")
    fds = set(os.listdir(f"/proc/{before.pid}/fd"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = config.replace("PORT", str(taken.getsockname()[1]))
        node.configure(config + (node.plugin("bad", plugin) if plugin else ""), probation="1s")
        said = node.cli("reconfigure", status=1).stderr
    assert all(word in said for word in words), said

    after, attempt = node.status(), node.client.history()[-1]
    assert (after.pid, after.generation, after.plugins) == (before.pid, before.generation, [])
    assert after.keeper_pid == before.keeper_pid
    phase, reason = verdict.split()
    assert attempt.phase in (("switch", "probation") if phase == "*" else (phase,))
    assert (attempt.verdict, attempt.reason) == ("rolled_back", reason)
    assert node.metric("instar_handoffs_total", result="rolled_back") == failures + 1
    assert node.metric("instar_handoff_failures_total", phase=attempt.phase, reason=reason) >= 1
    assert node.metric("instar_config_last_reload_successful") == 0
    until(lambda: len(os.listdir(f"/proc/{before.pid}/fd")) == len(fds), "descriptors to be as before")
    node.assert_healthy()
    assert node.metric("instar_config_last_reload_successful") == 1


def test_a_successor_that_gives_up_returns_its_connections_and_its_work_stands(node):
    plugin = f"""
        import os, trio
        async def task():
            while not os.path.exists("{node.dir}/fail"):
                await trio.sleep(0.01)
            raise RuntimeError("second thoughts")
        def setup(context): context.add_task(task)
    """
    node.configure(node.plugin("late", plugin), probation="10m")
    with node.raw() as raw, node.raw() as waiting:
        pid = raw.call("Status")["pid"]
        caller = node.popen("reconfigure")
        until(lambda: raw.call("Status")["pid"] != pid)
        job, release = node.gated()
        waiting.send("Wait", {"id": job.id})
        calls = node.metric("instar_rpc_calls_total")
        node.write("fail", "")
        assert "second thoughts" in caller.communicate()[1] and caller.returncode == 1
        assert raw.call("Status")["pid"] == pid
        assert node.metric("instar_rpc_calls_total") > calls
        release()
        assert waiting.receive()["parameters"]["job"]["exitCode"] == 7


def test_a_failed_dry_run_is_not_counted(node):
    node.configure("nonsense")
    assert "would roll back" in node.cli("reconfigure", "--dry-run", status=1).stderr
    assert node.metric("instar_handoffs_total") == 0 and len(node.client.history()) == 1
