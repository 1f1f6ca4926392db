"""Whose call is served next.

Admins come first, with a slice of their own. Among admins, and among users, the lane that has had the least time is
next. Each user, and each process of an admin, has one lane for new calls and one for calls under way. So a thousand
streams hold up no new call.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator

from instard.rpc.connection import Connection

_REMEMBERED = 1000  # Idle lanes, each of which may have a little to make up for.
_Lane = tuple[int, bool]  # A user's uid or an admin's pid, and whether its calls are new.


class _Lanes:
    def __init__(self) -> None:
        self.waiting: dict[_Lane, OrderedDict[Connection, None]] = {}
        self.spent: dict[_Lane, float] = {}
        self.floor = 0.0  # A lane that was idle starts from here, so it cannot save up time.


class Turns:
    def __init__(self, is_admin: Callable[[int], bool]) -> None:
        self._is_admin = is_admin
        self._admins, self._users = _Lanes(), _Lanes()
        self._places: dict[Connection, tuple[_Lanes, _Lane]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, connection: Connection, *, is_new: bool = False) -> None:
        if connection in self._places:
            return
        state = connection.state
        lanes, caller = (self._admins, state.pid) if self._is_admin(state.uid) else (self._users, state.uid)
        lane = caller, is_new
        if lane not in lanes.waiting:
            lanes.waiting[lane] = OrderedDict()
            lanes.spent[lane] = max(lanes.spent.get(lane, 0.0), lanes.floor)
        lanes.waiting[lane][connection] = None
        self._places[connection] = lanes, lane

    def discard(self, connection: Connection) -> None:
        if connection in self._places:
            lanes, lane = self._places.pop(connection)
            del lanes.waiting[lane][connection]
            if not lanes.waiting[lane]:
                del lanes.waiting[lane]

    def take(self, seconds: float) -> Iterator[Connection]:
        """For that long to admins, and as long to users. A lane pays for the time until the next is asked for."""
        for lanes in (self._admins, self._users):
            left = seconds
            if len(lanes.spent) > 2 * len(lanes.waiting) + _REMEMBERED:
                lanes.spent = {lane: lanes.spent[lane] for lane in lanes.waiting}
            while lanes.waiting and left > 0:
                lane = min(lanes.waiting, key=lanes.spent.__getitem__)
                connection = next(iter(lanes.waiting[lane]))
                self.discard(connection)
                lanes.floor, began = lanes.spent[lane], time.monotonic()
                yield connection
                took = time.monotonic() - began
                lanes.spent[lane] += took
                left -= took
