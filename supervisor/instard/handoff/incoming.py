"""The new daemon's side of a handoff. Until its verdict is committed, it may be killed at any instant."""

import contextlib
import fcntl
import logging
import os
import signal
import time
from typing import NoReturn

import trio

from instar._units import format_duration
from instard import keeper, linux
from instard.errors import LoadError
from instard.front import PROTOCOL as FRONT_PROTOCOL
from instard.handoff import link as say
from instard.handoff.cargo import Cargo
from instard.handoff.link import Link
from instard.handoff.needs import Front, Preflight, Probation, Writer
from instard.handoff.phases import Phase, after, reached
from instard.store import StoreError

log = logging.getLogger(__name__)

_RETIRE_SECONDS = 10.0
_HAND_BACK_GRACE_SECONDS = 0.5  # The old daemon takes a long silence for a hang.


def check_compatible(offer: say.Offer, front_protocol: int) -> None:
    if offer.oldest > say.PROTOCOL or offer.protocol < say.OLDEST:
        raise LoadError("version", "these two releases cannot hand over to each other; restart instard instead")
    if front_protocol < FRONT_PROTOCOL:
        raise LoadError("version", "this release needs a newer front; restart instard, which leaves jobs running")
    if offer.keeper and offer.keeper.protocol > keeper.PROTOCOL:
        raise LoadError("version", f"this release is too old for the running keeper, {offer.keeper.version}")


class Incoming:
    def __init__(self, cargo: Cargo, writer: Writer, front: Front, preflight: Preflight, probation: Probation) -> None:
        self._cargo = cargo
        self._writer = writer
        self._front = front
        self._preflight = preflight
        self._probation = probation
        self._on_probation = trio.CancelScope()
        self._failure: say.Failed | None = None
        self._pause: float | None = None
        self._has_all = False

    def interrupt(self) -> None:
        """For a stop. It takes effect once we serve, so that the connections go back whole."""
        self._fail("interrupted", "the daemon was told to stop")

    def _fail(self, reason: str, message: str) -> None:
        """After the verdict this changes nothing."""
        self._failure = self._failure or say.Failed(reason, message, hands_back=True)
        self._on_probation.cancel()

    async def run(self, link: Link, offer: say.Offer) -> None:
        """Returns once this generation is applied. Raises LoadError only before it has served."""
        self._link, self._offer = link, offer
        steps = {
            Phase.LOAD: self._load,
            Phase.TRANSFER: self._take_transfer,
            Phase.SWITCH: self._switch,
            Phase.PROBATION: self._serve_probation,
            Phase.COMMIT: self._commit,
            Phase.PROMOTE: self._promote,
            Phase.RETIRE: self._retire,
            Phase.HAND_BACK: self._hand_back,
        }
        phase = Phase.LOAD
        reached("new load")
        while phase in steps:  # A step that raises ends this process, which is the way to EXIT.
            await steps[phase]()
            can_hand_back = phase in (Phase.PROBATION, Phase.COMMIT)
            phase = after("new", phase, ok=self._failure is None or not can_hand_back)

    async def _load(self) -> None:
        loaded = await self._preflight.check(self._offer)
        self._cargo.bind_the_rest(self._offer)
        # Growing the table of descriptors is slow, so it must not happen during the switch.
        with contextlib.suppress(OSError):
            os.close(fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, self._offer.connections + 256))
        self._writer.warm_up()
        linux.die_with_parent(0)  # From here on, the end of the link tells us that the old daemon has died.
        await self._link.send(loaded)
        self._front.say_ok()

    async def _take_transfer(self) -> None:
        while not isinstance(await self._take_next(), say.Transferred):
            pass
        self._preflight.settle()
        await self._link.send(say.Transferred())

    async def _switch(self) -> None:
        switch = await self._take_next()
        assert isinstance(switch, say.Switch)
        self._terms = switch
        self._writer.on_plugin_failure(lambda message: self._fail("plugin", message))
        busiest, fds = await self._link.receive()
        assert isinstance(busiest, say.Connections)
        await self._writer.acquire()
        reached("new locked")
        self._cargo.take(busiest, fds)
        self._pause = time.monotonic() - switch.paused
        self._cargo.server.poll()
        self._cargo.server.serve()
        try:
            self._probation.begin(self._offer)
        except LoadError as error:
            self._fail(error.reason, str(error))
        await self._writer.resume()

    async def _serve_probation(self) -> None:
        with self._on_probation:
            await self._await_probe()

    async def _await_probe(self) -> None:
        async def watch_services() -> None:
            self._fail("service", await self._probation.failure())

        lost = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch_services)
                while not isinstance(await self._take_next(), say.Probe):
                    pass
                await self._probation.passed()
                nursery.cancel_scope.cancel()
        except* ConnectionError as errors:
            lost = errors.exceptions[0]
        if lost:
            raise lost  # Raised inside except*, Python 3.11.2 would wrap it in a group again.
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _take_next(self) -> say.Message:
        message, fds = await self._link.receive()
        self._cargo.take(message, fds)
        if isinstance(message, say.Connections):
            await trio.lowlevel.cancel_shielded_checkpoint()
        elif isinstance(message, say.Ping):
            self._has_all = True
            await self._link.send(say.Pong(self._pause, self._probation.is_deploying()))
        return message

    async def _commit(self) -> None:
        """Neither this nor `_promote` yields, so nothing can fail after the last look."""
        if failure := self._probation.failure_so_far():
            self._fail("service", failure)
            return
        duration = time.monotonic() - self._terms.began
        try:
            self._verdict = self._probation.commit(self._terms.attempt, self._pause, duration)
        except StoreError as error:
            self._fail("store", f"cannot record the verdict: {error}")

    async def _promote(self) -> None:
        self._front.promote()
        generation, changes, pause = self._verdict.generation, self._verdict.changes, format_duration(self._pause or 0)
        log.info("generation %d is applied: %d changes, paused for %s", generation, len(changes), pause)

    async def _hand_back(self) -> NoReturn:
        assert self._failure
        # The old daemon listens only once it has sent every connection, which its first ping tells.
        while not self._has_all:
            await self._take_next()
        with trio.move_on_after(_HAND_BACK_GRACE_SECONDS):
            await self._writer.stop_plugins()
        self._writer.suspend()
        self._cargo.unbind()
        self._link.queue(self._failure)
        self._link.queue(say.Switch(0, 0, 0, self._cargo.registry.snapshot()))
        await self._cargo.send_connections(self._link)
        await self._link.send(say.Transferred())
        while True:
            await self._link.receive()  # The old daemon reads all that and kills us, or it dies.

    async def _retire(self) -> None:
        with contextlib.suppress(ConnectionError), trio.move_on_after(_RETIRE_SECONDS):
            await self._link.send(say.Applied())
            while True:
                await self._take_next()
        if os.getppid() == self._front.predecessor:
            linux.signal_unless_gone(self._front.predecessor, signal.SIGKILL)  # It is exiting, unless it is stuck.
        self._link.close()
