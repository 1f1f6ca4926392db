"""One call from a client's side, with no I/O: its frames, and how to resume it on a new connection.

A call is sent again only if that cannot run it twice. Calls with an effect carry a retry key, streams
carry the cursor of their last reply, and a plugin's method, of which we know nothing, is never resent.
"""

from __future__ import annotations

import json
import os
import time

from instar.errors import ConnectionLost, NoDaemon, ProtocolError, from_reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

INTERFACE = "io.instar"
RECONNECT_SECONDS = 30.0
HUNG_UP = "the daemon closed the connection"  # A bridge says this too, and its client looks for these words.
_MAX_REPLY_BYTES = 64 << 20
_KEYED = {f"{INTERFACE}.{name}" for name in ("Submit", "Signal", "Reconfigure", "Resume", "VoteResume")}
_KEYED |= {f"{INTERFACE}.{name}" for name in ("StartServices", "RestartServices", "ScaleService")}
_KEYED |= {f"{INTERFACE}.{name}" for name in ("RollbackServices", "AbortDeploy", "Requeue", "Rerun", "StartSchedule")}


def with_key(method: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Those that are not None, and a retry key if the method takes one and has none."""
    given = {name: value for name, value in parameters.items() if value is not None}
    if method in _KEYED or f"{INTERFACE}.{method}" in _KEYED:
        given.setdefault("key", f"auto-{os.urandom(12).hex()}")
    return given


class Exchange:
    def __init__(self, method: str, parameters: dict[str, Any], *, more: bool, patience: float) -> None:
        self._method = method if "." in method else f"{INTERFACE}.{method}"
        self._parameters = with_key(method, parameters)
        self.more = more
        self._patience = patience
        self._unparsed = bytearray()
        self._sent = 0
        self._failing_since: float | None = None
        self._connected_at = 0.0
        self.finished = False
        self.reusable = False  # After some errors the daemon hangs up, so none leaves a connection to reuse.

    def request(self) -> bytes:
        """The bytes that start the call, or resume it after the last reply that was taken."""
        self._unparsed.clear()
        self._sent += 1
        self._connected_at = time.monotonic()
        call: dict[str, Any] = {"method": self._method, "parameters": self._parameters}
        if self.more:
            call["more"] = True
        return json.dumps(call, allow_nan=False).encode() + b"\0"

    def not_sent(self) -> None:
        """The last request did not leave whole, as on a kept connection whose daemon has died."""
        self._sent -= 1

    def receive(self, data: bytes) -> None:
        if not data:
            raise ConnectionResetError(0, HUNG_UP)
        self._unparsed += data
        if len(self._unparsed) > _MAX_REPLY_BYTES:
            raise ProtocolError("the reply is larger than 64 MiB")

    def next_reply(self) -> dict[str, Any] | None:
        """None if more bytes are needed."""
        end = self._unparsed.find(0)
        if end < 0:
            return None
        frame = self._unparsed[:end]
        del self._unparsed[: end + 1]
        try:
            reply = json.loads(frame)
            parameters: dict[str, Any] = dict(reply.get("parameters") or {})
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise ProtocolError("the reply is not Varlink; is this instar's socket?") from None
        self._failing_since = None
        self.finished = not reply.get("continues")
        if "error" in reply:
            raise from_reply(reply["error"], parameters)
        self.reusable = self.finished
        if "cursor" in parameters:
            self._parameters["cursor"] = parameters["cursor"]
        return parameters

    def retry_delay(self, error: OSError, path: str, *, seen_daemon: bool) -> float:
        """How long to wait before connecting again, or raise if that is of no use."""
        now, cause = time.monotonic(), error.strerror or str(error)
        if not seen_daemon:
            raise NoDaemon(f"no daemon at {path}: {cause}") from None
        # A quiet call that was connected for a while is in a new outage, not still in the last one.
        if self._failing_since is None or (self._connected_at and now - self._connected_at > 5):
            self._failing_since = now
        self._connected_at = 0.0
        waited = now - self._failing_since
        if self._sent and self._method.rpartition(".")[0] not in (INTERFACE, "org.varlink.service"):
            raise ConnectionLost(f"lost the daemon at {path} during {self._method}: {cause}") from None
        if waited >= self._patience:
            kind = ConnectionLost if self._sent else NoDaemon
            raise kind(f"lost the daemon at {path}, and it did not come back: {cause}") from None
        return min(0.01 + waited / 4, 0.5)
