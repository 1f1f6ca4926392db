"""The contract of a cgroup backend. Plugins import these names from `instard.plugin`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from msgspec import Struct

from instar.messages import Limits, Usage

# The controller that enforces each field of `Limits`.
CONTROLLER_OF = {
    "memory_bytes": "memory",
    "swap_bytes": "swap",
    "cpus": "cpu",
    "cpuset": "cpuset",
    "max_pids": "pids",
    "denied_devices": "devices",
}
CONTROLLERS = (*CONTROLLER_OF.values(), "freezer", "io")


class Site(Struct, frozen=True):
    """Where an instance may make cgroups: beneath those of its keeper."""

    name: str  # Unique to the instance, and fit for a folder.
    cgroups: dict[str, str]  # A path for each v1 controller, and for "v2".
    own_pids: list[int]  # Only these and their descendants may be moved.


class Support(Struct, frozen=True):
    """A limit is accepted only if its controller is in `controllers`."""

    problem: str | None = None  # Why the backend cannot be used at all.
    controllers: list[str] = []
    missing: dict[str, str] = {}  # For a controller: why not, and the fix.
    cpuset: str | None = None  # The CPUs that jobs may be given.


class Leader(Struct, frozen=True):
    """A job's first process. It leads a session, and `ticks` is its start time in /proc/PID/stat."""

    pid: int
    ticks: int
    ended_ticks: int | None = None


class Group(ABC):
    """One job's processes. No method blocks; each may be called again by any generation."""

    @property
    @abstractmethod
    def path(self) -> str | None:
        """For people to read."""

    @abstractmethod
    def create(self, limits: Limits) -> list[int]:
        """Make it afresh. Returns open files to which a process writes "0" to enter; the caller closes them."""

    @abstractmethod
    def update(self, limits: Limits) -> None:
        """Set every limit but devices. None lifts one."""

    @abstractmethod
    def pids(self) -> list[int]:
        """Every live process, in nested groups too. Empty once the group is removed."""

    def is_empty(self) -> bool:
        return not self.pids()

    @abstractmethod
    def kill(self) -> None:
        """Send SIGKILL to all, frozen or not. Called again until the group is empty."""

    @abstractmethod
    def freeze(self) -> bool:
        """Whether all are frozen. Called again until they are."""

    @abstractmethod
    def thaw(self) -> None: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def remove(self) -> None:
        """With all nested groups. No error if it is gone."""


class Backend(ABC):
    @abstractmethod
    def probe(self, site: Site) -> Support:
        """What `prepare` would achieve, or has. Changes nothing."""

    @abstractmethod
    def roots(self, site: Site) -> dict[str, str]:
        """Folders, by names of your choice. instar makes them, hands them over open, and removes them."""

    @abstractmethod
    def prepare(self, site: Site, handles: Mapping[str, int]) -> None:
        """Make the open roots ready for groups. Runs in each generation."""

    @abstractmethod
    def group(self, handles: Mapping[str, int], name: str, leader: Leader | None) -> Group:
        """Opens nothing: groups are made for a moment and never closed.

        A step's group lies inside its job's, and is named like "job-12/step-1".
        """
