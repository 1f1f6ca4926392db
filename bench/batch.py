"""Short jobs against `xargs -P2` and task-spooler, and what a long queue costs."""

import contextlib
import os
import shutil
import subprocess
import tempfile

import rig

TASKS, ROUNDS, QUEUED = 2000, 5, 100_000


def xargs():
    subprocess.run(["xargs", "-P2", "-n1", "/bin/true"], input=b"x\n" * TASKS, check=True)


def array(client):
    if (job := client.wait(client.submit(["/bin/true"], array=f"1-{TASKS}%2"))).array.counts != {"succeeded": TASKS}:
        raise RuntimeError(job)


def throughput():
    with rig.instance() as (_, client):
        rates = rig.in_turn(ROUNDS, lambda: array(client), xargs)
    rig.report(f"{TASKS} x /bin/true against xargs -P2", *(TASKS / each for each in rates), "a second", "at least 0.6")


@contextlib.contextmanager
def spooler():
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "TS_SOCKET": f"{folder}/socket", "TMPDIR": folder}
        try:
            yield lambda: subprocess.run(["tsp", "-f", "true"], env=env, check=True, stdout=subprocess.DEVNULL)
        finally:
            subprocess.run(["tsp", "-K"], env=env, check=True)


def round_trip():
    if not shutil.which("tsp"):
        print("submit and wait: needs tsp, from the task-spooler package")
        return
    with rig.instance() as (_, client), spooler() as theirs:
        times = rig.in_turn(200, lambda: client.wait(client.submit(["true"])), theirs)
    rig.report("submit and wait against tsp -f true", *(each * 1000 for each in times), "ms", "at most 3")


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
    throughput()
    round_trip()
    long_queue()
