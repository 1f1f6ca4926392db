"""The plugin API. A plugin is a module with `def setup(context: Context) -> None`.

`setup` runs while a generation loads, also for a dry run and `instard --check`, so it only reads and
registers. Tasks, callbacks and handlers run in the daemon's trio loop, and only while it serves.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import trio
from msgspec import Struct

from instar.errors import CallError
from instar.messages import Event
from instard.backend import Backend, Group, Leader, Site, Support
from instard.metrics.registry import DEFAULT_BUCKETS, Counter, Gauge, Histogram

__all__ = [
    "API_VERSION",
    "Backend",
    "CallError",
    "Caller",
    "Context",
    "Counter",
    "Event",
    "Gauge",
    "Gpu",
    "Group",
    "Histogram",
    "Leader",
    "SetupError",
    "Site",
    "Support",
]

API_VERSION = 1

_Request = TypeVar("_Request", bound=Struct)
_Reply = TypeVar("_Reply", bound=Struct)


class SetupError(Exception):
    """From `setup`, for what the admin must mend. It is shown with its place in the config, and no traceback."""


class Caller(Struct, frozen=True):
    uid: int
    name: str
    is_admin: bool


class Gpu(Struct, frozen=True):
    """A character device that one job at a time may have."""

    name: str  # For people, such as /dev/nvidia0.
    major: int
    minor: int
    index: int  # CUDA's number for it when no GPU is hidden.
    uuid: str | None = None
    vendor: str | None = None  # With "amd", jobs get ROCm's variables for it, and `index` is ROCm's number.


class Context(Protocol):
    """What `setup` is given. Registering after `setup` has returned is an error."""

    api_version: int
    name: str
    options: Mapping[str, Any]
    config_dir: Path  # Of the file that names the plugin: the base for relative paths in `options`.
    state_dir: Path  # The plugin's own. It exists once the generation serves.
    log: logging.Logger
    was_applied: bool  # This config has served before, as in a restart after a crash, which `setup` should not fail.

    def on_event(self, callback: Callable[[Event], Awaitable[None] | None]) -> None:
        """Each event reaches `callback` at least once and in order, across handoffs and crashes."""

    def add_task(self, task: Callable[[], Awaitable[None]]) -> None:
        """Cancelled at the switch, and started afresh after a rollback or an exception."""

    def add_method(
        self,
        name: str,
        handler: Callable[[_Request, Caller], Awaitable[_Reply]],
        *,
        request: type[_Request],
        reply: type[_Reply],
        admins_only: bool = True,
    ) -> None:
        """`name` includes an interface of the plugin's own, as in `org.example.audit.Count`."""

    def add_error(self, name: str, parameters: type[Struct]) -> None:
        """Describe a `CallError` that the methods of that interface raise."""

    def add_listener(self, address: str, handler: Callable[[trio.SocketStream], Awaitable[None]]) -> None:
        """`host:port` or a socket's path. The socket crosses handoffs, so no connection is refused."""

    def add_cgroup_backend(self, name: str, backend: Backend) -> None:
        """Makes `[cgroup] backend = "NAME"` available."""

    def add_hook(self, event: str, command: Sequence[str], *, timeout: float = 30.0) -> None:
        """As `[[hooks]]` in the config, and after those."""

    def add_gpu(self, gpu: Gpu) -> None:
        """One more for the queue to book."""

    def add_notifier(self, reaches: Callable[[str], bool]) -> None:
        """Promises to tell each user that it `reaches` when a job with `notify` ends. Others are refused `notify`."""

    def add_check(self, check: Callable[[], Iterable[str]]) -> None:
        """What `check` returns are warnings of `instar doctor`, which any user can run."""

    def counter(self, name: str, help: str, labels: Sequence[str] = ()) -> Counter: ...

    def gauge(self, name: str, help: str, labels: Sequence[str] = ()) -> Gauge: ...

    def histogram(
        self, name: str, help: str, labels: Sequence[str] = (), buckets: Sequence[float] = DEFAULT_BUCKETS
    ) -> Histogram: ...
