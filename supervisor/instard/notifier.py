"""Wake-ups by topic. They carry no data: whoever is woken reads the store again."""

import functools
import math
import time
from collections.abc import Callable, Hashable

import trio
from msgspec import Struct


class AnyOf(Struct, frozen=True):
    """A topic that is notified with the first of these, or when the Unix time `at` has come."""

    topics: tuple[Hashable, ...]
    at: float = math.inf


class Notifier:
    def __init__(self) -> None:
        self._waiting: dict[Hashable, dict[Callable[[], None], None]] = {}
        self._relays: dict[AnyOf, Callable[[], None]] = {}
        self._due_at = math.inf  # No timed topic is due earlier.

    def subscribe(self, topic: Hashable, callback: Callable[[], None]) -> None:
        """For one notification."""
        self._waiting.setdefault(topic, {})[callback] = None
        if isinstance(topic, AnyOf) and topic not in self._relays:
            self._relays[topic] = functools.partial(self.notify, topic)
            self._due_at = min(self._due_at, topic.at)
            for each in topic.topics:
                self.subscribe(each, self._relays[topic])

    def unsubscribe(self, topic: Hashable, callback: Callable[[], None]) -> None:
        if callbacks := self._waiting.get(topic):
            callbacks.pop(callback, None)
            if not callbacks:
                self._forget(topic)

    def _forget(self, topic: Hashable) -> dict[Callable[[], None], None]:
        if isinstance(topic, AnyOf) and (relay := self._relays.pop(topic, None)):
            for each in topic.topics:
                self.unsubscribe(each, relay)
        return self._waiting.pop(topic, {})

    def notify(self, topic: Hashable) -> None:
        for callback in self._forget(topic):
            callback()

    def seconds_until_due(self) -> float:
        return self._due_at - time.time()

    def notify_due(self) -> None:
        now = time.time()
        if self._due_at <= now:
            for topic in [each for each in self._relays if each.at <= now]:
                self.notify(topic)
            self._due_at = min((topic.at for topic in self._relays), default=math.inf)

    def notify_all(self, matches: Callable[[Hashable], bool]) -> None:
        for topic in list(filter(matches, self._waiting)):
            self.notify(topic)

    async def wait(self, topic: Hashable) -> None:
        event = trio.Event()
        self.subscribe(topic, event.set)
        try:
            await event.wait()
        finally:
            self.unsubscribe(topic, event.set)
        # A task that was woken just before its generation stopped serving must not take another step.
        await trio.lowlevel.checkpoint_if_cancelled()
