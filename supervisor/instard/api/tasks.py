"""A call that acts on each started task of an array does so a slice at a time, and finishes if its caller hangs up."""

from collections.abc import Callable

from instard.model.job import Record
from instard.rpc.calls import Call, More
from instard.store import Store
from instard.worker import Slice

_SECONDS = 0.04  # Longer than most slices, so that a few dozen tasks take one step, and so one commit.
_LEFT = "tasks_left"  # In a call's progress.


def begin(call: Call, ids: list[str]) -> None:
    call.progress[_LEFT] = ids[::-1]


def has_begun(call: Call) -> bool:
    return _LEFT in call.progress


def go_on(store: Store, call: Call, act: Callable[[Record], None]) -> More | None:
    """Returns None once all have been acted on."""
    left, share = call.progress.get(_LEFT, []), Slice(_SECONDS)
    while left and not share.is_over():
        if record := store.jobs.get(left.pop()):
            act(record)
    return More([], outlives_peer=True) if left else None
