"""The plugin `notify`: tells admins what went wrong, and users that their job has ended, through Apprise."""

import functools
import importlib.util
import re
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import trio

from instar.messages import Event
from instard.errors import cause
from instard.plugin import Context, SetupError
from instard.plugins.notify.news import notes_of
from instard.plugins.notify.outbox import Outbox
from instard.plugins.notify.routes import Routes
from instard.plugins.notify.senders import Senders

T = TypeVar("T")

_RETRY_SECONDS = 5.0


def setup(context: Context) -> None:
    routes, senders = Routes(context.options), Senders(context.state_dir)
    if not context.was_applied:  # A daemon that has crashed must come back, also if Apprise has broken since.
        if importlib.util.find_spec("apprise") is None:
            raise SetupError(f"it needs the extra `notify`: {sys.executable} -m pip install apprise")
        senders.check(routes.examples())
    outbox = Outbox(context.state_dir, routes, senders, context.log)
    post = _Post(context, outbox)
    context.add_check(lambda: outbox.problems)
    context.add_notifier(routes.reaches)
    context.on_event(post.take)
    context.add_task(post.run)


class _Post:
    """Keeps the outbox's disk work off the daemon's loop, and to one thread at a time."""

    def __init__(self, context: Context, outbox: Outbox) -> None:
        self._log = context.log
        self._outbox = outbox
        self._turn = trio.Lock()
        self._news = trio.Event()
        name = re.sub("[^A-Za-z0-9]", "_", context.name)
        self._messages = context.counter(f"plugin_{name}_messages_total", "Tries to send a message.", ["result"])

    async def take(self, event: Event) -> None:
        if (notes := list(notes_of(event))) or event.reconfigure:
            await self._persist(functools.partial(self._outbox.add, event, notes))
            self._news.set()

    async def run(self) -> None:
        for result in ("sent", "failed"):
            self._messages.inc(result, amount=0)
        while True:
            self._news = trio.Event()
            results, seconds = await self._persist(lambda: self._outbox.advance(time.time()))
            for result in results:
                self._messages.inc(result)
            with trio.move_on_after(seconds):
                await self._news.wait()

    async def _persist(self, work: Callable[[], T]) -> T:
        while True:
            try:
                async with self._turn:
                    return await trio.to_thread.run_sync(work)
            except (OSError, RuntimeError) as error:  # The latter if no thread can start.
                self._log.error("cannot use the outbox: %s; trying again", cause(error))
                await trio.sleep(_RETRY_SECONDS)
