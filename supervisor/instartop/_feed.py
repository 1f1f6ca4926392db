"""Keeps the mirror current, and knows when the daemon is away.

Events bring each change of state. No event tells of usage, of a new reason to wait or, to a user who is no admin, of
other users' jobs. So the jobs are also listed: soon after the node's cursor has moved, and otherwise now and then.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from instar import messages as m
from instar.aio import AsyncClient
from instar.errors import CursorExpired, InstarError, MethodNotFound, PermissionDenied
from instartop._mirror import Mirror

T = TypeVar("T")

MOST_QUEUED = 2000
RETRY_SECONDS = 1.0
_STARTED = [state for state in m.ACTIVE_STATES if state != "queued"]
_PULSE_SECONDS, _GAP_SECONDS, _SAMPLE_SECONDS, _SILENCE_SECONDS = 1.0, 0.2, 2.0, 5.0
# After a listing, the daemon is left alone for so many times as long as that took.
_REST_AFTER_CHANGE, _REST_WHEN_CALM = 10, 40
_LONGEST_REST_SECONDS = 30.0


class Feed:
    def __init__(self, connect: Callable[[], AsyncClient], mirror: Mirror, on_change: Callable[[], None]) -> None:
        """The clients of `connect` must not resume by themselves, or an outage would pass unseen."""
        self._connect = connect
        self._mirror = mirror
        self._on_change = on_change
        self._woken = asyncio.Event()
        self._is_up = asyncio.Event()
        self._failure: tuple[float, str] | None = None
        self._asked_at: float | None = None
        self._listed_at, self._listing_seconds = -_LONGEST_REST_SECONDS, 0.0
        self._is_history_stale = True

    def outage(self, now: float) -> tuple[float, str] | None:
        """Since when the daemon is away, and how that shows."""
        if self._failure is None and self._asked_at is not None and now - self._asked_at > _SILENCE_SECONDS:
            return self._asked_at, "it does not answer"
        return self._failure

    def refresh(self) -> None:
        """Lists the jobs at once, whatever that costs."""
        self._listed_at = -_LONGEST_REST_SECONDS
        self._woken.set()

    async def wait_until_up(self) -> None:
        await self._is_up.wait()

    async def run(self) -> None:
        await asyncio.gather(self._poll(), self._follow_events(), self._sample_load())

    def _lose(self, error: InstarError) -> None:
        self._failure = self._failure[0] if self._failure else time.monotonic(), str(error)
        self._is_up.clear()
        self._is_history_stale = True
        self.refresh()
        self._on_change()

    async def _follow_events(self) -> None:
        cursor: int | None = self._mirror.status.cursor
        async with self._connect() as client:
            while True:
                try:
                    async with contextlib.aclosing(client.events(cursor)) as events:
                        async for event in events:
                            cursor = event.cursor
                            self._take(event)
                except CursorExpired:
                    cursor = None
                    self._mirror.forget_events()
                    self._is_history_stale = True
                    self.refresh()
                except InstarError as error:
                    self._lose(error)
                    await asyncio.sleep(RETRY_SECONDS)
                    await self.wait_until_up()

    def _take(self, event: m.Event) -> None:
        self._mirror.take_event(event, time.monotonic())
        self._is_history_stale |= event.type == "reconfigure"
        self._woken.set()
        self._on_change()

    async def _sample_load(self) -> None:
        """Apart from the rest, as a GPU's driver can take seconds to answer."""
        async with self._connect() as client:
            while True:
                await self.wait_until_up()
                try:
                    self._mirror.take_load(await client.get_load())
                except MethodNotFound:  # An older daemon, which may yet be upgraded.
                    self._mirror.take_load(None)
                except InstarError:
                    pass  # `_poll` meets the same trouble, and tells of it.
                await asyncio.sleep(_SAMPLE_SECONDS)

    async def _poll(self) -> None:
        async with self._connect() as client:
            while True:
                self._woken.clear()
                try:
                    await self._look(client)
                except InstarError as error:
                    self._lose(error)
                    await asyncio.sleep(self._retry_seconds())
                    continue
                self._failure = None
                self._is_up.set()
                self._on_change()
                await asyncio.sleep(_GAP_SECONDS)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), _PULSE_SECONDS - _GAP_SECONDS)

    def _retry_seconds(self) -> float:
        """Each try may be a login through ssh, so a long outage gets fewer."""
        away = time.monotonic() - self._failure[0] if self._failure else 0
        return min(_GAP_SECONDS + away / 4, 10)

    async def _ask(self, call: Awaitable[T]) -> T:
        self._asked_at = time.monotonic()
        try:
            return await call
        finally:
            self._asked_at = None

    async def _look(self, client: AsyncClient) -> None:
        mirror = self._mirror
        mirror.status = await self._ask(client.status())
        mirror.services = await self._ask(client.list_services())
        if self._is_history_stale:
            self._is_history_stale = False
            try:
                mirror.attempts = await self._ask(client.history(limit=20))
            except PermissionDenied:
                mirror.attempts = None
        if mirror.status.cursor == mirror.listed_cursor:
            rest = max(self._listing_seconds * _REST_WHEN_CALM, _SAMPLE_SECONDS)
        else:
            rest = self._listing_seconds * _REST_AFTER_CHANGE
        if time.monotonic() - self._listed_at >= min(rest, _LONGEST_REST_SECONDS):
            await self._list_jobs(client)

    async def _list_jobs(self, client: AsyncClient) -> None:
        self._listed_at = began = time.monotonic()
        cursor = self._mirror.status.cursor
        # The queue comes first, so that a job which starts in between is not missed.
        queued, self._mirror.is_queue_cut = await self._pages(client, ["queued"], MOST_QUEUED)
        started, _ = await self._pages(client, _STARTED, None)
        self._mirror.take_listing(queued + started, cursor)
        self._listing_seconds = time.monotonic() - began

    async def _pages(
        self, client: AsyncClient, states: list[str], most: int | None
    ) -> tuple[list[tuple[m.Job, float]], bool]:
        """The jobs, each with the time at which it came, and whether there are more."""
        jobs: list[tuple[m.Job, float]] = []
        after = None
        while True:
            page = await self._ask(client.list_jobs(states=list(states), tasks=True, limit=500, after=after))
            now, after = time.monotonic(), page.next
            jobs += ((job, now) for job in page.jobs)
            if after is None or (most is not None and len(jobs) >= most):
                return jobs, after is not None
