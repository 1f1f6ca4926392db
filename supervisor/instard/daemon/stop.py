"""The wish to stop, from a signal or from the Shutdown method."""

from collections.abc import Callable

from instar.messages import ShutdownRequest, Stopped
from instard.notifier import Notifier
from instard.rpc.calls import Call, Wait

_STOPPED = "stopped"


class Stop:
    def __init__(self, notifier: Notifier) -> None:
        self._notifier = notifier
        self._result: Stopped | None = None
        self.is_requested = False
        self.kill = False
        self.status = 0  # For instard to exit with.
        self.on_request: Callable[[], None] = lambda: None

    def request(self, *, kill: bool = False, status: int = 0) -> None:
        self.kill, self.status = self.kill or kill, self.status or status
        if not self.is_requested:
            self.is_requested = True
            self.on_request()

    def shutdown(self, call: Call, request: ShutdownRequest) -> Stopped | Wait:
        if self._result:
            return self._result
        self.request(kill=request.kill)
        return Wait(_STOPPED, outlives_peer=True)

    def conclude(self, jobs_left: int) -> None:
        self._result = Stopped(jobs_left)
        self._notifier.notify(_STOPPED)
