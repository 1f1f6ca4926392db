"""How much more output may be stored: by the free space, and by what the open logs of each user hold.

A child has an `owner` unless it is an admin's. The daemon sends the caps, and until then there are none.
"""

from __future__ import annotations

import errno

from instard import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SMALLEST_CAP = 1 << 16


class Room:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.caps: dict[str, int] = {}
        self._logs: dict[str, tuple[int | None, int]] = {}  # The owner and the size of each.
        self._used: dict[int | None, int] = {}
        self._total = 0

    def note(self, log: str, owner: int | None, size: int) -> None:
        earlier, before = self._logs.pop(log, (owner, 0))
        self._used[earlier] = self._used.get(earlier, 0) - before
        self._used[owner] = self._used.get(owner, 0) + size
        self._total += size - before
        if size:
            self._logs[log] = owner, size

    def cap_for(self, log: str, child: dict[str, Any], own_cap: int) -> int:
        """A log that may not grow loses its oldest part, as it does at its own cap."""
        if not self.caps:
            return own_cap
        room = self.caps["total"] // 2 - self._total
        if (owner := child.get("owner")) is not None:
            room = min(room, self.caps["per_user"] // 2 - self._used.get(owner, 0))
        return min(own_cap, max(self._logs.get(log, (None, 0))[1] + room, _SMALLEST_CAP))

    def require_free_space(self, child: dict[str, Any]) -> None:
        reserve = self.caps.get("reserve", 0) // (1 if "owner" in child else 2)
        if reserve and linux.disk_space(self._folder)[1] < reserve:
            raise OSError(errno.ENOSPC, "the disk is full, but for store.reserve")
