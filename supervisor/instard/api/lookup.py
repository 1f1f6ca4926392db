"""Finding the job that a call names."""

import functools
import re

from instard.errors import refusal
from instard.model.job import Record
from instard.rpc.access import Caller
from instard.store import Store


def find(store: Store, id: str) -> Record:
    return _found(store.jobs.get(id), id)


def _found(record: Record | None, id: str) -> Record:
    if record is None:
        message = f"there is no job {id}; `instar ps --all` lists those that have not been pruned"
        if re.search(r"[\[,]|_[0-9]+-", id):
            message = f"{id} is not the id of one job; only selectors take a range, written as in '12_[3-7]'"
        elif id[:1].isalpha():
            message = f"there is no job {id}, and only an id will do here; `instar ps --all --name {id}` shows those"
        raise refusal("NoSuchJob", message, id=id)
    return record


def outcomes(store: Store, ids: set[str]) -> dict[str, str | None]:
    """The final state of each, or None. There can be thousands, so this reads no record that it can do without."""
    found, get_array = store.jobs.outcomes(ids), functools.cache(store.jobs.get)
    for id in ids - found.keys():
        task = _found(store.jobs.unstarted_task(id, get_array), id)
        found[id] = task.job.state if task.is_finished else None
    return found


def find_own(store: Store, caller: Caller, id: str, action: str) -> Record:
    """For its owner and admins alone. `action` completes "may ... job ID"."""
    record = find(store, id)
    caller.require_owner(record.job.uid, f"{action} job {id}")
    return record
