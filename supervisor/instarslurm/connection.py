"""The connection to the daemon."""

from __future__ import annotations

import time

from instar._channel import Channel
from instar._exchange import with_key
from instar.errors import LimitExceeded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._link import Deadline


class Connection(Channel):
    """A loop in a script can start more commands at once than its user may have connections. They wait their turn."""

    outwaits_cap = False  # Then `patience` is only for a daemon that is away.

    def call(self, method: str, deadline: Deadline | None = None, /, **parameters: object) -> dict[str, Any]:
        began, parameters = time.monotonic(), with_key(method, parameters)  # A refused call may be a resumed one.
        while True:
            try:
                return super().call(method, deadline, **parameters)
            except LimitExceeded as error:
                waited = time.monotonic() - began
                if "rpc.max_connections" not in str(error) or (waited >= self.patience and not self.outwaits_cap):
                    raise
            time.sleep(min(0.05 + waited / 4, 2))


def another(channel: Channel, patience: float) -> Channel:
    """For another thread."""
    other = Connection(channel.path, patience)
    other.outwaits_cap = True
    other.expect_daemon()
    return other
