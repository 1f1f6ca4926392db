"""The launch rate of this tree against that of a commit, by default the last release.

usage: bench/run.py launches[:COMMIT[:ROUNDS]]
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import rig

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.installs import RELEASES, Environment, build_wheel, check_out, copy_source

TASKS, AT_ONCE = 500, 8
LAST_RELEASE = RELEASES[max(RELEASES)]


def install(folder, get_source):
    (source := folder / "source").mkdir(parents=True)
    environment = Environment(folder / "environment")
    environment.install(build_wheel(get_source(source)))
    return environment.bin


def array(client):
    if client.wait(client.submit(["/bin/true"], array=f"1-{TASKS}%{AT_ONCE}")).state != "succeeded":
        raise RuntimeError("a task has failed")


def one_by_one(client):
    for id in [client.submit(["/bin/true"]) for _ in range(TASKS)]:
        client.wait(id)


def main(commit=LAST_RELEASE, rounds="15"):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        sources = {"ours": copy_source, "theirs": lambda source: check_out(commit, source)}
        bins = [install(Path(folder, name), get_source) for name, get_source in sources.items()]
        config = f"[queue]\nmax_running = {AT_ONCE}\n[retention]\njobs = 1000000"
        clients = [stack.enter_context(rig.instance(config, bin=bin))[1] for bin in bins]
        for name, run in (("an array's tasks", array), ("separate jobs", one_by_one)):
            times = rig.in_turn(int(rounds), *(lambda client=client, run=run: run(client) for client in clients))
            rig.report(f"{name} against {commit[:7]}", *(TASKS / each for each in times), "a second", "at least 1")
