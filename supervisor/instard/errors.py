"""The two ways in which the daemon says no, and the words for a cause."""

from instar._exchange import INTERFACE
from instar.errors import CallError


class LoadError(Exception):
    """This generation cannot serve. `reason` is a metric label, so it comes from a small fixed set."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def refusal(name: str, message: str, /, **details: object) -> CallError:
    return CallError(f"{INTERFACE}.{name}", {**details, "message": message})


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or repr(error)
