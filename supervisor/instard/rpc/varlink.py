"""Varlink: JSON objects, each ended by NUL, answered in order."""

import functools
import logging
import re
from types import GeneratorType
from typing import Any

import msgspec

from instar import __version__
from instar._exchange import INTERFACE
from instar._methods import ESCAPE_BYTES
from instar.errors import CallError
from instar.messages import Nothing, Request
from instard.errors import refusal
from instard.metrics.registry import Registry
from instard.rpc.access import Gate
from instard.rpc.calls import Call, Interface, Method, More, Steps, Wait
from instard.rpc.connection import Connection
from instard.store import Store, StoreError
from instard.worker import Slice

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 2 << 20
SERVICE = "org.varlink.service"
GRANTED = "granted"  # In a call's progress: it has had its effect, so the caller is owed the outcome.
ANSWER = "answer"  # In a call's progress: its finished reply, which any generation can send.
_STEP_SECONDS = 0.002
_NUL = re.compile(rb"(\\\\)|\\u0000([89a-f][0-9a-f])?")  # An escaped backslash may stand before a plain u0000.

_SERVICE_DESCRIPTION = """\
interface org.varlink.service

method GetInfo() -> (vendor: string, product: string, version: string, url: string, interfaces: []string)

method GetInterfaceDescription(interface: string) -> (description: string)

error InterfaceNotFound (interface: string)

error MethodNotFound (method: string)

error MethodNotImplemented (method: string)

error InvalidParameter (parameter: string)

error PermissionDenied ()

error ExpectedMore ()
"""


class _Envelope(msgspec.Struct):
    method: str
    parameters: dict[str, Any] | None = None
    more: bool | None = None
    oneway: bool | None = None


class _Answer(msgspec.Struct):
    frame: bytes
    method: str  # This and `result` are the labels of the metric.
    result: str


class _DescriptionRequest(Request):
    interface: str


_decode = msgspec.json.Decoder(_Envelope).decode
_encode = msgspec.json.Encoder().encode


def encode_reply(parameters: object) -> bytes:
    return _encode({"parameters": parameters})


def encode_error(error: CallError) -> bytes:
    return _encode({"error": error.name, "parameters": error.parameters})


class Varlink:
    max_request_bytes = MAX_REQUEST_BYTES

    def __init__(self, gate: Gate, store: Store, registry: Registry) -> None:
        self._store = store
        self._gate = gate
        self._interfaces: dict[str, Interface] = {}
        self._methods: dict[str, Method] = {}
        self._calls = registry.counter("instar_rpc_calls_total", "Finished calls.", ["method", "result"])
        methods = {
            "GetInfo": Method(Nothing, self._get_info, only_reads=True),
            "GetInterfaceDescription": Method(_DescriptionRequest, self._get_description, only_reads=True),
        }
        self.add(Interface(SERVICE, _SERVICE_DESCRIPTION, methods))

    def add(self, interface: Interface) -> None:
        self._interfaces[interface.name] = interface
        self._methods |= {f"{interface.name}.{name}": method for name, method in interface.methods.items()}

    def advance(self, connection: Connection) -> bool:
        envelope = self._open_call(connection)
        if envelope is None:
            return False
        method = self._methods.get(envelope.method)
        if method and method.writes and ANSWER not in connection.state.progress:
            connection.wants_to_write = True
            return False
        if connection.gone and (method is None or method.only_reads):
            _close_call(connection)
            return True
        try:
            outcome = self._step(connection, envelope)
        except Exception as error:
            outcome = self._refusal(envelope, error)
        return self._deliver(connection, envelope, outcome)

    def write(self, connection: Connection) -> None:
        """Take a step inside the turn's transaction. A refusal leaves nothing, and the reply follows the commit."""
        envelope, store = connection.parsed, self._store
        store.on_rollback(functools.partial(self._take_back, connection, _encode(connection.state.progress)))
        try:
            with store.transaction():
                outcome = self._step(connection, envelope)
        except StoreError:
            raise
        except Exception as error:
            outcome = self._refusal(envelope, error)
        if isinstance(outcome, Wait):  # What it waits for may happen later in this very turn.
            self._deliver(connection, envelope, outcome)
            store.notifier.subscribe(outcome.topic, connection.wake)
        else:
            store.after_commit(functools.partial(self._deliver, connection, envelope, outcome))

    def _take_back(self, connection: Connection, progress: bytes) -> None:
        self._store.notifier.unsubscribe(connection.topic, connection.wake)
        connection.topic = None
        connection.state.progress.clear()
        connection.state.progress.update(msgspec.json.decode(progress))

    def fail(self, connection: Connection, error: StoreError) -> None:
        """For a step of `write` that cannot be committed."""
        self._deliver(connection, connection.parsed, self._refusal(connection.parsed, error))

    def _open_call(self, connection: Connection) -> _Envelope | None:
        state = connection.state
        if state.call is None:
            end = state.unread.find(0, 0, MAX_REQUEST_BYTES + 1)
            if end < 0:
                if len(state.unread) > MAX_REQUEST_BYTES:
                    self._hang_up(connection, refusal("LimitExceeded", "a request is at most 2 MiB"))
                return None
            state.call = bytes(state.unread[:end])
            del state.unread[: end + 1]
        try:
            envelope: _Envelope = connection.parsed or _decode(state.call)
        except (ValueError, RecursionError) as error:
            problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
            self._hang_up(connection, refusal("InvalidRequest", f"this is not a Varlink call: {problem}"))
            return None
        connection.parsed = envelope
        return envelope

    def _step(self, connection: Connection, envelope: _Envelope) -> _Answer | Wait | More:
        if ANSWER in connection.state.progress:
            frame, method, result = connection.state.progress[ANSWER]
            return _Answer(frame.encode(), method, result)
        outcome = connection.steps or self._invoke(self._find(envelope.method), envelope, connection)
        if isinstance(outcome, GeneratorType):
            connection.steps = outcome
            outcome = _go_on(outcome)
        if isinstance(outcome, Wait):
            return outcome
        if isinstance(outcome, More):
            frames = [_encode({"continues": True, "parameters": reply}) for reply in outcome.replies]
            return More(frames, outcome.outlives_peer)
        return _Answer(encode_reply(outcome), envelope.method, "ok")

    def _refusal(self, envelope: _Envelope, error: Exception) -> _Answer:
        method = envelope.method if envelope.method in self._methods else "unknown"
        return _Answer(encode_error(as_call_error(error, envelope.method)), method, "error")

    def _deliver(self, connection: Connection, envelope: _Envelope, outcome: _Answer | Wait | More) -> bool:
        """Returns whether the connection can take another step."""
        state = connection.state
        adapt = _escape_bytes if _common(envelope).get(ESCAPE_BYTES) is True else bytes
        if isinstance(outcome, Wait):
            connection.topic, connection.outlives_peer = outcome.topic, outcome.outlives_peer
            return False
        if isinstance(outcome, More):
            for frame in outcome.replies:
                state.unsent += adapt(frame) + b"\0"
            connection.outlives_peer = outcome.outlives_peer
            return outcome.outlives_peer or not connection.gone
        if not envelope.oneway:
            state.unsent += adapt(outcome.frame) + b"\0"
        self._calls.inc(outcome.method, outcome.result)
        _close_call(connection)
        return True

    def _find(self, name: str) -> Method:
        interface, _, member = name.rpartition(".")
        if (method := self._interface(interface).methods.get(member)) is None:
            raise CallError(f"{SERVICE}.MethodNotFound", {"method": name[:256]})
        return method

    def _interface(self, name: str) -> Interface:
        if name not in self._interfaces:
            raise CallError(f"{SERVICE}.InterfaceNotFound", {"interface": name[:256]})
        return self._interfaces[name]

    def _invoke(self, method: Method, envelope: _Envelope, connection: Connection) -> object:
        progress = connection.state.progress
        caller = self._gate.identify(connection.state.uid)  # At every step, so a stream ends when its access does.
        if not progress.get(GRANTED):
            self._gate.require_user(caller)
            if method.admins_only:
                caller.require_admin(f"call {envelope.method.rpartition('.')[2]}")
        given = {name: value for name, value in (envelope.parameters or {}).items() if value is not None}
        if isinstance(_common(envelope).get(ESCAPE_BYTES), bool):
            del given[ESCAPE_BYTES]
        try:
            request = msgspec.convert(given, method.request)
        except msgspec.ValidationError as error:
            named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)", str(error))
            parameter, problem = named[1][:256] if named else "parameters", str(error).partition(" - at `")[0]
            problem = problem.replace("`str` of length", "text of length").replace("`", "")[:512]
            details = {"parameter": parameter, "message": f"invalid {parameter}: {problem[0].lower()}{problem[1:]}"}
            raise CallError(f"{SERVICE}.InvalidParameter", details) from None
        more = bool(envelope.more and not envelope.oneway)
        return method.handler(Call(caller, more, progress, connection.fd), request)

    def _hang_up(self, connection: Connection, error: CallError) -> None:
        state = connection.state
        state.unsent += encode_error(error) + b"\0"
        state.call, state.closing = None, True
        state.unread.clear()
        self._calls.inc("unknown", "error")

    def _get_info(self, call: Call, request: Nothing) -> object:
        about = {"vendor": "instar", "product": "instard", "version": __version__, "url": ""}
        return {**about, "interfaces": list(self._interfaces)}

    def _get_description(self, call: Call, request: _DescriptionRequest) -> object:
        return {"description": self._interface(request.interface).description}


class FewMethods(Varlink):
    """Leaves every call alone but those of its own methods."""

    def advance(self, connection: Connection) -> bool:
        envelope = self._open_call(connection)
        return envelope is not None and envelope.method in self._methods and super().advance(connection)

    def _refusal(self, envelope: _Envelope, error: Exception) -> _Answer:
        raise error


def _close_call(connection: Connection) -> None:
    connection.state.call, connection.state.progress = None, {}
    connection.parsed = connection.steps = None


def _go_on(steps: Steps[object]) -> object:
    share = Slice(_STEP_SECONDS)
    try:
        while not share.is_over():
            next(steps)
    except StopIteration as end:
        return end.value
    return More([])


def _common(envelope: _Envelope) -> dict[str, Any]:
    """Where to look for a parameter that all of our own methods take."""
    return (envelope.parameters or {}) if envelope.method.rpartition(".")[0] == INTERFACE else {}


def _escape_bytes(frame: bytes) -> bytes:
    """Write a byte that is not UTF-8 as \\xe9, for clients whose strings cannot hold NUL."""
    return _NUL.sub(lambda match: match[1] or b"\\\\x" + (match[2] or b"00"), frame)


def as_call_error(error: BaseException, method: str) -> CallError:
    if isinstance(error, CallError):
        return error
    if isinstance(error, StoreError):
        log.error("%s failed: the store says: %s", method, error)
        return refusal("Unavailable", f"nothing was changed, because the store says: {error}")
    log.error("%s failed", method, exc_info=error)
    return refusal("InternalError", f"{method} failed with {type(error).__name__}; the daemon's log has more")
