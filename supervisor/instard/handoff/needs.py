"""What a handoff needs of the daemon that runs it."""

from collections.abc import Callable
from typing import Protocol

from instar.messages import Attempt
from instard.handoff.link import Loaded, Offer


class Writer(Protocol):
    """The writer's lock, and all that runs only under it."""

    def warm_up(self) -> None: ...
    async def acquire(self) -> None: ...
    async def resume(self) -> None: ...
    def suspend(self) -> None: ...
    async def stop_plugins(self) -> None: ...
    def on_plugin_failure(self, callback: Callable[[str], None]) -> None: ...


class Front(Protocol):
    """The processes around a new daemon."""

    predecessor: int

    def say_ok(self) -> None: ...
    def promote(self) -> None: ...


class Preflight(Protocol):
    """Both raise LoadError."""

    async def check(self, offer: Offer) -> Loaded:
        """Whether this generation could serve, and what it would change."""

    def settle(self) -> None:
        """Make the cgroups ready, now that their handles have come."""


class Probation(Protocol):
    def begin(self, offer: Offer) -> None:
        """Raises LoadError."""

    def is_deploying(self) -> bool: ...
    def failure_so_far(self) -> str | None: ...
    async def failure(self) -> str: ...
    async def passed(self) -> None: ...

    def commit(self, attempt: int, pause: float | None, duration: float) -> Attempt:
        """Record the verdict. Raises StoreError."""
