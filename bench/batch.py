"""Short jobs against task-spooler and HyperQueue, and what a long queue costs."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import rig

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.harness import USABLE

TASKS, AT_ONCE, ROUNDS, QUEUED = 1000, 8, 5, 100_000
BACKENDS = [name for name in USABLE if name != "none"]
FEED_TSP = f"i=0; while [ $i -lt {TASKS} ]; do tsp /bin/true; i=$((i + 1)); done; tsp -w; tsp -C"
# Its wheel has no command line, so this goes through its Python API, with its server in the same process. Its own
# wait looks only once a second, so a last task says when all have succeeded.
HYPERQUEUE = f"""
import sys
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster(worker_config=WorkerConfig(cores={AT_ONCE})) as cluster:
    client = cluster.client()
    for _ in sys.stdin:
        job = Job()
        tasks = [job.program(["/bin/true"]) for _ in range({TASKS})]
        job.program(["sh", "-c", "echo >done"], deps=tasks)
        client.submit(job)
"""


def array(client):
    job = client.wait(client.submit(["/bin/true"], array=f"1-{TASKS}%{AT_ONCE}"))
    if job.array.counts != {"succeeded": TASKS}:
        raise RuntimeError(job)


@contextlib.contextmanager
def spooler():
    """Gives a function that runs a command against a server of its own."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "TS_SOCKET": f"{folder}/socket", "TMPDIR": folder}

        def run(*command):
            subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)

        run("tsp", "-S", str(AT_ONCE))
        try:
            yield run
        finally:
            run("tsp", "-K")


@contextlib.contextmanager
def hyperqueue():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "text": True}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", HYPERQUEUE]
        with subprocess.Popen(command, cwd=folder, env={**os.environ, "TMPDIR": folder}, **pipes) as peer:

            def run():
                print(file=peer.stdin, flush=True)
                rig.until(Path(folder, "done").exists)
                Path(folder, "done").unlink()

            yield run


def throughput():
    with contextlib.ExitStack() as stack:
        clients = {name: stack.enter_context(rig.instance(backend=name))[1] for name in BACKENDS}
        sides = {name: lambda client=client: array(client) for name, client in clients.items()}
        tsp = stack.enter_context(spooler())
        peers = {"task-spooler": lambda: tsp("sh", "-c", FEED_TSP)}
        if importlib.util.find_spec("hyperqueue"):
            peers["HyperQueue"] = stack.enter_context(hyperqueue())
        else:
            print("the comparison with HyperQueue needs: pip install hyperqueue")
        sides |= peers
        rates = {
            name: TASKS / seconds for name, seconds in zip(sides, rig.in_turn(ROUNDS, *sides.values()), strict=True)
        }
    for peer in peers:
        for backend in BACKENDS:
            target = "at least 1" if (backend, peer) == ("v2", "task-spooler") else "none"
            rig.report(
                f"{TASKS} x /bin/true on {backend} against {peer}", rates[backend], rates[peer], "a second", target
            )


def round_trip():
    for backend in BACKENDS:
        with rig.instance(backend=backend) as (_, client), spooler() as tsp:
            times = rig.in_turn(200, lambda: client.wait(client.submit(["true"])), lambda: tsp("tsp", "-f", "true"))
        what = f"submit and wait on {backend} against tsp -f true"
        rig.report(what, *(each * 1000 for each in times), "ms", "at most 2")


def long_queue():
    """Separate jobs, which cost more than an array's tasks. One job runs on both, and the rest wait for its slot."""
    config = "[queue]\nmax_running = 1"
    with rig.instance(config) as (_, full), rig.instance(config) as (_, empty):
        for client in (full, empty):
            client.submit(["sleep", "3600"])
        for _ in range(QUEUED):
            full.submit(["true"])
        for name, call in (("submit", lambda client: client.submit(["true"])), ("status", lambda each: each.status())):
            times = rig.in_turn(300, lambda: call(full), lambda: call(empty))  # noqa: B023
            rig.report(f"{name} with {QUEUED} queued against none", *(each * 1000 for each in times), "ms", "at most 2")


def main():
    if shutil.which("tsp"):
        throughput()
        round_trip()
    else:
        print("short jobs: needs tsp, from the task-spooler package")
    long_queue()
