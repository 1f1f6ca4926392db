"""The trio task that keeps a service's proxies on its routes, and records what they have counted.

It compares what a proxy says with what the store wants, so it has nothing to hand over, and a new proxy is no special
case.
"""

import contextlib
import time

import trio

from instard.errors import cause
from instard.model import proxies, routing
from instard.model.service import Reading, Service
from instard.model.slot_events import Surroundings
from instard.model.slots import Review
from instard.services import haproxy
from instard.services.instances import Instances
from instard.services.proxy_files import ProxyFiles
from instard.store import Store, StoreError

_SOON_SECONDS = 0.02
_TRIAL_SECONDS = 0.1
_CALM_SECONDS = 1.0
_ANSWER_SECONDS = 2.0
_HUNG_SECONDS = 10.0


def _pause(service: Service) -> float:
    if routing.is_urgent(service):
        return _SOON_SECONDS
    return _TRIAL_SECONDS if routing.is_on_trial(service) else _CALM_SECONDS


class Steering:
    def __init__(self, store: Store, instances: Instances, files: ProxyFiles) -> None:
        self._store = store
        self._instances = instances
        self._files = files
        self._changed: dict[str, trio.Event] = {}
        self.answers: dict[str, dict[str, int]] = {}  # What the newest proxy of each service has counted.

    def poke(self, name: str) -> None:
        if name in self._changed:
            self._changed[name].set()

    async def follow(self, name: str) -> None:
        silences: dict[str, float] = {}  # For how long we have tried each proxy in vain.
        try:
            while (service := self._store.services.peek(name)) and any(proxy.job for proxy in service.proxies):
                changed = self._changed[name] = trio.Event()
                began = time.monotonic()
                problems = await self._steer(service)
                pause = _SOON_SECONDS if problems else _pause(service)
                # Reading the statistics of many instances takes time, of which the loop keeps most.
                with trio.move_on_after(max(pause, min(4 * (time.monotonic() - began), _CALM_SECONDS))):
                    await changed.wait()
                await trio.lowlevel.checkpoint_if_cancelled()
                tried = min(time.monotonic() - began, _ANSWER_SECONDS)  # A stall of ours is not the proxy's.
                silences = {job: silences.get(job, 0) + tried for job in problems}
                if hung := {job: problems[job] for job in problems if silences[job] >= _HUNG_SECONDS}:
                    self._record(name, {}, hung)
        finally:
            self._changed.pop(name, None)
            self.answers.pop(name, None)  # After a rollback it would be less than the successor has reported.

    async def _steer(self, service: Service) -> dict[str, str]:
        """Returns what is wrong with each proxy that cannot be steered."""
        routes, readings, problems = routing.routes(service), {}, {}
        for proxy in service.proxies:
            record = self._store.jobs.get(proxy.job) if proxy.job else None
            if record is None or record.job.pid is None or record.is_ending:
                continue
            id = record.job.id
            try:
                with trio.fail_after(_ANSWER_SECONDS):
                    state = await haproxy.Control(self._files.folder, id).steer(routes, withdraw=proxy.retiring)
            except trio.TooSlowError:
                problems[id] = "it does not answer"
            except (OSError, trio.BrokenResourceError, haproxy.Refused) as error:
                problems[id] = cause(error)
            else:
                readings[id] = state.reading
                if proxy.shape.mode == "http" and not proxy.retiring:
                    self.answers[service.name] = state.answers
            await trio.lowlevel.checkpoint_if_cancelled()
        now = self._store.services.peek(service.name)
        if now and routing.routes(now) == routes:  # Otherwise we have been poked.
            self._record(service.name, readings, {})
        return problems

    def _record(self, name: str, readings: dict[str, Reading], hung: dict[str, str]) -> None:
        table = self._store.services
        before = table.peek(name)
        if before is None or not (hung or routing.is_in_motion(before)) or (service := table.get(name)) is None:
            return
        review = Review(service, time.monotonic(), Surroundings())
        for proxy in service.proxies:
            if proxy.job in hung:
                proxies.fire(review, proxy, proxies.Hung(hung[proxy.job]))
        routing.observe(review, readings)
        if service != before or review.effects:
            with contextlib.suppress(StoreError), self._store.transaction():  # The next reading tries again.
                table.save(service, wake=True)
                self._instances.carry_out(review)
