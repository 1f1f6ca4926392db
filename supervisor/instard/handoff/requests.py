"""The Reconfigure method and SIGHUP. Requests that come during a run are merged into the next one."""

import contextlib
import os

import msgspec
import trio

from instar.errors import CallError
from instar.messages import Attempt, Reconfigured, ReconfigureRequest
from instard.errors import refusal
from instard.rpc.calls import Call, Wait
from instard.rpc.varlink import ANSWER, GRANTED, encode_error, encode_reply
from instard.store import Store
from instard.store.history import key_result

_WISHED = "a reconfigure is wished"
_VERDICT = "a reconfigure has ended"
ATTEMPT = "attempt"  # In a call's progress.


class Wish(msgspec.Struct):
    """One run, and the calls that wait for it. A SIGHUP has none."""

    options: ReconfigureRequest
    calls: list[tuple[Call, ReconfigureRequest]]

    def answer(self, reply: Reconfigured | CallError) -> None:
        """For an outcome that is not in the store."""
        frame, result = (encode_error(reply), "error") if isinstance(reply, CallError) else (encode_reply(reply), "ok")
        for call, _ in self.calls:
            call.progress[ANSWER] = (frame.decode(), "io.instar.Reconfigure", result)


def rolled_back(generation: int, phase: str | None, reason: str | None, message: str | None) -> CallError:
    return refusal("RolledBack", message or "", generation=generation, phase=phase, reason=reason)


class Requests:
    def __init__(self, store: Store, hangups: int) -> None:
        self._store = store
        self.history = store.history
        self._keys = store.keys
        self._notifier = store.notifier
        self._hangups = hangups
        self._waiting: dict[int, tuple[Call, ReconfigureRequest]] = {}
        self.withholds_verdicts = False  # Until the keeper, the listeners and the services are as it says.

    def reconfigure(self, call: Call, request: ReconfigureRequest) -> Reconfigured | Wait:
        progress = call.progress
        if ATTEMPT not in progress and (known := self._keys.find(call.caller.uid, "Reconfigure", request.key, request)):
            progress[ATTEMPT] = int(known.split()[-1])
        if attempt := self.history.get(progress.get(ATTEMPT, 0)):
            if attempt.verdict == "rolled_back" and not self.withholds_verdicts:
                raise rolled_back(attempt.generation, attempt.phase, attempt.reason, attempt.message)
            if attempt.verdict == "applied" and not self.withholds_verdicts:
                return Reconfigured(attempt.generation, attempt.changes, True, attempt.pause_seconds)
        elif request.to is not None and self.history.sources(request.to) is None:
            raise refusal("InvalidRequest", f"no config is stored for generation {request.to}; see `instar history`")
        else:
            progress.clear()
            self._waiting[id(progress)] = (call, request)
            self._notifier.notify(_WISHED)
        return Wait(_VERDICT, outlives_peer=True)

    async def wait(self) -> None:
        async with trio.open_nursery() as nursery:

            async def on_hangup() -> None:
                await trio.lowlevel.wait_readable(self._hangups)
                nursery.cancel_scope.cancel()

            nursery.start_soon(on_hangup)
            await self._notifier.wait(_WISHED)
            nursery.cancel_scope.cancel()

    def end_wait(self) -> None:
        self._notifier.notify(_WISHED)

    def take(self) -> Wish | None:
        plain = ReconfigureRequest()
        options = next((_options(request) for _, request in self._waiting.values()), plain)
        keys = [key for key, (_, request) in self._waiting.items() if _options(request) == options]
        wish, hung_up = Wish(options, [self._waiting.pop(key) for key in keys]), False
        if options == plain:
            with contextlib.suppress(BlockingIOError):
                hung_up = bool(os.read(self._hangups, 1 << 16))
        return wish if wish.calls or hung_up else None

    def begin(self, wish: Wish) -> Attempt:
        users = ", ".join(sorted({call.caller.name for call, _ in wish.calls}))
        with self._store.transaction():
            attempt = self.history.begin(users or "-", "rpc" if wish.calls else "sighup")
            for call, request in wish.calls:
                self._keys.record(call.caller.uid, "Reconfigure", request.key, request, key_result(attempt.id))
        for call, _ in wish.calls:
            call.progress.update({ATTEMPT: attempt.id, GRANTED: True})
        return attempt

    def discard(self, attempt: Attempt) -> None:
        with self._store.transaction():
            self.history.discard(attempt)

    def roll_back(self, attempt: Attempt, phase: str, reason: str, message: str) -> None:
        with self._store.transaction():
            self.history.roll_back(attempt, phase, reason, message)

    def release_verdicts(self) -> None:
        self.withholds_verdicts = False
        self.ask_again()

    def ask_again(self) -> None:
        """Each waiting call that is still ours takes a step: it finds its verdict, or queues up anew."""
        self._waiting.clear()
        self._notifier.notify(_VERDICT)


def _options(request: ReconfigureRequest) -> ReconfigureRequest:
    return msgspec.structs.replace(request, key=None)
