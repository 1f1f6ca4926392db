"""Every connection, served from one epoll set. The daemon's loop gives it its turns."""

import contextlib
import errno
import logging
import os
import select
import socket
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

import trio

from instar.errors import CallError
from instard import linux
from instard.errors import refusal
from instard.metrics.registry import Registry
from instard.notifier import Notifier
from instard.rpc.access import Gate
from instard.rpc.buffers import Buffers
from instard.rpc.connection import Connection, State, WireProtocol
from instard.rpc.listeners import RPC, Listeners
from instard.rpc.turns import Turns
from instard.rpc.varlink import encode_error
from instard.worker import SLICE_SECONDS, Slice

log = logging.getLogger(__name__)

LAST_SECONDS = 0.5  # For the replies that are due when the daemon exits.
_ACCEPT_SECONDS = 0.06  # More than a slice, as an admin's connection waits in the same line as everyone's.
_MAX_SCRAPERS = 64
_MAX_UNSENT = 1 << 16  # Beyond this, a client's calls wait until it reads.


class Server:
    def __init__(
        self,
        listeners: Listeners,
        protocols: Mapping[str, WireProtocol],
        notifier: Notifier,
        gate: Gate,
        registry: Registry,
    ) -> None:
        self._listeners = listeners
        self._protocols = protocols
        self._notifier = notifier
        self._gate = gate
        self._refused = registry.counter("instar_rpc_connections_refused_total", "Connections turned away.")
        self._epoll = select.epoll()
        self._accepting: dict[int, str] = {}
        self._connections: OrderedDict[int, Connection] = OrderedDict()  # The busiest is last.
        self._scrapers: OrderedDict[int, Connection] = OrderedDict()
        self._by_uid: Counter[int] = Counter()
        self._ready = Turns(gate.is_admin)
        self.writers = Turns(gate.is_admin)
        self.buffers = Buffers(gate.limits, gate.is_admin)
        self._nap: trio.CancelScope | None = None
        self._is_starved = False
        self._lock = (
            threading.RLock()
        )  # Between us and `answer_aside`, for reading and for which connections there are.

    def __len__(self) -> int:
        return len(self._connections)

    def most_urgent_first(self, busiest: int) -> Iterator[Connection]:
        """That many of the busiest, then the admins'. Large ones are last. Each may be detached as it comes."""
        with self._lock:
            latest = list(islice(reversed(self._connections.values()), busiest))
        first = dict.fromkeys(each for each in latest if each.size <= _MAX_UNSENT)
        yield from first
        admins = set(filter(self._gate.is_admin, +self._by_uid))
        rest = [each for each in reversed(self._connections.values()) if each not in first]
        yield from sorted(rest, key=lambda each: (each.size > _MAX_UNSENT, each.state.uid not in admins))

    def accept_from_now_on(self) -> None:
        for address, sock in self._listeners.sockets.items():
            if self._listeners.protocols[address] in self._protocols and sock.fileno() not in self._accepting:
                self._accepting[sock.fileno()] = address
                self._epoll.register(sock, select.EPOLLIN)

    async def nap(self, seconds: float) -> None:
        """Returns once a connection needs a turn, on `end_nap`, or after that long."""
        seconds = min(seconds, self._notifier.seconds_until_due())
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

    def poll(self) -> None:
        """Accept, and note who has sent something. That is read in the sender's own turn."""
        self._notifier.notify_due()
        for fd, events in self._epoll.poll(0, len(self._connections) + len(self._accepting) + 1):
            if connection := self._connections.get(fd):
                self._on_events(connection, events)
            elif fd in self._accepting:
                with self._lock:
                    self._accept(self._accepting[fd])

    def answer_aside(self, may: Callable[[], bool], answer: Callable[[State], bool]) -> None:
        """From another thread, while ours is blocked. `answer` takes a step on a copy, and says if that one counts."""
        for fd, _ in self._epoll.poll(0):
            with self._lock, contextlib.suppress(OSError):
                connection = self._connections.get(fd)
                if not may():
                    return
                if connection:
                    connection.answer_aside(answer)
                elif fd in self._accepting and len(self._scrapers) < _MAX_SCRAPERS:
                    self._accept(self._accepting[fd], evicts=False)

    def serve(self, seconds: float | None = None) -> None:
        for connection in self._ready.take(seconds or SLICE_SECONDS):
            self._serve(connection)

    def take_writers(self) -> Iterator[Connection]:
        """Those whose next step is for this turn's transaction. `serve` sends their replies."""
        for connection in self.writers.take(SLICE_SECONDS):
            connection.wants_to_write = False
            self._ready.add(connection, is_new=True)
            yield connection

    def _on_events(self, connection: Connection, events: int) -> None:
        if events & select.EPOLLIN:
            connection.is_readable = True
        if events & (select.EPOLLHUP | select.EPOLLERR):
            connection.gone = True
        self._connections.move_to_end(connection.fd)
        if connection.fd in self._scrapers:
            self._scrapers.move_to_end(connection.fd)
        self._ready.add(connection, is_new=connection.state.call is None)

    def _accept(self, address: str, *, evicts: bool = True) -> None:
        protocol, share = self._listeners.protocols[address], Slice(_ACCEPT_SECONDS)
        while not share.is_over():
            try:
                sock, _ = self._listeners.sockets[address].accept()
            except OSError as error:
                self._is_starved = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
                return
            with sock, contextlib.suppress(OSError):
                sock.setblocking(False)
                state = State(address, protocol)
                if protocol == "varlink":
                    state.pid, state.uid = linux.peer_of(sock)
                    try:
                        self._gate.admit(state.uid, self._by_uid[state.uid], len(self))
                    except CallError as error:
                        self._turn_away(sock.fileno(), error)
                        continue
                elif evicts and len(self._scrapers) >= _MAX_SCRAPERS:
                    self._close(next(iter(self._scrapers.values())))
                self.adopt(sock.detach(), state, busy=True)

    def _turn_away(self, fd: int, why: CallError) -> None:
        self._refused.inc()
        with contextlib.suppress(OSError):
            os.write(fd, encode_error(why) + b"\0")

    def adopt(self, fd: int, state: State, *, busy: bool = False) -> None:
        if state.protocol not in self._protocols:
            os.close(fd)
            return
        with self._lock:
            connection = self._connections[fd] = Connection(fd, state, self._schedule)
            self._connections.move_to_end(fd, last=busy)
            self._by_uid[state.uid] += 1
        if state.protocol == "http":
            self._scrapers[fd] = connection
        self._watch(connection)
        if state.unsent:  # Anything else is counted when it is served.
            self.buffers.count(connection, connection.size)
        if state.call or state.unread or state.ended or state.closing:
            self._schedule(connection)

    def detach(self, connection: Connection) -> None:
        """Forget a connection, and leave its descriptor to the caller."""
        with self._lock:
            del self._connections[connection.fd]
            self._by_uid[connection.state.uid] -= 1
        self._scrapers.pop(connection.fd, None)
        self._ready.discard(connection)
        self.writers.discard(connection)
        self.buffers.count(connection, 0)
        self._notifier.unsubscribe(connection.topic, connection.wake)
        if connection.interest is not None:
            self._epoll.unregister(connection.fd)

    def wake_all(self) -> None:
        """For when notifications may have been missed."""
        for connection in list(self._connections.values()):
            if connection.topic is not None:
                self._notifier.unsubscribe(connection.topic, connection.wake)
                connection.wake()

    def drop_unwanted_listeners(self) -> None:
        self._drop_listeners(self._listeners.dropped())

    def replace_rpc_listener(self, listener: socket.socket) -> None:
        with self._lock:
            self._accept(RPC)
            self._drop_listeners([RPC])
            self._listeners.adopt(RPC, "varlink", listener.detach())
            self.accept_from_now_on()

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
        if self._connections.get(connection.fd) is connection:
            self._ready.add(connection)
            self.end_nap()

    def _serve(self, connection: Connection) -> None:
        state, protocol = connection.state, self._protocols[connection.state.protocol]
        if connection.is_readable:
            with self._lock:
                connection.read()
        connection.flush()
        is_stuck = True
        if _can_step(connection):
            try:
                is_stuck = not protocol.advance(connection)
            except Exception:
                log.exception("dropping a connection on %s", state.listener)
                state.closing = True
            connection.flush()
        if connection.wants_to_write:
            self.writers.add(connection)
        elif not is_stuck and (state.call or state.unread) and len(state.unsent) <= _MAX_UNSENT:
            self._ready.add(connection)
        elif connection.gone and not (state.call or state.ended or state.closing):
            connection.read()  # It may have sent oneway calls before it left.
            state.ended |= len(state.unread) > protocol.max_request_bytes
            self._ready.add(connection)
        elif self._is_over(connection):
            self._close(connection)
            return
        if connection.topic is not None:
            self._notifier.subscribe(connection.topic, connection.wake)
        self._watch(connection)
        self.buffers.count(connection, connection.size)
        while excess := self.buffers.excess(state.uid):
            self._evict(*excess)

    def _evict(self, connection: Connection, why: str) -> None:
        if connection.state.protocol == "varlink" and not connection.state.unsent:  # Or it would garble a reply.
            self._turn_away(connection.fd, refusal("LimitExceeded", why))
        else:
            self._refused.inc()
        self._close(connection)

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
    is_waiting = connection.topic is not None or connection.wants_to_write
    return not state.closing and not is_waiting and len(state.unsent) <= _MAX_UNSENT
