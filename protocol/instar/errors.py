"""What a call can raise: the daemon said no (`CallError`), or it could not be asked."""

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
