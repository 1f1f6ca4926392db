"""The bytes that connections hold in the daemon: requests that are open or not yet whole, and replies not yet read."""

from collections import Counter
from collections.abc import Callable

from instar._units import format_size
from instard.config.model import Rpc
from instard.rpc.connection import Connection


class Buffers:
    def __init__(self, limits: Rpc, is_admin: Callable[[int], bool]) -> None:
        self._limits = limits
        self._is_admin = is_admin
        self._sizes: dict[Connection, int] = {}
        self._by_uid: Counter[int] = Counter()
        self.total = 0

    def count(self, connection: Connection, size: int) -> None:
        if growth := size - self._sizes.pop(connection, 0):
            self._by_uid[connection.state.uid] += growth
            self.total += growth
        if size:
            self._sizes[connection] = size

    def excess(self, uid: int) -> tuple[Connection, str] | None:
        """After a connection of that user has grown: the one that must go, and why."""
        limits = self._limits
        if self._by_uid[uid] > limits.max_buffered_per_user and not self._is_admin(uid):
            cap = f"rpc.max_buffered_per_user, {format_size(limits.max_buffered_per_user)}"
        elif self.total > limits.max_buffered:
            cap = f"rpc.max_buffered, {format_size(limits.max_buffered)}"
            uid = max(+self._by_uid, key=lambda each: (not self._is_admin(each), self._by_uid[each]))
        else:
            return None
        largest = max((each for each in self._sizes if each.state.uid == uid), key=self._sizes.__getitem__)
        return largest, f"unfinished requests and unread replies exceed {cap}, and this connection holds the most"
