"""The method Prune."""

import time
from typing import Any

from instar import messages as m
from instard.api.lookup import find_own
from instard.errors import refusal
from instard.jobs import retention
from instard.rpc.calls import Call, More
from instard.store import Store
from instard.worker import Slice


def prune(store: Store, call: Call, request: m.PruneRequest) -> m.Pruned | More:
    if bool(request.ids) == (request.older_than_seconds is not None) or (request.ids and request.user):
        raise refusal("InvalidRequest", "either name the jobs to prune, or give --older-than, which may be 0")
    if request.user not in (None, call.caller.name, str(call.caller.uid)):
        call.caller.require_admin("prune the jobs of another user")
    progress, share = call.progress, Slice()
    if not progress:
        for id in request.ids:
            record = find_own(store, call.caller, id, "prune")
            if record.job.parent or record.job.service:
                raise refusal("InvalidRequest", f"job {id} goes with {record.job.parent or record.job.service}")
            if not record.is_finished:
                raise refusal("WrongState", f"job {id} is {record.job.state}; cancel it first", id=id)
        before = time.time() - (request.older_than_seconds or 0)
        progress.update(pruned=0, named=sorted(set(request.ids)), before=before, after=(0, 0))
    while not share.is_over():
        found = _next(store, request, progress)
        if found is None:
            return m.Pruned(progress["pruned"])
        id, position = found
        if _is_chosen(store, call, request, id):
            if not retention.prune(store, id, share):
                break
            progress["pruned"] += 1
        progress.update(named=progress["named"][:-1], after=position)
    return More([], outlives_peer=True)


def _next(store: Store, request: m.PruneRequest, progress: dict[str, Any]) -> tuple[str, object] | None:
    if request.ids:
        return (progress["named"][-1], None) if progress["named"] else None
    return store.jobs.next_finished(progress["after"], progress["before"])


def _is_chosen(store: Store, call: Call, request: m.PruneRequest, id: str) -> bool:
    record = store.jobs.get(id)
    if record is None or (record.job.uid != call.caller.uid and not call.caller.is_admin):
        return False
    return request.user in (None, record.job.user, str(record.job.uid))
