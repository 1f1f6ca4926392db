"""The `Context` that a plugin's `setup` fills."""

import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import trio
from msgspec import Struct

from instar._idl import describe
from instar.messages import Event
from instard.backend import Backend
from instard.config.addresses import parse_address
from instard.config.commands import resolve_command
from instard.config.model import Hook
from instard.metrics.registry import DEFAULT_BUCKETS, Counter, Gauge, Histogram, Registry
from instard.plugin import API_VERSION, Gpu

T = TypeVar("T")
StreamHandler = Callable[[trio.SocketStream], Awaitable[None]]

_MEMBER = re.compile(r"([A-Za-z][A-Za-z0-9]*(?:\.[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*)+)\.([A-Z][A-Za-z0-9]*)")
_RESERVED_INTERFACES = ("io.instar", "org.varlink.service")


class PluginMethod(Struct):
    handler: Callable[[Any, Any], Awaitable[Any]]
    request: type[Struct]
    reply: type[Struct]
    admins_only: bool


class Offer(Struct):
    """What one plugin has registered."""

    name: str
    state_dir: Path
    sealed: bool = False
    callbacks: list[Callable[[Event], Awaitable[None] | None]] = []
    tasks: list[Callable[[], Awaitable[None]]] = []
    methods: dict[str, dict[str, PluginMethod]] = {}
    errors: dict[str, dict[str, type[Struct]]] = {}
    listeners: dict[str, StreamHandler] = {}
    backends: dict[str, Backend] = {}
    hooks: list[Hook] = []
    gpus: dict[str, Gpu] = {}
    notifiers: list[Callable[[str], bool]] = []
    checks: list[Callable[[], Iterable[str]]] = []

    def describe(self, interface: str) -> str:
        methods = {name: (method.request, method.reply) for name, method in self.methods[interface].items()}
        return describe(interface, methods, self.errors.get(interface, {}))


class PluginContext:
    def __init__(
        self, offer: Offer, options: Mapping[str, Any], config_dir: str, registry: Registry, was_applied: bool = False
    ) -> None:
        self.was_applied = was_applied
        self.api_version = API_VERSION
        self.name = offer.name
        self.options = options
        self.config_dir = Path(config_dir)
        self.state_dir = offer.state_dir
        self.log = logging.getLogger(f"plugin.{offer.name}")
        self._registry = registry
        self._offer = offer

    def on_event(self, callback: Callable[[Event], Awaitable[None] | None]) -> None:
        self._check(callback, "event")
        self._offer.callbacks.append(callback)

    def add_task(self, task: Callable[[], Awaitable[None]]) -> None:
        self._check(task)
        self._offer.tasks.append(task)

    def add_method(
        self,
        name: str,
        handler: Callable[[Any, Any], Awaitable[Any]],
        *,
        request: type[Any],
        reply: type[Any],
        admins_only: bool = True,
    ) -> None:
        self._check(handler, "request", "caller")
        interface, member = _split(name)
        _put(
            self._offer.methods.setdefault(interface, {}),
            member,
            PluginMethod(handler, request, reply, admins_only),
        )
        self._offer.describe(interface)  # So that a type that Varlink lacks fails here.

    def add_error(self, name: str, parameters: type[Struct]) -> None:
        self._check()
        interface, member = _split(name)
        _put(self._offer.errors.setdefault(interface, {}), member, parameters)

    def add_listener(self, address: str, handler: StreamHandler) -> None:
        self._check(handler, "stream")
        _put(self._offer.listeners, parse_address(address, str(self.config_dir)), handler)

    def add_cgroup_backend(self, name: str, backend: Backend) -> None:
        self._check()
        if not isinstance(backend, Backend) or name == "auto" or not re.fullmatch(r"[\w-]+", name):
            raise ValueError("a backend is an instance of instard.plugin.Backend, with a one-word name")
        _put(self._offer.backends, name, backend)

    def add_hook(self, event: str, command: Sequence[str], *, timeout: float = 30.0) -> None:
        self._check()
        words = resolve_command(command if isinstance(command, str) else list(map(str, command)), str(self.config_dir))
        self._offer.hooks.append(msgspec.convert({"event": event, "command": words, "timeout": timeout}, Hook))

    def add_gpu(self, gpu: Gpu) -> None:
        self._check()
        _put(self._offer.gpus, f"c {gpu.major}:{gpu.minor}", gpu)

    def add_notifier(self, reaches: Callable[[str], bool]) -> None:
        self._check(reaches, "user")
        self._offer.notifiers.append(reaches)

    def add_check(self, check: Callable[[], Iterable[str]]) -> None:
        self._check(check)
        self._offer.checks.append(check)

    def counter(self, name: str, help: str, labels: Sequence[str] = ()) -> Counter:
        return self._registry.counter(self._metric(name), help, labels)

    def gauge(self, name: str, help: str, labels: Sequence[str] = ()) -> Gauge:
        return self._registry.gauge(self._metric(name), help, labels)

    def histogram(
        self, name: str, help: str, labels: Sequence[str] = (), buckets: Sequence[float] = DEFAULT_BUCKETS
    ) -> Histogram:
        return self._registry.histogram(self._metric(name), help, labels, buckets)

    def _metric(self, name: str) -> str:
        self._check()
        if name.startswith(("instar_", "process_")):
            raise ValueError(f"metrics named like {name} are the daemon's own; choose another prefix")
        return name

    def _check(self, function: Any = None, *arguments: str) -> None:
        if self._offer.sealed:
            raise RuntimeError("a plugin can register things only during setup()")
        if inspect.iscoroutine(function) or (function is not None and not callable(function)):
            raise TypeError(f"expected a function, got {function!r}; pass it without calling it")
        try:
            inspect.signature(function or (lambda: None)).bind(*arguments)
        except ValueError:
            pass  # Some built-in functions have no signature.
        except TypeError:
            raise TypeError(f"{function!r} must take the arguments ({', '.join(arguments)})") from None


def _split(name: str) -> tuple[str, str]:
    if not (match := _MEMBER.fullmatch(name)) or match[1] in _RESERVED_INTERFACES:
        raise ValueError(f"{name!r} must name an interface of your own and a member, as in org.example.audit.Count")
    return match[1], match[2]


def _put(table: dict[str, T], name: str, value: T) -> None:
    if name in table:
        raise ValueError(f"{name} is registered twice")
    table[name] = value
