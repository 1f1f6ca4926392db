"""The old daemon's side of one handoff. Every way out is in `run`."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from msgspec import Struct

from instar._units import format_duration
from instar.messages import Attempt, Change, Reconfigured
from instard.errors import LoadError, refusal
from instard.handoff import link as say
from instard.handoff.cargo import Cargo
from instard.handoff.needs import Writer
from instard.handoff.phases import Phase, after, reached
from instard.handoff.requests import ATTEMPT, Requests, Wish, rolled_back
from instard.handoff.successor import Successor, successor_command
from instard.rpc.server import LAST_SECONDS
from instard.runner.messages import KeeperInfo
from instard.store import StoreError

log = logging.getLogger(__name__)

M = TypeVar("M", bound=say.Message)

_PING_EVERY_SECONDS = 1.0
_DEPLOY_PING_SECONDS = 0.05
_PONG_SECONDS = 10.0  # Clients wait while a new daemon is wedged, so this is shorter than a load.
_LAST_WORDS_SECONDS = 2.0


class _Failure(Exception):
    def __init__(self, reason: str, message: str) -> None:
        self.reason, self.message = reason, message


class Terms(Struct, frozen=True):
    command: list[str]  # The one that started this daemon.
    inherited_fds: list[int]
    timeout: float
    keeper: KeeperInfo | None


class Outgoing:
    def __init__(self, wish: Wish, terms: Terms, requests: Requests, cargo: Cargo, writer: Writer) -> None:
        self._wish = wish
        self._terms = terms
        self._requests = requests
        self._cargo = cargo
        self._writer = writer
        self._timeout = terms.timeout
        self._began = time.monotonic()
        self._attempt: Attempt | None = None
        self._changes: list[Change] = []
        self._probation = 0.0
        self._pause: float | None = None
        self._scope = trio.CancelScope()
        self._is_probing = self._is_deploying = self._is_interrupted = False

    def interrupt(self) -> None:
        """For a stop. Once the probe is out the verdict may be on its way, and gets a moment to arrive."""
        self._is_interrupted = True
        self._scope.deadline = trio.current_time() + (_LAST_WORDS_SECONDS if self._is_probing else 0)

    async def run(self) -> bool:
        """Whether this generation has been replaced, and must exit."""
        options, terms = self._wish.options, self._terms
        try:
            self._attempt = None if options.dry_run else self._requests.begin(self._wish)
        except StoreError as error:
            log.error("cannot reconfigure: the store says: %s", error)
            self._wish.answer(refusal("Unavailable", f"nothing was changed, because the store says: {error}"))
            return False
        try:
            command = successor_command(terms.command)
            self._successor = await Successor.start(command, terms.inherited_fds)
        except LoadError as error:
            await self._roll_back(Phase.LOAD, _Failure(error.reason, str(error)))
            return False
        except OSError as error:
            await self._roll_back(Phase.LOAD, _Failure("spawn", f"cannot run {command[0]}: {error.strerror}"))
            return False
        steps = {Phase.LOAD: self._load, Phase.TRANSFER: self._transfer}
        steps |= {Phase.SWITCH: self._switch, Phase.PROBATION: self._stand_by}
        phase, failure = Phase.LOAD, None
        reached("old load")
        while phase in steps:
            failure = await self._attempt_step(phase, steps[phase])
            if failure:
                break
            if phase is Phase.LOAD and (options.dry_run or (options.if_changed and not self._changes)):
                await self._end_successor()
                self._successor.reap()
                self._conclude_unapplied()
                return False
            phase = after("old", phase, ok=True)
        if failure:
            await self._end_successor()
            failed_in, phase = phase, after("old", phase, ok=False)
            if phase is Phase.RECOVER:
                phase = after("old", phase, ok=await self._recover())
            if phase is Phase.SERVE:
                self._successor.reap()
                await self._writer.resume()
                await self._roll_back(failed_in, failure)
                return False
        await self._retire(successor_lives=failure is None)
        return True

    async def _attempt_step(self, phase: Phase, step: Callable[[], Awaitable[None]]) -> _Failure | None:
        successor, failure = self._successor, None
        when = "while loading" if phase is Phase.LOAD else f"during {phase}"
        if self._is_interrupted:
            self.interrupt()
        self._scope, deadline = trio.CancelScope(), self._scope.deadline
        self._scope.deadline = deadline
        with self._scope:
            async with trio.open_nursery() as nursery:

                async def watch() -> None:
                    await successor.ended()
                    await trio.sleep(0.1)  # The link may still hold its last words.
                    nursery.cancel_scope.cancel()

                nursery.start_soon(watch)
                try:
                    await trio.lowlevel.checkpoint()
                    await step()
                    return None
                except _Failure as error:
                    failure = error
                except trio.TooSlowError as error:
                    await successor.ask_for_stack()
                    failure = _Failure("timeout", f"the new daemon hung {when}: {error}\n{successor.output()}")
                except OSError as error:
                    failure = _Failure("link", f"lost the link to the new daemon {when}: {error.strerror}")
                    await trio.sleep(1)  # It is probably dying, and then that is the cause.
                finally:
                    nursery.cancel_scope.cancel()
        if (failure is None or failure.reason == "link") and (fate := successor.fate()):
            return _Failure("died", f"the new daemon {fate} {when}\n{successor.output()}")
        return failure or _Failure("interrupted", "the daemon was told to stop")

    async def _expect(self, kind: type[M], seconds: float, what: str) -> M:
        with trio.move_on_after(seconds):
            while True:
                message, _ = await self._successor.link.receive()
                if isinstance(message, kind):
                    return message
                if isinstance(message, say.Failed):
                    await self._on_failed(message)
        raise trio.TooSlowError(f"no {what} within {format_duration(seconds)}")

    async def _on_failed(self, failed: say.Failed) -> None:
        """A successor that gives up returns its connections, so that none is cut."""
        with contextlib.suppress(ConnectionError), trio.move_on_after(self._timeout, shield=True):
            while failed.hands_back:
                message, fds = await self._successor.link.receive()
                self._cargo.take(message, fds)
                if isinstance(message, say.Transferred):
                    break
        raise _Failure(failed.reason, failed.message)

    async def _load(self) -> None:
        options, successor, offer = self._wish.options, self._successor, self._cargo.offer()
        offer.keeper, offer.to, offer.dry_run = self._terms.keeper, options.to, options.dry_run
        await successor.link.send(offer)
        loaded = await self._expect(say.Loaded, self._timeout, '"ok" (see reconfigure.timeout)')
        with trio.fail_after(self._timeout):
            if not await successor.said_ok():
                raise ConnectionResetError(0, "it closed the pipe")
        if output := successor.output():
            log.info("the new daemon wrote while loading:\n%s", output)
        self._changes = loaded.changes
        self._probation = loaded.probation if options.probation_seconds is None else options.probation_seconds

    async def _transfer(self) -> None:
        link = self._successor.link
        self._cargo.queue_handles(link)
        with trio.fail_after(self._timeout):
            await link.send(say.Transferred())
        await self._expect(say.Transferred, self._timeout, "acknowledgement")
        await self._writer.stop_plugins()

    async def _switch(self) -> None:
        cargo, link = self._cargo, self._successor.link
        assert self._attempt
        id, counters = self._attempt.id, cargo.registry.snapshot()
        paused = time.monotonic()
        self._writer.suspend()
        reached("old unlocked")
        link.queue(say.Switch(id, self._began, paused, counters))
        # Our callers stay, to be told if the new daemon dies.
        seconds = min(self._timeout, _PONG_SECONDS)
        await cargo.send_connections(link, seconds, stays=lambda each: each.state.progress.get(ATTEMPT) == id)
        await self._ping()

    async def _ping(self) -> None:
        await self._successor.link.send(say.Ping())
        pong = await self._expect(say.Pong, min(self._timeout, _PONG_SECONDS), "answer to a health probe")
        self._pause, self._is_deploying = pong.pause, pong.is_deploying

    async def _stand_by(self) -> None:
        end = trio.current_time() + self._probation
        while trio.current_time() < end or self._is_deploying:
            left = end - trio.current_time()
            left = left if left > 0 else _DEPLOY_PING_SECONDS
            with contextlib.suppress(trio.TooSlowError):
                await self._expect(say.Applied, min(left, _PING_EVERY_SECONDS), "")  # Only a failure can come.
            await self._ping()
        self._is_probing = True
        await self._successor.link.send(say.Probe())
        reached("old probed")
        await self._expect(say.Applied, self._timeout, "verdict")

    async def _end_successor(self) -> None:
        self._successor.kill()
        with trio.move_on_after(_PONG_SECONDS):
            await self._successor.ended()

    async def _recover(self) -> bool:
        """Whether we are still the applied generation."""
        assert self._attempt
        await self._writer.acquire()
        self._cargo.server.wake_all()  # Calls that we never sent on may have missed what they wait for.
        stored = self._requests.history.get(self._attempt.id)
        return stored is None or stored.verdict != "applied"

    async def _retire(self, *, successor_lives: bool) -> None:
        if successor_lives:  # It answers our callers, once it has tidied up.
            with contextlib.suppress(OSError), trio.move_on_after(self._timeout):
                await self._cargo.send_connections(self._successor.link)
        else:  # The front restarts it, from the config that it committed.
            self._requests.ask_again()
            self._cargo.server.serve(LAST_SECONDS)

    def _conclude_unapplied(self) -> None:
        self._wish.answer(Reconfigured(self._requests.history.generation(), self._changes, False))
        if self._attempt:
            with contextlib.suppress(StoreError):
                self._requests.discard(self._attempt)

    async def _roll_back(self, phase: Phase, failure: _Failure) -> None:
        attempt, message = self._attempt, failure.message.strip()
        error = rolled_back(self._requests.history.generation(), phase, failure.reason, message)
        if attempt is None:
            self._wish.answer(error)
            return
        self._requests.withholds_verdicts = True
        log.error("rolled back in %s; generation %d stays: %s", phase, attempt.generation, message)
        attempt.changes, attempt.pause_seconds = self._changes, self._pause
        attempt.duration_seconds = time.monotonic() - self._began
        while True:
            try:
                self._requests.roll_back(attempt, phase, failure.reason, message)
                return
            except StoreError as problem:
                log.error("cannot record the rollback: %s; trying again", problem)
                message_now = f"{message}\nthe store says: {problem}; changed services go back once it can be written"
                self._wish.answer(rolled_back(attempt.generation, phase, failure.reason, message_now))
                self._requests.ask_again()
            if self._is_interrupted:
                return
            await trio.sleep(1)
