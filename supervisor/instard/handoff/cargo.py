"""What crosses a handoff: listeners, the sockets of services, cgroup handles, counters and connections."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator

import trio

from instard.cgroups.trees import Trees
from instard.handoff import link as say
from instard.handoff.link import Link
from instard.metrics.registry import Registry
from instard.rpc.connection import Connection
from instard.rpc.listeners import Listeners
from instard.rpc.server import Server
from instard.services.sockets import Sockets
from instard.store.schema import READER

_BATCH = 16
_BATCH_BYTES = 1 << 20


class Cargo:
    def __init__(self, listeners: Listeners, server: Server, sockets: Sockets, trees: Trees, registry: Registry):
        self._listeners = listeners
        self.server = server
        self._sockets = sockets
        self._trees = trees
        self.registry = registry

    def offer(self) -> say.Offer:
        offer = say.Offer(say.PROTOCOL, say.OLDEST, list(self._listeners.sockets), len(self.server))
        offer.backends, offer.sockets = list(self._trees.backends), list(self._sockets.fds)
        offer.reader = READER
        return offer

    def bind_the_rest(self, offer: say.Offer) -> None:
        """Open the listeners that the old daemon lacks. A dry run closes all that it has opened."""
        self._listeners.bind(offer.listeners)
        if offer.dry_run:
            self.unbind()
            self._sockets.keep_only(())

    def unbind(self) -> None:
        self._listeners.unbind()

    def queue_handles(self, link: Link) -> None:
        for address, sock in self._listeners.sockets.items():
            link.queue(say.Listener(address, self._listeners.protocols[address]), [os.dup(sock.fileno())])
        for address, fd in self._sockets.fds.items():
            link.queue(say.Socket(address), [os.dup(fd)])
        for tree, handles in self._trees.handles.items():
            link.queue(say.Handles(tree, list(handles)), [os.dup(fd) for fd in handles.values()])

    def take(self, message: say.Message, fds: list[int]) -> None:
        """Other messages are ignored."""
        match message, fds:
            case say.Listener(address, protocol), [fd]:
                self._listeners.adopt(address, protocol, fd)
            case say.Socket(address), [fd]:
                self._sockets.adopt(address, fd)
            case say.Handles(tree, names), _:
                self._trees.handles[tree] = dict(zip(names, fds, strict=True))
            case say.Switch(counters=counters), _:
                self.registry.restore(counters)
            case say.Connections(states), _:
                for state, fd in zip(states, fds, strict=True):
                    self.server.adopt(fd, state)

    async def send_connections(
        self, link: Link, seconds: float = math.inf, stays: Callable[[Connection], bool] = lambda connection: False
    ) -> None:
        """In small batches, the most urgent first, so that those are served while the rest are under way.

        Each batch has `seconds`. If this fails, those not yet sent are still the server's.
        """
        for batch in _batches(itertools.filterfalse(stays, self.server.most_urgent_first(_BATCH))):
            for connection in batch:
                self.server.detach(connection)
            with trio.fail_after(seconds):
                await link.send(say.Connections([each.state for each in batch]), [each.fd for each in batch])
            os.sched_yield()  # On a small machine, the receiver and its clients need this CPU.


def _batches(connections: Iterable[Connection]) -> Iterator[list[Connection]]:
    """At least one, which may be empty."""
    batch: list[Connection] = []
    size = 0
    for connection in connections:
        batch.append(connection)
        size += connection.size
        if len(batch) == _BATCH or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
