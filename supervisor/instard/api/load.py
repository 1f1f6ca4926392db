"""The GetLoad method. Nothing is measured while nobody asks."""

import logging
import math
import os
import time

import trio

from instar import messages as m
from instar.text import to_wire
from instard.cgroups.files import read_words
from instard.gpus import meters
from instard.rpc.calls import Call, Wait
from instard.scheduler.reservations import Reservations
from instard.store import Store

log = logging.getLogger(__name__)

_READ = "the GPUs have been read, or take too long"
_FRESH_SECONDS, _WAIT_SECONDS, _STALE_SECONDS = 1.0, 3.0, 15.0
_BUSY_COLUMNS = (1, 2, 3, 6, 7)  # Of /proc/stat: user, nice, system, irq and softirq.


class LoadMethod:
    def __init__(self, store: Store, reservations: Reservations) -> None:
        self._store = store
        self._reservations = reservations
        self._readings: dict[str, meters.Reading] = {}
        self._read_at = -math.inf
        self._is_reading = False  # One at a time, so a driver that hangs costs one thread.
        self._is_late = False

    def get_load(self, call: Call, request: m.Nothing) -> m.Load | Wait:
        age = time.monotonic() - self._read_at
        if self._reservations.pool and age > _FRESH_SECONDS and not self._is_late:
            if not self._is_reading:
                self._is_reading = True
                trio.lowlevel.spawn_system_task(self._read_gpus)
            return Wait(_READ)
        stat, words = read_words("/proc", "stat"), read_words("/proc", "meminfo")
        total, available = (int(words[words.index(name) + 1]) * 1024 for name in ("MemTotal:", "MemAvailable:"))
        return m.Load(
            host=to_wire(os.uname().nodename),
            now_monotonic=time.monotonic(),
            cpus=os.cpu_count() or 1,
            cpu_seconds=sum(int(stat[column]) for column in _BUSY_COLUMNS) / os.sysconf("SC_CLK_TCK"),
            memory_bytes=total,
            used_memory_bytes=total - available,
            gpus=self._gpus(self._readings if age < _STALE_SECONDS else {}),
        )

    def _gpus(self, readings: dict[str, meters.Reading]) -> list[m.GpuLoad]:
        pool, gpus = self._reservations.pool, []
        booked, reserved = self._store.bookings.gpu_users(), self._reservations.holders()
        for key in pool.free(set()):
            gpu = m.GpuLoad(pool.stock.bookable[key].name, service=reserved.get(key))
            if key in booked and (record := self._store.jobs.get(booked[key])):
                gpu.job, gpu.user, gpu.service = record.job.id, record.job.user, record.job.service
            reading = readings.get(key, meters.Reading())
            gpu.busy = None if reading.percent is None else reading.percent / 100
            gpu.used_memory_bytes, gpu.memory_bytes = reading.used_bytes, reading.total_bytes
            gpus.append(gpu)
        return gpus

    async def _read_gpus(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_waiting)
            try:
                stock = self._reservations.pool.stock
                self._readings = await trio.to_thread.run_sync(meters.read, stock, abandon_on_cancel=True)
            except Exception:  # It would end the daemon from a system task, as when no thread can start.
                log.exception("cannot read how busy the GPUs are")
                self._readings = {}
            nursery.cancel_scope.cancel()
        self._read_at, self._is_reading, self._is_late = time.monotonic(), False, False
        self._store.notifier.notify(_READ)

    async def _stop_waiting(self) -> None:
        await trio.sleep(_WAIT_SECONDS)
        self._is_late = True
        self._store.notifier.notify(_READ)
