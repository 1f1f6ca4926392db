"""usage: sinfo [OPTION...]

Show the node. It is in the partition main, and in any other that you name.
"""

from __future__ import annotations

import os

from instarslurm import CLUSTER, PARTITION, SLURM_VERSION, hosts, tables, values
from instarslurm.hosts import NODE
from instarslurm.node import SHORT_STATES, Node
from instarslurm.options import Syntax, listed
from instarslurm.tables import Fields, Format, Text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel
    from instarslurm.options import Given

SYNTAX = Syntax(
    """d:dead o:format= O:Format= i:iterate= R:list-reasons l:long N:Node n:nodes= h:noheader p:partition=
    T:reservation t:states= s:summarize""",
    "a:all M:clusters|cluster= e:exact federation hide local noconvert r:responding S:sort= v:verbose",
    "json yaml",
)
_NAME = f"%{max(len(NODE), 9)}N"
_LAYOUTS = {  # By the options that choose them.
    ("list-reasons",): "%20E %9u %19H %N",
    ("summarize",): "%9P %.5a %.10l %.16F %N",
    ("Node", "long"): f"{_NAME} %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("Node",): f"{_NAME} %.6D %.9P %6t",
    ("long",): "%9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    (): "%9P %.5a %.10l %.6D %.6t %N",
}


class _Row:
    def __init__(self, node: Node, partition: str) -> None:
        self.node, self.partition = node, partition


def _limit(seconds: float | None, unlimited: str) -> str:
    return unlimited if seconds is None else values.duration(seconds, is_short=True)


def _counts(used: int, total: int, node: Node) -> str:
    """Allocated, idle, other and in all."""
    return f"{used}/0/{total - used}/{total}" if node.drained else f"{used}/{total - used}/0/{total}"


_COLUMNS: dict[str, tables.Value] = {
    "a:available AVAIL": lambda row: "up",
    "b:features_act ACTIVE_FEATURES": lambda row: "(null)",
    "c:cpus CPUS": lambda row: row.node.cpus,
    "d:disk TMP_DISK": lambda row: 0,
    "e:freemem FREE_MEM": lambda row: row.node.free_memory,
    "f:features AVAIL_FEATURES": lambda row: "(null)",
    "g:groups GROUPS": lambda row: "all",
    "h:oversubscribe OVERSUBSCRIBE": lambda row: "NO",
    "l:time TIMELIMIT": lambda row: _limit(row.node.max_time, "infinite"),
    "m:memory MEMORY": lambda row: row.node.memory,
    "n:nodehost HOSTNAMES": lambda row: NODE,
    "o:nodeaddr NODE_ADDR": lambda row: NODE,
    "p:prioritytier PRIO_TIER": lambda row: 1,
    "r:root ROOT": lambda row: "no",
    "s:size JOB_SIZE": lambda row: "1-infinite",
    "t:statecompact STATE": lambda row: SHORT_STATES[row.node.state],
    "u:user USER": lambda row: "Unknown",
    "v:version VERSION": lambda row: SLURM_VERSION,
    "w:weight WEIGHT": lambda row: 1,
    "z:socketcorethread S:C:T": lambda row: f"{row.node.cpus}:1:1",
    "A:nodeai NODES(A/I)": lambda row: "/".join(_counts(int(row.node.is_busy), 1, row.node).split("/")[:2]),
    "B:maxcpuspernode MAX_CPUS_PER_NODE": lambda row: "UNLIMITED",
    "C:cpusstate CPUS(A/I/O/T)": lambda row: _counts(row.node.used_cpus, row.node.cpus, row.node),
    "D:nodes NODES": lambda row: 1,
    "E:reason REASON": lambda row: Text(row.node.drained or "none"),
    "F:nodeaiot NODES(A/I/O/T)": lambda row: _counts(int(row.node.is_busy), 1, row.node),
    "G:gres GRES": lambda row: row.node.gres,
    "H:timestamp TIMESTAMP": lambda row: "Unknown",
    "I:priorityjobfactor PRIO_JOB_FACTOR": lambda row: 1,
    "L:defaulttime DEFAULTTIME": lambda row: _limit(row.node.default_time, "n/a"),
    "M:preemptmode PREEMPT_MODE": lambda row: "OFF",
    "N:nodelist NODELIST": lambda row: NODE,
    "O:cpusload CPU_LOAD": lambda row: row.node.load,
    "P:partition PARTITION": lambda row: Text(row.partition + ("*" if row.partition == PARTITION else "")),
    "R:partitionname PARTITION": lambda row: Text(row.partition),
    "S:allocnodes ALLOCNODES": lambda row: "all",
    "T:statelong STATE": lambda row: row.node.state,
    "U:userlong USER": lambda row: "Unknown",
    "V:cluster CLUSTER": lambda row: CLUSTER,
    "X:sockets SOCKETS": lambda row: row.node.cpus,
    "Y:cores CORES": lambda row: 1,
    "Z:threads THREADS": lambda row: 1,
    "allocmem ALLOCMEM": lambda row: row.node.used_memory,
    "gresused GRES_USED": lambda row: f"gpu:{row.node.used_gpus}" if row.node.gpus else "(null)",
}


def main(channel: Channel, words: list[str]) -> None:
    given = SYNTAX.parse_options_only(words)
    if "reservation" in given:
        return
    default = next(layout for names, layout in _LAYOUTS.items() if given.keys() >= set(names))
    layout = Format(Fields(_COLUMNS), given, os.environ.get("SINFO_FORMAT") or default)
    partitions = listed(given, "partition") or [PARTITION]

    def show() -> None:
        node = Node(channel)
        rows = [_Row(node, name) for name in partitions] if _is_wanted(node, given) else []
        layout.print(rows, has_header="noheader" not in given)

    tables.repeat(given, show, has_date="long" in given)


def _is_wanted(node: Node, given: Given) -> bool:
    states = [state.lower() for state in listed(given, "states")]
    names = {node.state, SHORT_STATES[node.state], "all", *(["drain"] if node.drained else [])}
    if "dead" in given or ("list-reasons" in given and not node.drained) or (states and not names & set(states)):
        return False
    return NODE in hosts.expand(given.get("nodes", NODE))
