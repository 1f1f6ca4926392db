"""A call that acts on each started task of an array does so a slice at a time, and finishes if its caller hangs up."""

from collections.abc import Callable

from instard.model.job import Record
from instard.rpc.calls import Call, More
from instard.store import Store
from instard.worker import Slice

AT_ONCE = 64  # Up to so many tasks take one step, and so one commit.
_LEFT = "tasks_left"  # In a call's progress.


def begin(call: Call, ids: list[str]) -> None:
    call.progress[_LEFT] = ids[::-1]


def has_begun(call: Call) -> bool:
    return _LEFT in call.progress


def go_on(store: Store, call: Call, act: Callable[[Record], None]) -> More | None:
    """Returns None once all have been acted on."""
    left, share, done = call.progress.get(_LEFT, []), Slice(), 0
    while left and (done < AT_ONCE or not share.is_over()):
        if record := store.jobs.get(left.pop()):
            act(record)
        done += 1
    return More([], outlives_peer=True) if left else None
