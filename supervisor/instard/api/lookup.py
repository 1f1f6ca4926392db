"""Finding the job that a call names."""

from instard.errors import refusal
from instard.model.job import Record
from instard.rpc.access import Caller
from instard.store import Store


def find(store: Store, id: str) -> Record:
    record = store.jobs.get(id)
    if record is None:
        message = f"there is no job {id}; `instar ps --all` lists those that have not been pruned"
        raise refusal("NoSuchJob", message, id=id)
    return record


def find_own(store: Store, caller: Caller, id: str, action: str) -> Record:
    """For its owner and admins alone. `action` completes "may ... job ID"."""
    record = find(store, id)
    caller.require_owner(record.job.uid, f"{action} job {id}")
    return record
