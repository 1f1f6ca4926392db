"""A service is a wanted `Target`, and a `Slot` for each instance that there is. An instance is a job.

It has a `live` target, and during a deploy a `next` one. The store holds these structs, so as for jobs, a field is only
ever added, and keeps its stored name. The first release would drop those about proxies, so a proxy bars a downgrade.
"""

from msgspec import Struct, field

from instard.config.services import Service as Settings

A_GPU = "a GPU"  # What a service may wait for, besides another service.


class Shape(Struct, frozen=True):
    """What a proxy is started with. All else is steered, so releases with the same shape share one."""

    mode: str
    listen: list[str]
    trusted: list[str]


class Target(Struct, omit_defaults=True):
    release: int  # Targets with the same release have the same instances.
    settings: Settings
    cwd: str | None  # Resolved.
    count: int
    stopped_by: str | None = None
    configured: Settings | None = None  # What the config says, if a rollback has brought other settings back.
    is_proven: bool = False  # A rollback's, which needs neither a canary nor a watch.
    left: list[str] = []  # The resolved cwds that rollbacks have left. Only `restart` follows the link to one.
    watched_until: float | None = None
    relapse: str | None = None  # What has happened to it while it was watched, for which it is to be taken back.

    @property
    def wanted(self) -> int:
        return 0 if self.stopped_by else self.count

    @property
    def as_configured(self) -> Settings:
        return self.configured or self.settings

    def holds_against(self, cwd: str | None) -> bool:
        return cwd in self.left and cwd != self.cwd

    @property
    def shape(self) -> Shape | None:
        """That of the proxy which it wants."""
        settings = self.settings
        if not settings.proxy or not self.wanted:
            return None
        return Shape(settings.proxy, settings.listen, settings.trusted_proxies)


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
    is_suspended: bool = False
    warning: str | None = None
    # The rest is for an instance behind a proxy.
    port: int | None = None
    address: str | None = None  # Where it has been seen to listen, with a socket of its own.
    is_displaced: bool = False  # The last probe found somebody else there.
    drain: float = 0.0  # Copied from its target.
    withdrawn: float | None = None  # Since when no proxy gives it requests, once it is retiring.
    is_drained: bool = False

    @property
    def is_ready(self) -> bool:
        return self.settled and not self.retiring and (self.is_up or self.status == 0)

    @property
    def can_serve(self) -> bool:
        return self.is_ready and self.address is not None and not (self.is_suspended or self.is_displaced)


class Proxy(Struct, omit_defaults=True):
    """An HAProxy, which is a job."""

    shape: Shape
    drain: float = 0.0
    job: str | None = None
    is_up: bool = False  # It has been steered.
    problem: str | None = None
    failures: int = 0  # Jobs in a row that did not last.
    retry_at: float = 0.0
    retiring: bool = False
    withdrawn: float | None = None  # Since when it accepts no connection.
    is_drained: bool = False


class Count(Struct, frozen=True, array_like=True):
    requests: int = 0  # With those whose connection was not taken.
    answers: int = 0  # With a status from 200 on.
    errors: int = 0  # Of the answers.
    broken: int = 0
    interim: int = 0


class Traffic(Struct, frozen=True):
    """Between a proxy and an address. Its count may go back to earlier instances."""

    weight: int  # 0 if it gets no requests.
    open: int
    count: Count
    is_down: bool = False  # It takes no connection.


class Reading(Struct, frozen=True):
    """What a proxy says once it has been steered."""

    is_withdrawn: bool
    connections: int
    requests: int
    traffic: dict[str, Traffic]  # By address.


class Trial(Struct, omit_defaults=True):
    """A canary that has begun."""

    began: float
    baseline: dict[str, Count]  # What each proxy had counted for each new instance by then.
    closed: float | None = None  # Since when it gets no more requests.
    outcome: str | None = None  # Set once it has passed.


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
    proxies: list[Proxy] = []
    trial: Trial | None = None
    had_proxy: bool = False  # Which has made its sockets non-blocking.
    was_ready: bool = False  # As its last event said.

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
        target = self.newest
        return target is None or (self.has_instances(target) and self.has_proxy(target) and not self.awaits_canary)

    def has_instances(self, target: Target) -> bool:
        ready = {slot.index for slot in self.slots if slot.release == target.release and slot.is_ready}
        return ready >= set(range(target.wanted))

    def has_deployed(self, target: Target) -> bool:
        """An instance that the deploy did not start, or did not have to, does not count against it."""
        slots = {slot.index: slot for slot in self.slots if slot.release == target.release and not slot.retiring}
        wanted = map(slots.get, range(target.wanted))
        return all(slot is not None and (slot.deploy != self.deploy or slot.is_ready) for slot in wanted)

    def has_proxy(self, target: Target) -> bool:
        """Also true if it wants none."""
        shape = target.shape
        return shape is None or any(each.shape == shape and each.is_up and not each.retiring for each in self.proxies)

    def serving(self, target: Target | None) -> list[Slot]:
        """Its instances that a proxy may give requests."""
        return [slot for slot in self.slots if target and slot.release == target.release and slot.can_serve]

    @property
    def wants_canary(self) -> bool:
        """With no old instance to take the rest of the requests, there is no share to give."""
        live, next = self.live, self.next
        if not (live and next and next.settings.canary and next.wanted) or next.is_proven:
            return False
        if live.release == next.release or live.settings.proxy != "http":
            return False
        return self.trial is not None or bool(self.serving(live))

    @property
    def awaits_canary(self) -> bool:
        return self.wants_canary and not (self.trial and self.trial.outcome)

    @property
    def has_processes(self) -> bool:
        return any(slot.job for slot in self.slots) or any(proxy.job for proxy in self.proxies)

    @property
    def is_empty(self) -> bool:
        return not self.slots and not self.proxies

    @property
    def uses_proxy(self) -> bool:
        targets = (self.live, self.next)
        has_ports = any(slot.port for slot in self.slots)
        return has_ports or bool(self.proxies) or any(target and target.settings.proxy for target in targets)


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
