"""Root's longest wait for Status while a user or a disk does its worst. Arguments: a factor for the size, and names.

One process of root's asks every 10 ms, in turn on a connection that it keeps and on a new one.
"""

import contextlib
import io
import os
import subprocess
import sys
import time
from pathlib import Path

from instard.linux import raise_fd_limit

sys.path.append(str(Path(__file__).parent.parent))
from tests.support import greed, mishaps
from tests.support.harness import Node

# While a scenario has deleted the socket or killed the daemon, that connection fails. The wait for the answer goes on.
WATCHER = """
import itertools, select, socket, sys, time

def connect():
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(sys.argv[1])
    return sock

def ask(sock):
    sock.sendall(b'{"method":"io.instar.Status"}\\0')
    reply = b""
    while not reply.endswith(b"\\0"):
        reply += sock.recv(65536) or b"!\\0"
    return reply

kept, longest = connect(), 0
print(flush=True)
for is_new in itertools.cycle((False, True)):
    if select.select([0], [], [], 0.01)[0]:
        break
    began = time.monotonic()
    while True:
        try:
            with connect() if is_new else kept.dup() as sock:
                if (reply := ask(sock)).startswith(b'{"parameters"'):
                    break
                if reply != b"!\\0":
                    sys.exit(reply)
        except FileNotFoundError:
            is_new = False
            continue
        except ConnectionError:
            pass
        kept = connect()
    longest = max(longest, time.monotonic() - began)
print(longest)
"""


def measure(scenario, size):
    node, waits = Node(), []

    @contextlib.contextmanager
    def watch():
        command, pipes = (
            [sys.executable, "-c", WATCHER, node.socket],
            {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
        )
        with subprocess.Popen(command, **pipes) as watcher:
            watcher.stdout.readline()
            yield
            waits.append(float(watcher.communicate(b"\n")[0]))

    try:
        return scenario(node, size, watch), max(waits)
    finally:
        with contextlib.redirect_stdout(io.StringIO()):  # The daemon's log.
            node.close()


def main(size="1", *names):
    if os.geteuid() != 0:
        print("stalls: needs root, for other users and disks")
        return
    raise_fd_limit()
    for scenario in greed.SCENARIOS + mishaps.SCENARIOS:
        if scenario.__name__ in names or not names:
            began = time.monotonic()
            sizes, wait = measure(scenario, float(size))
            took = f"in {time.monotonic() - began:.0f} s"
            print(f"{scenario.__name__} x{size}: root waited {wait * 1000:.0f} ms at most, {took} (target: 250 ms)")
            if sizes:
                print(
                    "  the store after the array, the updates and the environments:",
                    *(f"{each:.1f}" for each in sizes),
                    "MiB",
                )
            sys.stdout.flush()
