"""A service is a wanted `Target`, and a `Slot` for each instance that there is. An instance is a job.

It has a `live` target, and during a deploy a `next` one. The store holds these structs, so as for jobs, a field is only
ever added, and keeps its stored name.
"""

from msgspec import Struct, field

from instard.config.services import Service as Settings

A_GPU = "a GPU"  # What a service may wait for, besides another service.


class Target(Struct, omit_defaults=True):
    release: int  # Targets with the same release have the same instances.
    settings: Settings
    cwd: str | None  # Resolved.
    count: int
    stopped_by: str | None = None

    @property
    def wanted(self) -> int:
        return 0 if self.stopped_by else self.count


class Slot(Struct, omit_defaults=True):
    release: int
    index: int
    # These two are copied from its target, which it may outlive.
    listen: list[str] = []
    stop: tuple[int, float, bool] = (15, 10.0, True)
    deploy: int | None = field(default=None, name="roll")  # The deploy whose verdict hangs on it.
    job: str | None = None
    last: str | None = None  # The job that it had before.
    is_up: bool = False
    ready_since: float | None = None
    settled: bool = False
    is_late: bool = False  # A probe has failed after its time to get ready.
    strikes: int = 0  # Health checks that have failed in a row.
    problem: str | None = None
    probe_said: str = ""  # For admins only, unlike `problem`.
    failures: int = 0  # Jobs in a row that did not last.
    restarts: int = 0
    retry_at: float = 0.0
    status: int | None = None  # Set once it has ended for good.
    retiring: bool = False
    lacks: str | None = None  # What the node has yet to give it: an address, or GPUs.
    revived: bool = False  # It had ended for good, and `start` gives it one more try.

    @property
    def is_ready(self) -> bool:
        return self.settled and not self.retiring and (self.is_up or self.status == 0)


class Service(Struct, omit_defaults=True):
    name: str
    boot: str
    live: Target | None = None
    next: Target | None = None  # None in a deploy that removes the service.
    deploy: int | None = field(default=None, name="roll")
    cleared: bool = False  # The services that `next` comes after have been ready.
    failure: str | None = None  # Why `next` cannot be kept.
    waits_for: str | None = None
    slots: list[Slot] = []
    forwarded: tuple[int, int] | None = None  # An offset in its log, and the bytes sent of the entry there.
    # The index that last ran on each device.
    reserved_gpus: dict[str, int] = field(default_factory=dict, name="held_gpus")

    @property
    def newest(self) -> Target | None:
        return self.next or self.live

    def target_of(self, slot: Slot) -> Target | None:
        return next((each for each in (self.next, self.live) if each and each.release == slot.release), None)

    def current(self) -> list[Slot]:
        """For each index, the instance that a name such as web:0 stands for."""
        ranked = sorted(self.slots, key=lambda slot: (slot.index, bool(slot.job), not slot.retiring, slot.release))
        return list({slot.index: slot for slot in ranked}.values())

    @property
    def is_ready(self) -> bool:
        if (target := self.newest) is None:
            return True
        ready = {slot.index for slot in self.slots if slot.release == target.release and slot.is_ready}
        return ready >= set(range(target.wanted))


class Deploy(Struct, omit_defaults=True):
    """The all-or-nothing change of some services from `live` to `next`."""

    id: int
    names: list[str]
    boot: str
    deadline: float  # For the verdict, and after that for what follows from it.
    of_reconfigure: bool = False
    verdict: str | None = None  # applied or rolled_back
    message: str = ""
    closed: bool = False
