"""What a call can raise: the daemon said no (`CallError`), or it could not be asked.

Each error of the RPC has a subclass of `CallError` with the same name.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class InstarError(Exception):
    """The base of every error in this package."""


class NoDaemon(InstarError):
    """Nothing could be reached at the socket. The call was not sent."""


class ConnectionLost(InstarError):
    """The daemon went away during a call and did not come back in time. The call may have run."""


class ProtocolError(InstarError):
    """The peer sent something that is not Varlink."""


class TimedOut(InstarError, TimeoutError):
    """The `timeout` of a wait has passed. What it waited for goes on."""


class Unanswered(TimedOut):
    """The daemon was down or stuck for all of the `timeout`, so nothing is known about what was waited for."""


class CallError(InstarError):
    """A Varlink error, such as `io.instar.NoSuchJob`. Plugin methods raise it to refuse a call."""

    def __init__(self, name: str, parameters: dict[str, Any] | None = None) -> None:
        self.name = name
        self.parameters = parameters or {}
        super().__init__(name, self.parameters)

    def __str__(self) -> str:
        if "message" in self.parameters:
            return str(self.parameters["message"])
        details = ", ".join(f"{key} {value}" for key, value in self.parameters.items())
        return f"{self.name}: {details}" if details else self.name


class InterfaceNotFound(CallError):
    """The daemon has no such interface, as when a plugin is not loaded."""


class MethodNotFound(CallError):
    """The interface has no such method, as in an older release."""


class MethodNotImplemented(CallError):
    """The interface describes the method, and nothing serves it."""


class InvalidParameter(CallError):
    """A parameter is missing, unknown to this daemon, or of the wrong type or range."""


class ExpectedMore(CallError):
    """The method answers with a stream, and was called for one reply."""


# `make interface` copies the docstrings from here on into io.instar.varlink.
class NoSuchJob(CallError):
    """It never existed, or has been pruned."""


class NoSuchService(CallError):
    """It is not in the applied config."""


class NotReady(CallError):
    """An instance did not get ready, so the change was rolled back."""


class KeyConflict(CallError):
    """The key was used for another request."""


class WrongState(CallError):
    """That cannot be done to the job as it is now."""


class Rejected(CallError):
    """A preresume hook did not accept, and the job stays suspended."""


class VoteExpired(CallError):
    """The vote is too old, used or void."""


class CannotStart(CallError):
    """There is no room for it now, or there never will be."""


class InvalidRequest(CallError):
    """The parameters have the right types, and make no sense."""


class PermissionDenied(CallError):
    """See [access] in the config."""


class NotEnforceable(CallError):
    """A limit cannot be enforced on this node."""


class LimitExceeded(CallError):
    """It goes beyond a maximum, which the message names."""


class CursorExpired(CallError):
    """Those events are gone; list the jobs anew."""


class RolledBack(CallError):
    """The reconfigure failed, and generation serves."""


class Unavailable(CallError):
    """The daemon is stopping, or cannot write its store. Nothing was changed."""


class Interrupted(CallError):
    """Something else cut the call short."""


class InternalError(CallError):
    """A bug; the daemon's log has more."""


_OF_VARLINK = (InterfaceNotFound, MethodNotFound, MethodNotImplemented, InvalidParameter, ExpectedMore)
_OF_INSTAR = [kind for kind in CallError.__subclasses__() if kind not in _OF_VARLINK]
_BY_NAME = {f"io.instar.{kind.__name__}": kind for kind in _OF_INSTAR}
_BY_NAME |= {f"org.varlink.service.{kind.__name__}": kind for kind in (*_OF_VARLINK, PermissionDenied)}


def from_reply(name: str, parameters: dict[str, Any] | None = None) -> CallError:
    """The exception for a Varlink error. One from a plugin or a later release is a plain `CallError`."""
    kind = _BY_NAME.get(str(name), CallError)  # A broken peer may send a list as the name.
    return kind(name, parameters)
