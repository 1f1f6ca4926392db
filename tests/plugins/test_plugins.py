"""The plugin API, through handoffs, rollbacks and crashes."""

import concurrent.futures
import json
import os
import signal
import socket
import threading

import pytest
import varlink

from instar.errors import CallError
from tests.support.harness import ROOT, USABLE, free_port, until

SLOW_METHOD = """
    import os, msgspec, trio
    class Ask(msgspec.Struct):
        seconds: float
    class Pid(msgspec.Struct):
        pid: int
    def setup(context):
        async def nap(request, caller):
            await trio.Path(context.config_dir, "called").touch()
            await trio.sleep(request.seconds)
            return Pid(os.getpid())
        context.add_method("org.example.slow.Nap", nap, request=Ask, reply=Pid)
"""


def test_the_example_records_each_job_and_answers(idle):
    idle.configure(idle.plugin("audit", (ROOT / "examples/audit.py").read_text(), '{ path = "jobs.jsonl" }'))
    node = idle.start()
    for number, disturb in enumerate((node.client.reconfigure, node.kill_daemon, lambda: None), 1):
        node.finished("exit 1")
        disturb()
        until(lambda: node.client.call("org.example.audit.Count", state="failed")["jobs"] == number)  # noqa: B023
        if number == 1:
            assert node.metric("audit_records_total", state="failed") == 1
    assert json.loads((node.dir / "jobs.jsonl").read_text().splitlines()[0])["exitCode"] == 1
    with varlink.Client.new_with_address(f"unix:{node.socket}") as client, client.open("org.example.audit") as audit:
        assert audit.Count() == {"jobs": 3}


def test_modules_and_entry_points_load(idle):
    idle.write("site/ours.py", "def setup(context): context.gauge('loaded_' + context.name, 'Loaded.').set(1)")
    idle.write("site/ours-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: ours\nVersion: 1")
    idle.write("site/ours-1.dist-info/entry_points.txt", "[instar.plugins]\nfancy-name = ours")
    idle.env["PYTHONPATH"] = str(idle.dir / "site")
    idle.configure('[plugins.a]\nuse = "ours"\n[plugins.b]\nuse = "fancy-name"')
    node = idle.start()
    assert node.metric("loaded_a") == node.metric("loaded_b") == 1


def test_a_call_gets_a_bounded_time_to_finish_even_if_its_plugin_is_dropped(idle):
    idle.configure(idle.plugin("slow", SLOW_METHOD))
    node = idle.start()
    pid = node.status().pid
    with node.raw() as brief, node.raw() as endless:
        endless.send("org.example.slow.Nap", {"seconds": 600})
        brief.send("org.example.slow.Nap", {"seconds": 1.5})
        until((node.dir / "called").exists)
        node.configure()
        node.client.reconfigure()
        assert brief.receive() == {"parameters": {"pid": pid}}
        assert endless.receive()["error"] == "io.instar.Interrupted"
        assert endless.call("Status")["plugins"] == []


def test_a_listener_refuses_nobody_across_handoffs(idle):
    port, done = free_port(), threading.Event()
    source = f"""
        import os
        async def greet(stream):
            await stream.send_all(await stream.receive_some() + b" %d" % os.getpid())
        def setup(context): context.add_listener("127.0.0.1:{port}", greet)
    """
    idle.configure(idle.plugin("greeter", source))
    node = idle.start()

    def greet():
        with socket.create_connection(("127.0.0.1", port)) as sock:
            sock.sendall(b"hi")
            word, pid = sock.makefile().read().split()
        assert word == "hi"
        return pid

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pids = pool.submit(lambda: {greet() for _ in iter(lambda: done.wait(0.005), True)})
        for _ in range(3):
            node.client.reconfigure()
        done.set()
        assert len(pids.result() | {greet()}) == 4
    node.configure()
    node.client.reconfigure()
    with pytest.raises(ConnectionRefusedError):
        greet()


def test_tasks_stop_at_the_switch_and_start_again_on_a_rollback(idle):
    source = """
        import os, trio
        def setup(context):
            async def task():
                with open(context.state_dir / "trace", "a", buffering=1) as trace:
                    print("start", os.getpid(), file=trace)
                    try:
                        await trio.sleep_forever()
                    finally:
                        print("stop", os.getpid(), file=trace)
            context.add_task(task)
    """
    idle.configure(idle.plugin("tracer", source))
    node = idle.start()
    pid = node.status().pid
    fatal = "import os\nasync def task(): os._exit(1)\ndef setup(context): context.add_task(task)"
    node.configure(node.plugin("fatal", fatal), probation="1m")
    node.cli("reconfigure", status=1)
    trace = node.dir / "state/plugins/tracer/trace"
    until(lambda: trace.read_text().split("\n") == [f"start {pid}", f"stop {pid}", f"start {pid}", ""])


def test_an_exception_after_the_verdict_is_logged_and_counted(idle):
    source = "def setup(context): context.on_event(lambda event: event.job and 1 / 0)"
    idle.configure(idle.plugin("clumsy", source) + idle.plugin("slow", SLOW_METHOD))
    node = idle.start()
    assert node.finished("true").state == "succeeded"
    until(lambda: node.metric("instar_plugin_errors_total", plugin="clumsy") == 4)
    assert "ZeroDivisionError" in node.log()
    with pytest.raises(CallError, match="raised ValueError"):
        node.client.call("org.example.slow.Nap", seconds=-1)


@pytest.mark.skipif("v2" not in USABLE, reason="needs a writable cgroup v2")
def test_a_plugin_backend_takes_jobs_and_cannot_be_dropped_under_them(node):
    source = """
        from instard.cgroups import V2Backend
        class Mine(V2Backend):
            def group(self, handles, name, leader):
                return super().group(handles, "mine-" + name, leader)
        def setup(context): context.add_cgroup_backend("mine", Mine())
    """
    older = node.running()
    node.backend = "mine"
    node.configure(node.plugin("backend", source))
    node.client.reconfigure()
    job, release = node.gated()
    assert job.cgroup.endswith(f"/mine-job-{job.id}")
    assert [process.pid for process in node.client.list_processes(older.id)] == [older.pid]
    node.backend = "v2"
    node.configure()
    assert "running jobs use the cgroup backend mine" in node.cli("reconfigure", status=1).stderr
    release()
    node.client.wait(job.id)
    node.assert_healthy()


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("context.counter('instar_jobs', 'x')", "the daemon's own"),
        ("context.counter('a_total', 'x', ['job'])", "label called 'job'"),
        ("context.add_method('io.instar.Status', divmod, request=None, reply=None)", "interface of your own"),
        ("context.on_event(lambda: 1)", "must take the arguments (event)"),
        ("context.add_listener('9741', id)", "is not an address"),
    ],
)
def test_a_wrong_registration_says_what_is_wrong(idle, statement, words):
    idle.configure(idle.plugin("wrong", f"def setup(context): {statement}"))
    assert words in idle.instard("--check").stderr


@pytest.mark.skipif("v2" not in USABLE, reason="needs a writable cgroup v2")
def test_a_job_waits_while_its_backend_is_on_probation(node):
    source = "from instard.cgroups import V2Backend\ndef setup(context): context.add_cgroup_backend('new', V2Backend())"
    pid, node.backend = node.status().pid, "new"
    node.configure(node.plugin("backend", source), probation="10m")
    caller = node.popen("reconfigure")
    successor = until(lambda: (now := node.status().pid) != pid and now)
    id = node.sh("true")
    assert "on probation" in node.client.get_job(id).reason
    os.kill(successor, signal.SIGKILL)
    caller.communicate()
    assert node.client.wait(id).state == "succeeded"
    node.backend = "v2"
    node.assert_healthy()


def test_a_plugin_call_after_a_crash_uses_a_new_connection(idle):
    idle.configure(idle.plugin("slow", SLOW_METHOD))
    pid = idle.start().status().pid
    os.kill(pid, signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{pid}"))
    assert idle.client.call("org.example.slow.Nap", seconds=0)["pid"] != pid
