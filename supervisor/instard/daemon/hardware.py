"""Following what can change under a running daemon: the GPUs, and the limits of the cgroup around it.

Neither procfs nor sysfs announces a change. So that an idle daemon never wakes, we look when a call depends on the
answer, and poll only while something waits.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import trio

from instard.cgroups.trees import Trees
from instard.daemon.load import Loaded
from instard.gpus.pool import GpuPool
from instard.gpus.stock import Stock
from instard.rpc.calls import Call, Handler
from instard.store import Store
from instard.worker import Alarm, Worker

log = logging.getLogger(__name__)

_FRESH_SECONDS = 1.0
_BOOT_SECONDS, _CALM_SECONDS = 180.0, 10.0  # Drivers come during the boot, so after it we poll less often.


class Hardware(Worker):
    def __init__(
        self, loaded: Loaded, pool: GpuPool, trees: Trees, store: Store, on_change: Callable[[], None]
    ) -> None:
        self._loaded = loaded
        self._pool = pool
        self._trees = trees
        self._queue = store.queue
        self._on_change = on_change
        self._fingerprint = loaded.gpu_fingerprint
        self._looked_at = -math.inf
        self._calm_at = math.inf
        self.alarm = Alarm()
        pool.restock(loaded.stock)

    def check_before(self, handler: Handler) -> Handler:
        def handle(call: Call, request: Any) -> Any:
            if getattr(request, "gpus", None) or time.monotonic() > self._looked_at + _FRESH_SECONDS:
                self._look()
            self._poll_later()
            return handler(call, request)

        return handle

    def resume(self, nursery: trio.Nursery) -> None:
        _log_awaited(self._pool.stock, Stock())
        self._calm_at = time.monotonic() + _BOOT_SECONDS
        self._poll_later()

    def _poll_later(self) -> None:
        now = time.monotonic()
        self.alarm.set(now + (_FRESH_SECONDS if now < self._calm_at else _CALM_SECONDS))

    def work(self) -> None:
        self.alarm.clear()
        has_gpu_service = any(service.gpus for service in self._loaded.config.services.values())
        if self._pool.stock.awaited or has_gpu_service or not self._queue.is_empty():
            self._look()
            self._poll_later()

    def on_failure(self, error: Exception) -> None:
        log.error("cannot read the queue: %s; trying again", error)

    def _changed(self) -> None:
        self._queue.alarm.ring()
        self._on_change()

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        try:
            if self._trees.measure():
                self._changed()
            fingerprint = self._loaded.take_fingerprint()
            if fingerprint == self._fingerprint:
                return
            found = self._loaded.survey()
        except OSError as error:
            log.warning("cannot look for GPUs: %s; trying again", error)
            return
        before, self._fingerprint = self._pool.stock, fingerprint
        _log_awaited(found, before)
        if found.bookable.keys() != before.bookable.keys():
            log.info("GPUs to book: %s", " ".join(gpu.name for gpu in found.bookable.values()) or "none")
        self._pool.restock(found)
        self._changed()


def _log_awaited(found: Stock, before: Stock) -> None:
    for path, why in found.awaited.items():
        if path not in before.awaited:
            log.warning("waiting for the GPU %s: %s", path, why)
