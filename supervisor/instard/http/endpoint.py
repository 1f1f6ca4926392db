"""GET /metrics. Each request is parsed afresh from the connection's bytes, so it can cross a handoff."""

import contextlib

import h11

from instard.metrics.registry import Registry
from instard.rpc.connection import Connection

MAX_REQUEST_BYTES = 16 << 10
_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Http:
    max_request_bytes = MAX_REQUEST_BYTES

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def advance(self, connection: Connection) -> bool:
        state = connection.state
        if not state.unread:
            return False
        parser = h11.Connection(h11.SERVER, MAX_REQUEST_BYTES)
        parser.receive_data(bytes(state.unread))
        method = b"GET"
        try:
            if not isinstance(request := parser.next_event(), h11.Request):
                return False
            method = request.method
            if isinstance(parser.next_event(), h11.EndOfMessage):
                state.unread = bytearray(parser.trailing_data[0])
            status, body = self._answer(request)
        except h11.RemoteProtocolError as error:
            status, body = error.error_status_hint, b"bad request\n"
        headers = [("Content-Type", _TEXT), ("Content-Length", str(len(body)))]
        if status == 405:
            headers.append(("Allow", "GET, HEAD"))
        with contextlib.suppress(h11.LocalProtocolError):
            state.unsent += parser.send(h11.Response(status_code=status, headers=headers)) or b""
            if method != b"HEAD":
                state.unsent += parser.send(h11.Data(body)) or b""
            parser.send(h11.EndOfMessage())
        state.closing = parser.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}
        return True

    def _answer(self, request: h11.Request) -> tuple[int, bytes]:
        if request.method not in (b"GET", b"HEAD"):
            return 405, b"use GET\n"
        if request.target.partition(b"?")[0] != b"/metrics":
            return 404, b"the metrics are at /metrics\n"
        return 200, self._registry.render()
