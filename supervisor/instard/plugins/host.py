"""Runs what plugins offer, for as long as this generation serves."""

import contextlib
import functools
import inspect
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec
import trio

from instar.errors import CallError
from instar.messages import Event, Finding
from instard.errors import refusal
from instard.metrics.registry import Registry
from instard.plugin import Caller
from instard.plugins.context import Offer, PluginMethod, StreamHandler
from instard.plugins.loader import format_error
from instard.rpc.calls import Call, Interface, Method, Wait
from instard.rpc.listeners import Listeners
from instard.rpc.varlink import ANSWER, encode_error, encode_reply
from instard.store import Store, StoreError, topics

log = logging.getLogger(__name__)

_RUN_FOR_CLIENTS = ("connection handler", "method", "notifier", "check")
MAX_CONNECTIONS = 64  # For each listener.
_OPEN = "plugins open"
_IDLE = "plugins idle"
_EVENT_BATCH = 64


class PluginHost:
    def __init__(
        self, offers: list[Offer], store: Store, listeners: Listeners, registry: Registry, grace: float
    ) -> None:
        self._grace = grace
        self._offers = offers
        self._store = store
        self._events = store.events
        self._notifier = store.notifier
        self._listeners = listeners
        self._failures = registry.counter("instar_plugin_errors_total", "Exceptions from plugins.", ["plugin"])
        self._background = trio.CancelScope()
        self._calls: trio.Nursery | None = None  # Only while new work may begin.
        self._busy: set[trio.CancelScope] = set()
        self._runs = 0  # More than one if a plugin ignored its cancellation.
        self._start_cursor = 0
        self.on_failure: Callable[[str], None] = lambda message: None

    def interfaces(self) -> Iterator[Interface]:
        for offer in self._offers:
            for interface, methods in offer.methods.items():
                steps = {
                    name: Method(
                        method.request,
                        functools.partial(self._step, offer, f"{interface}.{name}", method),
                        method.admins_only,
                    )
                    for name, method in methods.items()
                }
                yield Interface(interface, offer.describe(interface), steps)

    def can_notify(self, user: str) -> bool:
        for offer in self._offers:
            with self._guard(offer, "notifier"):
                if any(reaches(user) for reaches in offer.notifiers):
                    return True
        return False

    def findings(self) -> list[Finding]:
        found: list[Finding] = []
        for offer in self._offers:
            for check in offer.checks:
                with self._guard(offer, "check"):
                    found += [Finding("plugin", "warning", f"{offer.name}: {warning}") for warning in check()]
        return found

    def mark_start(self) -> None:
        """A new plugin's events begin here, before the first call is served."""
        self._start_cursor = self._events.latest()

    def forget_dropped(self) -> None:
        names = {offer.name for offer in self._offers if offer.callbacks}
        cursors = self._cursors()
        if set(cursors) - names:
            with self._store.transaction():
                self._store.facts.put("plugin_cursors", {name: cursors[name] for name in names & set(cursors)})

    async def run(self) -> None:
        """Returns after `stop`."""
        self._runs += 1
        try:
            async with trio.open_nursery() as calls:
                self._calls = calls
                self._notifier.notify(_OPEN)
                with trio.CancelScope() as self._background:
                    async with trio.open_nursery() as background:
                        for offer in self._offers[1:]:
                            self._start(offer, background, calls)
                        await trio.sleep_forever()
        finally:
            self._runs -= 1
            self._notifier.notify(_IDLE)

    def _start(self, offer: Offer, background: trio.Nursery, calls: trio.Nursery) -> None:
        with self._guard(offer, "state folder"):
            os.makedirs(offer.state_dir, exist_ok=True)
        for task in offer.tasks:
            background.start_soon(self._keep_running, offer, task)
        if offer.callbacks:
            background.start_soon(self._deliver, offer)
        for address, handler in offer.listeners.items():
            background.start_soon(self._accept, offer, self._listeners.sockets[address], handler, calls)

    async def stop(self) -> bool:
        """Cancel tasks now, and calls after the grace. Returns False if something ignores that."""
        grace = self._grace
        self._calls = None
        self._background.cancel()
        for _ in range(2):
            with trio.move_on_after(grace):
                while self._runs:
                    await self._notifier.wait(_IDLE)
            for scope in self._busy:
                scope.cancel()
            grace = max(grace, 1)
        return not self._runs

    @contextlib.contextmanager
    def _guard(self, offer: Offer, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            group = error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", [error])
            cancelled, rest = group.split(trio.Cancelled)
            if rest is not None:
                message = f"plugin {offer.name}: its {what} failed:\n{format_error(error)}"
                log.error("%s", message)
                self._failures.inc(offer.name)
                if what not in _RUN_FOR_CLIENTS:  # A client must not decide a verdict.
                    self.on_failure(message)
            if cancelled is not None:
                raise cancelled from None

    @contextlib.contextmanager
    def _granted_grace(self) -> Iterator[None]:
        with trio.CancelScope(shield=True) as scope:
            self._busy.add(scope)
            try:
                yield
            finally:
                self._busy.discard(scope)

    async def _keep_running(self, offer: Offer, task: Callable[[], Awaitable[None]]) -> None:
        delay = 1.0
        while True:
            with self._guard(offer, "task"):
                await task()
                return
            await trio.sleep(delay)
            delay = min(delay * 2, 60)

    def _cursors(self) -> dict[str, int]:
        return self._store.facts.get("plugin_cursors", dict[str, int], {})

    async def _deliver(self, offer: Offer) -> None:
        cursor = self._cursors().get(offer.name, self._start_cursor)
        if offer.name not in self._cursors():
            self._remember(offer, cursor)
        while True:
            await trio.lowlevel.checkpoint()
            if not (rows := self._events.after(cursor, _EVENT_BATCH)):
                await self._notifier.wait(topics.EVENTS)
                continue
            if rows[0][0] != cursor + 1:
                log.error("plugin %s fell behind, and misses %d events", offer.name, rows[0][0] - cursor - 1)
            try:
                for number, body in rows:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    try:
                        event = msgspec.json.decode(body or b"", type=Event)
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        log.error("plugin %s misses event %d, which cannot be read", offer.name, number)
                    else:
                        await self._notify(offer, event)
                    cursor = number
            finally:
                self._remember(offer, cursor)

    async def _notify(self, offer: Offer, event: Event) -> None:
        with self._granted_grace():  # A handoff then repeats no event; only a crash does.
            for callback in offer.callbacks:
                with self._guard(offer, "event callback"):
                    result = callback(event)
                    if inspect.isawaitable(result):
                        await result
            return
        await trio.lowlevel.checkpoint()  # The grace ran out, so this raises and the event is sent again.

    def _remember(self, offer: Offer, cursor: int) -> None:
        if self._store.is_writer:
            with contextlib.suppress(StoreError), self._store.transaction():
                self._store.facts.put("plugin_cursors", {**self._cursors(), offer.name: cursor})

    async def _accept(self, offer: Offer, listener: socket.socket, handler: StreamHandler, calls: trio.Nursery) -> None:
        slots = trio.Semaphore(MAX_CONNECTIONS)

        async def serve(sock: socket.socket) -> None:
            with trio.socket.from_stdlib_socket(sock) as connected, self._granted_grace():  # noqa: SIM117
                with self._guard(offer, "connection handler"), contextlib.suppress(trio.BrokenResourceError):
                    await handler(trio.SocketStream(connected))
            slots.release()

        while True:
            await slots.acquire()
            await trio.lowlevel.wait_readable(listener)
            try:
                calls.start_soon(serve, listener.accept()[0])
            except OSError:
                slots.release()
                await trio.sleep(0.05)

    def _step(self, offer: Offer, name: str, method: PluginMethod, call: Call, request: Any) -> Wait:
        if call.progress.get("started") not in (None, os.getpid()):
            raise refusal("Interrupted", f"{name} was cut short by a reconfigure")
        if "started" not in call.progress:
            if self._calls is None:
                return Wait(_OPEN, outlives_peer=True)
            call.progress["started"] = os.getpid()
            self._calls.start_soon(self._call, offer, name, method, call, request)
        return Wait(id(call.progress))

    async def _call(self, offer: Offer, name: str, method: PluginMethod, call: Call, request: Any) -> None:
        problem = refusal("Interrupted", f"{name} outlasted reconfigure.plugin_grace, and was cancelled")
        frame, result = encode_error(problem), "error"
        with self._granted_grace(), self._guard(offer, "method"):
            try:
                reply = await method.handler(request, Caller(call.caller.uid, call.caller.name, call.caller.is_admin))
                if not isinstance(reply, method.reply):
                    raise TypeError(f"{name} must return {method.reply.__name__}, not {reply!r}")
                msgspec.convert(msgspec.to_builtins(reply), method.reply)  # Structs do not check their fields.
                frame, result = encode_reply(reply), "ok"
            except CallError as error:
                qualified = error.name if "." in error.name else f"{name.rpartition('.')[0]}.{error.name}"
                frame = encode_error(CallError(qualified, error.parameters))
            except (Exception, SystemExit) as error:
                frame = encode_error(refusal("InternalError", f"{name} raised {type(error).__name__}"))
                raise
        call.progress[ANSWER] = (frame.decode(), name, result)
        self._notifier.notify(id(call.progress))
