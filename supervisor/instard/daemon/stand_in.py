"""A thread that answers Status, Doctor and Metrics while the loop waits for a disk, and keeps the watchdog calm.

It costs nothing until then: each run of trio's loop sets a timer, and clears it before it sleeps. It answers from what
was last committed, and only on connections on which the loop has nothing under way.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping

import trio

from instard import linux
from instard.rpc.connection import Connection, State, WireProtocol
from instard.rpc.server import Server
from instard.store import Store

_LATE_SECONDS = 0.05
_LOOK_SECONDS = 0.02
_BEAT_SECONDS = 0.25


class StandIn(trio.abc.Instrument):
    def __init__(self, store: Store, server: Server, beat: Callable[[], None]) -> None:
        self._store = store
        self._server = server
        self._beat = beat
        self.protocols: Mapping[str, WireProtocol] = {}  # They raise for a call that is not theirs.
        self._timer = linux.Timer(_LATE_SECONDS)
        self._awake_since: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # With no thread to spare, a frozen disk holds up every call.
            self._thread.start()
            trio.lowlevel.add_instrument(self)

    def after_io_wait(self, timeout: float) -> None:
        self._awake_since = time.monotonic()
        self._timer.set()

    def before_io_wait(self, timeout: float) -> None:
        self._awake_since = None
        self._timer.clear()

    def stalled_for(self) -> float:
        """0 for any thread but the stand-in."""
        if threading.current_thread() is not self._thread:
            return 0.0
        return max(time.monotonic() - (self._awake_since or time.monotonic()), _LATE_SECONDS)

    def _run(self) -> None:
        while True:
            self._timer.wait()
            since, beaten = self._awake_since, 0.0
            while since is not None and self._awake_since == since:
                # A loop that computes or sleeps is stuck in some other way, which is for the watchdog.
                if self._store.upkeep.is_busy or linux.waits_for_a_disk(os.getpid()):
                    if time.monotonic() > beaten + _BEAT_SECONDS:
                        beaten = time.monotonic()
                        self._beat()
                    self._server.answer_aside(lambda: self._store.is_writer, self._answer)
                time.sleep(_LOOK_SECONDS)

    def _answer(self, state: State) -> bool:
        try:
            with self._store.reading_aside():
                return self.protocols[state.protocol].advance(Connection(-1, state, lambda _: None))
        except Exception:  # The loop answers it later. To log this might block us too.
            return False
