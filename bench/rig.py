"""A throw-away instance for benchmarks."""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from instar.client import Client
from instard.linux import raise_fd_limit

BIN = Path(sys.executable).parent
STATUS = b'{"method":"io.instar.Status"}\0'


@contextlib.contextmanager
def instance(config="", backend=None, bin=BIN):
    """INSTAR_BENCH_BACKEND chooses the cgroup backend, where the benchmark does not."""
    with tempfile.TemporaryDirectory(prefix="instar-bench-") as folder, Client(dir=folder) as client:
        backend = backend or os.environ.get("INSTAR_BENCH_BACKEND", "auto")
        Path(folder, "instar.toml").write_text(f'{config}\n[cgroup]\nbackend = "{backend}"\n')
        subprocess.run([bin / "instard", "--detach", "--dir", folder], check=True)
        try:
            yield Path(folder), client
        finally:
            client.shutdown(kill=True)
            until(lambda: not Path(folder, "instar.sock").exists())


def connect(folder, name="instar.sock"):
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(str(folder / name))
    return sock


def call_status(sock):
    sock.sendall(STATUS)
    while not (data := sock.recv(1 << 16)).endswith(b"\0"):
        if not data:
            raise EOFError("the connection was cut")


def until(condition):
    give_up = time.monotonic() + 90
    while not condition():
        if time.monotonic() > give_up:
            raise TimeoutError(condition)
        time.sleep(0.02)


def quietly(command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def loaded(jobs, connections=0):
    """An instance with that many running jobs and idle connections."""
    raise_fd_limit()
    with instance("[queue]\nmax_running = 8192") as (folder, client), contextlib.ExitStack() as stack:
        for _ in range(jobs):
            client.submit(["sleep", "3600"])
        until(lambda: client.status().jobs["running"] == jobs)
        for _ in range(connections):
            call_status(stack.enter_context(connect(folder)))
        yield folder, client


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def in_turn(rounds, *functions):
    """The median seconds of each. They alternate, so that all meet the same noise."""
    times = [[timed(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(side) for side in zip(*times, strict=True)]


def report(what, ours, theirs, unit, target):
    print(f"{what}: {ours:.4g} against {theirs:.4g} {unit}, ratio {ours / theirs:.2f} (target: {target})", flush=True)
