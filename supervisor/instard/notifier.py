"""Wake-ups by topic. They carry no data: whoever is woken reads the store again."""

from collections.abc import Callable, Hashable

import trio


class Notifier:
    def __init__(self) -> None:
        self._waiting: dict[Hashable, dict[Callable[[], None], None]] = {}

    def subscribe(self, topic: Hashable, callback: Callable[[], None]) -> None:
        """For one notification."""
        self._waiting.setdefault(topic, {})[callback] = None

    def unsubscribe(self, topic: Hashable, callback: Callable[[], None]) -> None:
        if callbacks := self._waiting.get(topic):
            callbacks.pop(callback, None)
            if not callbacks:
                del self._waiting[topic]

    def notify(self, topic: Hashable) -> None:
        for callback in self._waiting.pop(topic, ()):
            callback()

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
