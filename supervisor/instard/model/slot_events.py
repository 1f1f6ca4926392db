"""What a review of a service is told, and what it can ask for."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from instar.messages import Limits
from instard.model.effects import Change
from instard.model.job import Record
from instard.model.service import Proxy, Slot, Target


class Surroundings(Struct, frozen=True):
    """All that a service's review may know beside the service and the time."""

    jobs: Mapping[str, Record] = {}  # The jobs of its slots and proxies.
    notified: Mapping[str, float] = {}  # When each of those sent READY=1.
    unready: Collection[str] = ()  # The services that it comes after, and that are not ready.
    halt_grace: float | None = None  # Once this is set, no instance is wanted.
    needed_by: str | None = None  # In a halt, a service that comes after it and still runs.
    may_start: bool = True


class Spawn(Change, frozen=True):
    """Make a job for the slot. This is answered by `Spawned` or `Lacks`."""

    slot: Slot
    target: Target


class SpawnProxy(Change, frozen=True):
    """Make a job for the proxy. This is answered by `Spawned` or `Lacks`."""

    proxy: Proxy
    target: Target


class Relimit(Change, frozen=True):
    """Change the limits of a running instance. If that fails, it is answered by `LimitRefused`."""

    slot: Slot
    target: Target
    limits: Limits


class QuoteOutput(Change, frozen=True):
    """Add the last words of this job to the service's `failure`."""

    job: str


class CountRestart(Change, frozen=True):
    pass


class Unwanted(Struct, frozen=True):
    record: Record | None


class Runs(Struct, frozen=True):
    record: Record


class Ended(Struct, frozen=True):
    record: Record | None


class Spawned(Struct, frozen=True):
    job: str
    port: int | None = None


class Lacks(Struct, frozen=True):
    what: str


class LimitRefused(Struct, frozen=True):
    problem: str


class Probed(Struct, frozen=True):
    record: Record
    problem: str | None  # Its lines after the first are for admins.
    address: str | None = None  # Where an instance behind a proxy listens, if that is certain.
    is_displaced: bool = False  # Somebody else listens on its port.
