"""What a node costs the machine that fans out, with the test suite's sshds on loopback."""

import contextlib
import resource
import sys
from pathlib import Path

import rig

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.cluster import SSHD, Cluster

NODES, ROUNDS = 8, 7


def cpu_seconds(function):
    """Of the command and its ssh processes. The nodes' side descends from their sshds, which run on."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    for _ in range(ROUNDS):
        function()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / ROUNDS


def main():
    if not SSHD:
        print("nodes: needs sshd")
        return
    cluster = Cluster(NODES)
    try:
        one, every = (lambda nodes=nodes: cluster.cli("-w", nodes, "status") for nodes in ("n1", f"n[1-{NODES}]"))
        for route in ("direct", "through a gateway"):
            (latency,), cost = rig.in_turn(ROUNDS, one), (cpu_seconds(every) - cpu_seconds(one)) / (NODES - 1)
            print(
                f"status, {route}: {latency * 1000:.0f} ms for one node; {cost * 1000:.1f} ms of our CPU for each more"
            )
            cluster.use_gateway()
    finally:
        with contextlib.redirect_stdout(None):  # The daemons' logs.
            cluster.close()
