"""The methods Events and History."""

import msgspec

from instar import messages as m
from instar.errors import CallError
from instard.errors import refusal
from instard.rpc.calls import Call, More, Wait
from instard.store import Store, topics

_EVENT_BATCH = 32


def history(store: Store, call: Call, request: m.HistoryRequest) -> m.History:
    return m.History(store.history.latest(request.limit, request.before))


def events(store: Store, call: Call, request: m.EventsRequest) -> More | Wait:
    if not call.more:
        raise CallError("org.varlink.service.ExpectedMore")
    if "cursor" not in call.progress:
        call.progress["cursor"] = store.events.latest() if request.cursor is None else request.cursor
    cursor = call.progress["cursor"]
    rows = store.events.after(cursor, _EVENT_BATCH, None if call.caller.is_admin else call.caller.uid)
    is_kept = rows[0][0] == cursor + 1 if rows else cursor <= store.events.latest()
    if not is_kept:
        oldest, latest = store.events.oldest(), store.events.latest()
        message = f"cursor {cursor} is not among those kept, {oldest} to {latest}; list jobs anew"
        raise refusal("CursorExpired", message, oldest=oldest)
    if not rows:
        return Wait(topics.EVENTS)
    call.progress["cursor"] = rows[-1][0]
    return More([msgspec.Raw(body) for _, body in rows if body])
