"""Where there is no writable cgroup: a job is its session and its descendants, and has no limits."""

import os
import signal
from collections.abc import Mapping

from instar.messages import Limits, Usage
from instard import linux
from instard.cgroups.files import signal_all, stop_all
from instard.plugin import Backend, Group, Leader, Site, Support

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_TIMES, _START, _RSS = slice(11, 15), 19, 21


class NoBackend(Backend):
    def probe(self, site: Site) -> Support:
        return Support()

    def roots(self, site: Site) -> dict[str, str]:
        return {}

    def prepare(self, site: Site, handles: Mapping[str, int]) -> None:
        pass

    def group(self, handles: Mapping[str, int], name: str, leader: Leader | None) -> Group:
        return _Session(leader)


def kill_session(leader: Leader) -> None:
    """For a child of the keeper that is not a job, such as a hook or a probe."""
    _Session(leader).kill()


class _Session(Group):
    def __init__(self, leader: Leader | None) -> None:
        self._leader = leader

    @property
    def path(self) -> None:
        return None

    def create(self, limits: Limits) -> list[int]:
        return []

    def update(self, limits: Limits) -> None:
        pass

    def _members(self, *, whole_session: bool = True) -> dict[int, list[bytes]]:
        leader = self._leader
        # A pid is not reused while a session bears it, so a stranger with that pid means ours is gone.
        if leader is None or linux.start_ticks(leader.pid) not in (None, leader.ticks):
            return {}
        pending = [leader.pid]
        if whole_session:
            everyone = map(int, filter(str.isdigit, os.listdir("/proc")))
            # Long after the leader's end, a session of that number may be a stranger's.
            latest = 2**63 if leader.ended_ticks is None else leader.ended_ticks + 60 * _TICKS_PER_SECOND
            session = (pid for pid in everyone if _session(pid) == leader.pid)
            pending += (pid for pid in session if (linux.start_ticks(pid) or 0) <= latest)
        members: dict[int, list[bytes]] = {}
        while pending:
            pid = pending.pop()
            stat = None if pid in members else linux.process_stat(pid)
            if stat and int(stat[_START]) >= leader.ticks and linux.is_live(stat):
                members[pid] = stat
                pending += _children(pid)
        return members

    def pids(self) -> list[int]:
        return sorted(self._members())

    def kill(self) -> None:
        signal_all(self.pids())

    def freeze(self) -> bool:
        return stop_all(self.pids())

    def thaw(self) -> None:
        signal_all(self.pids(), signal.SIGCONT)

    def usage(self) -> Usage:
        # `ps` asks for every job, so this leaves out the scan of all /proc.
        stats = self._members(whole_session=False).values()
        if not stats:
            return Usage()
        return Usage(
            cpu_seconds=sum(int(ticks) for stat in stats for ticks in stat[_TIMES]) / _TICKS_PER_SECOND,
            memory_bytes=sum(int(stat[_RSS]) for stat in stats) * os.sysconf("SC_PAGE_SIZE"),
        )

    def remove(self) -> None:
        pass


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _children(pid: int) -> list[int]:
    children: list[int] = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children") as file:
                children += map(int, file.read().split())
    except OSError:
        pass  # The process has just ended, or the kernel lacks that file.
    return children
