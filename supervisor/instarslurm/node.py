"""This node, in Slurm's words."""

from __future__ import annotations

import os

from instarslurm import values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel

SHORT_STATES = {"idle": "idle", "mixed": "mix", "allocated": "alloc", "drained": "drain", "draining": "drng"}


class Node:
    """Memory is in MiB, and the time limits are None for no limit."""

    def __init__(self, channel: Channel) -> None:
        status = channel.call("Status")
        total, free, jobs = status["total"], status["free"], status["jobs"]
        self.cpus = max(int(total["cpus"]), 1)
        self.used_cpus = self.cpus - min(max(int(free["cpus"]), 0), self.cpus)
        self.memory = total["memoryBytes"] // values.MIB
        self.used_memory = (total["memoryBytes"] - free["memoryBytes"]) // values.MIB
        self.gpus, self.used_gpus = total["gpus"], total["gpus"] - free["gpus"]
        self.default_time, self.max_time = status.get("defaultTimeSeconds"), status.get("maxTimeSeconds")
        self.drained: str | None = status["drained"]
        self.is_busy = bool(self.used_cpus or any(jobs[state] for state in ("starting", "running", "stopping")))

    @property
    def state(self) -> str:
        if self.drained:
            return "draining" if self.is_busy else "drained"
        if self.used_cpus == self.cpus:
            return "allocated"
        return "mixed" if self.is_busy else "idle"

    @property
    def gres(self) -> str:
        return f"gpu:{self.gpus}" if self.gpus else "(null)"

    @property
    def load(self) -> str:
        return f"{os.getloadavg()[1]:.2f}"

    @property
    def free_memory(self) -> int:
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // values.MIB
