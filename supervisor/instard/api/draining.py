"""The methods Drain and Undrain."""

from instar import messages as m
from instard.errors import refusal
from instard.rpc.calls import Call, Wait
from instard.scheduler.queue import Queue
from instard.store import Store, topics


def drain(store: Store, queue: Queue, call: Call, request: m.DrainRequest) -> m.Drained | Wait:
    if not call.progress:
        reason = f": {request.reason}" if request.reason else ""
        why = f"the node is drained by {call.caller.name}{reason}"
        if why != queue.drained():
            queue.set_drained(why)
            store.events.append(m.NodeEvent("drained", why))
        call.progress["recorded"] = True
    elif not queue.drained():
        raise refusal("Interrupted", "the node was undrained before its jobs had ended")
    left = store.bookings.started(instances_too=False)
    return Wait(topics.ANY_FINISHED) if request.wait and left else m.Drained(left)


def undrain(store: Store, queue: Queue, call: Call, request: m.Nothing) -> m.Nothing:
    if queue.drained():
        store.events.append(m.NodeEvent("undrained", f"the node is undrained by {call.caller.name}"))
    queue.set_drained(None)
    store.announce(topics.ANY_FINISHED)  # A Drain that waits must learn of this.
    return m.Nothing()
