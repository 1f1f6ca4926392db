"""What a client that calls back to back sees of a reload: of instar, and of HAProxy.

`switch` is the gap between the old process's last reply and the new one's first. `longest` is the longest
gap in the whole reload, so it includes the scheduler's delays while old, new and client share the CPUs.
"""

import contextlib
import gc
import os
import re
import select
import shutil
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import chart
import rig

ROUNDS = 20
AFTERWARDS_SECONDS = 0.1  # The old process's exit counts too.
HAPROXY = """
global
  maxconn 4000
defaults
  mode http
  timeout client 1h
frontend only
  bind unix@{folder}/socket
  http-request return status 200 content-type text/plain lf-string "pid=%pid;"
"""


def watch(ask, is_over):
    """When each answer came, how long it took, and who gave it."""
    answers, last, end = [], time.perf_counter(), None
    while end is None or last < end:
        pid, now = ask(), time.perf_counter()
        answers.append((now, now - last, pid))
        last = now
        if end is None and is_over(answers):
            end = now + AFTERWARDS_SECONDS
    return answers


@contextlib.contextmanager
def instar(jobs, connections):
    with rig.loaded(jobs, connections) as (folder, _), rig.connect(folder) as busy, rig.connect(folder) as caller:
        verdict = select.poll()
        verdict.register(caller, select.POLLIN)

        def ask():
            busy.sendall(rig.STATUS)
            return re.search(rb'"pid":(\d+)', busy.recv(1 << 16))[1]

        def reload():
            caller.sendall(b'{"method":"io.instar.Reconfigure","parameters":{"probationSeconds":0}}\0')
            answers = watch(ask, lambda _: verdict.poll(0))
            if b'"applied":true' not in (reply := caller.recv(1 << 16)):
                raise RuntimeError(reply)
            return answers

        yield reload


@contextlib.contextmanager
def haproxy():
    """With no idle connections, as it hands none over. It closes the busy one, which then connects again."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config").write_text(HAPROXY.format(folder=folder))
        socks = []

        def ask():
            while True:
                try:
                    if not socks:
                        socks.append(socket.socket(socket.AF_UNIX))
                        socks[0].connect(f"{folder}/socket")
                    socks[0].sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
                    if found := re.search(rb"pid=(\d+)", socks[0].recv(1 << 16)):
                        return found[1]
                except OSError:
                    pass
                socks.pop().close()

        def reload():
            before = ask()
            os.kill(master.pid, signal.SIGUSR2)
            return watch(ask, lambda answers: answers[-1][2] != before)

        with subprocess.Popen(["haproxy", "-W", "-q", "-f", f"{folder}/config"]) as master:
            try:
                rig.until(Path(folder, "socket").exists)
                yield reload
            finally:
                master.terminate()


def switch(answers):
    return next(answer for answer in answers if answer[2] == answers[-1][2])


def longest(answers):
    return max(gap for _, gap, _ in answers)


def main():
    with contextlib.ExitStack() as stack:
        sides = {"empty": instar(0, 0), "1000": instar(1000, 1000), "5000": instar(5000, 1000)}
        sides |= {"HAProxy": haproxy()} if shutil.which("haproxy") else {}
        reloads = {name: stack.enter_context(side) for name, side in sides.items()}
        gc.disable()
        rounds = [{name: reload() for name, reload in reloads.items()} for _ in range(ROUNDS)]
        gc.enable()
    gaps = {name: statistics.median(switch(each[name])[1] for each in rounds) * 1000 for name in sides}
    stalls = {name: statistics.median(longest(each[name]) for each in rounds) * 1000 for name in sides}
    load = "1000 jobs and 1000 idle connections"
    rig.report(f"switch gap, {load} against none", gaps["1000"], gaps["empty"], "ms", "at most 6")
    rig.report(f"longest stall, {load} against none", stalls["1000"], stalls["empty"], "ms", "at most 6")
    rig.report("longest stall, 5000 jobs against 1000", stalls["5000"], stalls["1000"], "ms", "at most 2")
    if "HAProxy" not in sides:
        print("the comparison and the chart need haproxy")
        return
    rig.report(f"longest stall, {load} against HAProxy", stalls["1000"], stalls["HAProxy"], "ms", "under 1")
    series = {}
    for title, name in ((f"instar, {load}", "1000"), ("HAProxy, one connection", "HAProxy")):
        typical = sorted((each[name] for each in rounds), key=longest)[ROUNDS // 2]
        series[title] = [(at - switch(typical)[0], gap) for at, gap, _ in typical]
    chart.draw(series, Path(__file__).parent.parent / "docs/design/reload.svg")
