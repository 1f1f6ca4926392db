"""Beginning without a predecessor: a fresh start, or a restart after a crash."""

import logging
import signal
import time

import trio

from instard import linux
from instard.daemon.boot import Boot
from instard.daemon.cgroup_setup import CgroupSetup
from instard.daemon.generation import Generation
from instard.daemon.stop import Stop
from instard.daemon.writer import Writer
from instard.rpc.listeners import RPC, Listeners
from instard.store import StoreUnwritable

log = logging.getLogger(__name__)

_STALE_HOLDER_SECONDS = 3.0


class Starter:
    def __init__(self, generation: Generation, writer: Writer, cgroups: CgroupSetup, listeners: Listeners) -> None:
        self._generation = generation
        self._writer = writer
        self._cgroups = cgroups
        self._listeners = listeners

    async def start(self, boot: Boot, stop: Stop, loaded_generation: int | None) -> None:
        is_restart = boot.mode != "start"
        linux.die_with_parent(0)
        self._listeners.adopt(RPC, "varlink", boot.rpc_fd)
        await self._take_lock()
        self._generation.look_again(loaded_generation)
        self._listeners.bind((), may_be_late=True)
        await self._cgroups.settle_at_start(may_wait=lambda: not is_restart and not stop.is_requested)
        while True:
            try:
                self._generation.commit_start(boot.mode, is_fresh=not is_restart or loaded_generation == 0)
                break
            except StoreUnwritable as error:
                if not is_restart or stop.is_requested:
                    raise
                log.error("cannot record the restart: %s; trying again", error)
                await trio.sleep(1)
        await self._writer.resume(attach_first=True)
        linux.release_free_memory()

    async def _take_lock(self) -> None:
        patience = time.monotonic() + _STALE_HOLDER_SECONDS

        def on_locked(holder: int) -> None:
            # Our front has the instance lock, so this daemon's front is dead, and it should have left.
            if holder and time.monotonic() > patience:
                log.warning("killing daemon %d, which outlived its front", holder)
                linux.signal_unless_gone(holder, signal.SIGKILL)

        await self._writer.acquire(on_locked)
