"""Every connection, served from one epoll set. The daemon's loop gives it its turns."""

import contextlib
import errno
import logging
import os
import select
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping

import trio

from instard import linux
from instard.notifier import Notifier
from instard.rpc.connection import Connection, State, WireProtocol
from instard.rpc.listeners import RPC, Listeners

log = logging.getLogger(__name__)

_STEPS_PER_TURN = 8
_ACCEPTS_PER_TURN = 32
_MAX_SCRAPERS = 64
_MAX_UNSENT = 1 << 18  # Beyond this, a client's calls wait until it reads.


class Server:
    def __init__(
        self,
        listeners: Listeners,
        protocols: Mapping[str, WireProtocol],
        notifier: Notifier,
        turn_away: Callable[[int, int, int], bytes | None],
    ) -> None:
        """`turn_away` gets a new caller's uid, its connections and everyone's, and may return last words."""
        self._listeners = listeners
        self._protocols = protocols
        self._notifier = notifier
        self._turn_away = turn_away
        self._epoll = select.epoll()
        self._accepting: dict[int, str] = {}
        self._connections: OrderedDict[int, Connection] = OrderedDict()  # The busiest is last.
        self._scrapers: OrderedDict[int, Connection] = OrderedDict()
        self._by_uid: Counter[int] = Counter()
        self._ready: dict[Connection, None] = {}
        self._nap: trio.CancelScope | None = None
        self._is_starved = False

    def __len__(self) -> int:
        return len(self._connections)

    def busiest_first(self) -> Iterator[Connection]:
        return reversed(self._connections.values())

    def accept_from_now_on(self) -> None:
        for address, sock in self._listeners.sockets.items():
            if self._listeners.protocols[address] in self._protocols and sock.fileno() not in self._accepting:
                self._accepting[sock.fileno()] = address
                self._epoll.register(sock, select.EPOLLIN)

    async def nap(self, seconds: float) -> None:
        """Returns once a connection needs a turn, on `end_nap`, or after that long."""
        if self._is_starved:  # The listener stays readable, and we would spin.
            self._is_starved = False
            await trio.sleep(0.01)
        elif self._ready or seconds <= 0:
            await trio.lowlevel.checkpoint()
        else:
            with trio.move_on_after(seconds) as self._nap:
                await trio.lowlevel.wait_readable(self._epoll)
            self._nap = None

    def end_nap(self) -> None:
        if self._nap:
            self._nap.cancel()

    def poll(self) -> list[Connection]:
        """Read and accept what has come. Returns the connections that can take a step."""
        for fd, events in self._epoll.poll(0, 64):
            if connection := self._connections.get(fd):
                self._on_events(connection, events)
            elif fd in self._accepting:
                self._accept(self._accepting[fd])
        return [connection for connection in self._ready if _can_step(connection)]

    def finish_ready(self) -> None:
        ready, self._ready = self._ready, {}
        for connection in ready:
            if self._connections.get(connection.fd) is connection:
                self._serve(connection)

    def _on_events(self, connection: Connection, events: int) -> None:
        if events & select.EPOLLIN:
            connection.read()
        if events & (select.EPOLLHUP | select.EPOLLERR):
            connection.gone = True
        self._connections.move_to_end(connection.fd)
        if connection.fd in self._scrapers:
            self._scrapers.move_to_end(connection.fd)
        self._ready[connection] = None

    def _accept(self, address: str) -> None:
        protocol = self._listeners.protocols[address]
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, _ = self._listeners.sockets[address].accept()
            except OSError as error:
                self._is_starved = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
                return
            with sock, contextlib.suppress(OSError):
                sock.setblocking(False)
                state = State(address, protocol)
                if protocol == "varlink":
                    _, state.uid = linux.peer_of(sock)
                    if words := self._turn_away(state.uid, self._by_uid[state.uid], len(self)):
                        sock.send(words)
                        continue
                elif len(self._scrapers) >= _MAX_SCRAPERS:
                    self._close(next(iter(self._scrapers.values())))
                self.adopt(sock.detach(), state, busy=True)

    def adopt(self, fd: int, state: State, *, busy: bool = False) -> None:
        if state.protocol not in self._protocols:
            os.close(fd)
            return
        connection = self._connections[fd] = Connection(fd, state, self._schedule)
        self._connections.move_to_end(fd, last=busy)
        self._by_uid[state.uid] += 1
        if state.protocol == "http":
            self._scrapers[fd] = connection
        self._watch(connection)
        if state.call or state.unread or state.ended or state.closing:
            self._schedule(connection)

    def detach(self, connection: Connection) -> None:
        """Forget a connection, and leave its descriptor to the caller."""
        del self._connections[connection.fd]
        self._scrapers.pop(connection.fd, None)
        self._ready.pop(connection, None)
        self._by_uid[connection.state.uid] -= 1
        self._notifier.unsubscribe(connection.topic, connection.wake)
        if connection.interest is not None:
            self._epoll.unregister(connection.fd)

    def wake_all(self) -> None:
        """For when notifications may have been missed."""
        for connection in self._connections.values():
            if connection.topic is not None:
                self._notifier.unsubscribe(connection.topic, connection.wake)
                connection.wake()

    def drop_unwanted_listeners(self) -> None:
        self._drop_listeners(self._listeners.dropped())

    def keep_only_rpc(self) -> None:
        self._drop_listeners([address for address in self._listeners.sockets if address != RPC])

    def _drop_listeners(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            if self._accepting.pop(self._listeners.sockets[address].fileno(), None):
                self._epoll.unregister(self._listeners.sockets[address])
            self._listeners.close(address)
            for connection in list(self._scrapers.values()):
                if connection.state.listener == address:
                    connection.state.closing = True
                    self._schedule(connection)

    def _schedule(self, connection: Connection) -> None:
        self._ready[connection] = None
        self.end_nap()

    def _serve(self, connection: Connection) -> None:
        state, protocol = connection.state, self._protocols[connection.state.protocol]
        stuck = False
        try:
            for _ in range(_STEPS_PER_TURN):
                if len(state.unsent) > _MAX_UNSENT:
                    break
                stuck = not _can_step(connection) or not protocol.advance(connection)
                if stuck:
                    break
            stuck = stuck and connection not in self._ready  # A write has put itself off to the next turn.
        except Exception:
            log.exception("dropping a connection on %s", state.listener)
            stuck = state.closing = True
        connection.flush()
        if not stuck and len(state.unsent) <= _MAX_UNSENT:
            self._ready[connection] = None
        elif connection.gone and not (state.call or state.ended or state.closing):
            connection.read()  # It may have sent oneway calls before it left.
            state.ended |= len(state.unread) > protocol.max_request_bytes
            self._ready[connection] = None
        elif self._is_over(connection):
            self._close(connection)
            return
        if connection.topic is not None:
            self._notifier.subscribe(connection.topic, connection.wake)
        self._watch(connection)

    @staticmethod
    def _is_over(connection: Connection) -> bool:
        state = connection.state
        if connection.gone:
            return not (state.call and connection.outlives_peer)
        return not state.unsent and (state.closing or (state.ended and not state.call))

    def _watch(self, connection: Connection) -> None:
        state = connection.state
        interest: int | None = None  # epoll would report a peer that is gone for ever.
        if not connection.gone:
            has_room = len(state.unread) <= self._protocols[state.protocol].max_request_bytes
            reads = has_room and not state.ended and not state.closing
            interest = (select.EPOLLIN if reads else 0) | (select.EPOLLOUT if state.unsent else 0)
        if interest == connection.interest:
            return
        if interest is None:
            self._epoll.unregister(connection.fd)
        elif connection.interest is None:
            self._epoll.register(connection.fd, interest)
        else:
            self._epoll.modify(connection.fd, interest)
        connection.interest = interest

    def _close(self, connection: Connection) -> None:
        self.detach(connection)
        os.close(connection.fd)


def _can_step(connection: Connection) -> bool:
    state = connection.state
    return not state.closing and connection.topic is None and len(state.unsent) <= _MAX_UNSENT
