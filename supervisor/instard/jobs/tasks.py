"""Which task of an array starts next."""

import msgspec

from instard.model import arrays, sweeps
from instard.model.job import Record
from instard.runner import clock
from instard.store import Store
from instard.worker import Slice


def next_task(store: Store, array: Record) -> Record | None:
    """Moves the array's position on. That is saved when the task is started, with this `array`.

    With None, a slice went by in skipping tasks that were cancelled or held before their turn.
    """
    task = _next_untouched(store, array) if arrays.untouched(array) else _next_ready(store, array)
    if task:
        fill_in(store, task, array)
    return task


def _next_untouched(store: Store, array: Record) -> Record | None:
    share = Slice()
    while store.jobs.has_row((task := arrays.take_next(array)).job.id):
        if share.is_over():
            store.jobs.put(array, clock.now().wall)
            return None
    return task


def _next_ready(store: Store, array: Record) -> Record:
    task = store.jobs.get(store.queue.first_ready_task(array.job.id) or "")
    if task is None:
        raise store.suspect(array.job.id, LookupError("it counts a task that is not there"))
    task.job.limits = msgspec.structs.replace(array.job.limits)  # It was booked by those.
    task.job.time_seconds, task.job.priority = array.job.time_seconds, array.job.priority
    return task


def fill_in(store: Store, task: Record, array: Record) -> None:
    """Gives a task its values from the array's sweep."""
    if array.has_sweep:
        task.job.variables = sweeps.values_at(store.sweeps.get(array.job), task.job.array_index or 0)
        task.job.command = sweeps.fill(array.job, task.job.variables)
