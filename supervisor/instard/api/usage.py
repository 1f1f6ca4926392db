"""The GetUsage method: sums over the ledger, a slice at a time so that no other client waits."""

import time

from instar.messages import UsageReport, UsageRequest, UsageRow
from instard.rpc.calls import Call, More
from instard.store import Store

_SLICE = 2000
_PEAK = 3  # The one column that is a maximum, not a sum.


def get_usage(store: Store, call: Call, request: UsageRequest) -> UsageReport | More:
    progress = call.progress
    if not progress:
        first, last = store.ledger.span()
        since = 0 if request.since_seconds is None else time.time() - request.since_seconds
        progress.update(next=first, last=last, since=since, sums={})
    end = min(progress["next"] + _SLICE, progress["last"])
    uid = None if call.caller.is_admin else call.caller.uid
    rows = store.ledger.sums(request.by, range(progress["next"], end + 1), progress["since"], uid)
    for key, *numbers in rows:
        pairs = enumerate(zip(progress["sums"].get(key, [0] * len(numbers)), numbers, strict=True))
        progress["sums"][key] = [max(pair) if column == _PEAK else sum(pair) for column, pair in pairs]
    if end < progress["last"]:
        progress["next"] = end + 1
        return More([])
    report = [
        UsageRow(key, jobs, round(wall, 3), round(cpu, 3), peak, int(read), int(written), int(kills), round(gpu, 3))
        for key, (jobs, wall, cpu, peak, read, written, kills, gpu) in progress["sums"].items()
    ]
    return UsageReport(sorted(report, key=lambda row: (-row.cpu_seconds, row.key)))
