"""What runs only while this generation holds the writer's lock."""

import logging
import time
from collections.abc import Callable

import trio

from instard.daemon.exit import crash
from instard.daemon.front_link import Front
from instard.daemon.loop import Loop
from instard.plugins.host import PluginHost
from instard.runner.keeper import Keeper
from instard.store import Store

log = logging.getLogger(__name__)

_ATTACH_SECONDS = 5.0


class Writer:
    def __init__(
        self, nursery: trio.Nursery, store: Store, front: Front, loop: Loop, keeper: Keeper, plugins: PluginHost
    ) -> None:
        self._nursery = nursery
        self._store = store
        self._front = front
        self._loop = loop
        self._keeper = keeper
        self._plugins = plugins
        self._scope: trio.CancelScope | None = None
        self._unwound: trio.Event | None = None
        self._plugins_run = False
        self._epoch = 0

    def warm_up(self) -> None:
        self._loop.warm_up()

    async def acquire(self, on_locked: Callable[[int], None] = lambda holder: None) -> None:
        while not self._store.is_writer:
            self._front.exit_if_dead()
            holder = self._store.try_acquire()
            if holder is not None:
                on_locked(holder)
                await trio.sleep(0.01)
        if not self._epoch:
            self._plugins.mark_start()
        # Holders follow one another, so this rises without a write, also when the store is replaced.
        self._epoch = time.monotonic_ns()

    async def resume(self, *, attach_first: bool = False) -> None:
        """Start whatever is stopped. With `attach_first`, no call sees a job that ended while no daemon ran."""
        if self._scope is None:
            if self._unwound is not None:
                await self._unwound.wait()
            self._scope, self._unwound = trio.CancelScope(), trio.Event()
            self._nursery.start_soon(self._run, self._scope, self._unwound, attach_first)
        if not self._plugins_run:
            self._plugins_run = True
            self._nursery.start_soon(self._plugins.run)

    async def _run(self, scope: trio.CancelScope, unwound: trio.Event, attach_first: bool) -> None:
        with scope:
            try:
                async with trio.open_nursery() as nursery:
                    self._loop.resume(nursery)
                    nursery.start_soon(self._keeper.run, self._epoch)
                    if attach_first:
                        with trio.move_on_after(_ATTACH_SECONDS):
                            await self._keeper.attached()
                    await self._loop.run()
            except Exception:
                crash()  # It exits here, because unwinding would wait for the plugins.
        unwound.set()

    def on_plugin_failure(self, callback: Callable[[str], None]) -> None:
        self._plugins.on_failure = callback

    async def stop_plugins(self) -> None:
        """Our own calls are served meanwhile, so this adds nothing to the pause."""
        self._plugins_run = False
        if not await self._plugins.stop():
            log.warning("a plugin ignores its cancellation; going on without it")

    def suspend(self) -> None:
        """From this instant no call is executed and nothing is written."""
        if self._scope:
            self._scope.cancel()
            self._scope = None
        self._keeper.suspend()
        self._store.release()
