"""An instar plugin: appends each finished job to a file, and answers questions about it.

[plugins.audit]
use = "./audit.py"
options = { path = "jobs.jsonl" }

$ varlinkctl call DIR/instar.sock org.example.audit.Count '{"state": "failed"}'
"""

import msgspec
import trio

from instar.messages import Event
from instard.plugin import Caller, Context


class Options(msgspec.Struct, forbid_unknown_fields=True):
    path: str | None = None


class CountRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Count the recorded jobs, or those that ended in one state."""

    state: str | None = None


class Count(msgspec.Struct):
    jobs: int


def setup(context: Context) -> None:
    options = msgspec.convert(dict(context.options), Options)  # A mistake here rolls the reconfigure back.
    path = trio.Path(context.config_dir / options.path if options.path else context.state_dir / "jobs.jsonl")
    written = context.counter("audit_records_total", "Jobs written to the audit file.", ["state"])

    async def record(event: Event) -> None:
        if event.job and event.job.finished_at is not None:
            async with await path.open("ab") as file:
                await file.write(msgspec.json.encode(event.job) + b"\n")
            written.inc(event.job.state)

    async def count(request: CountRequest, caller: Caller) -> Count:
        lines = (await path.read_bytes()).splitlines() if await path.exists() else []
        # By id, because a crash can make an event arrive twice.
        states = {job["id"]: job["state"] for job in map(msgspec.json.decode, lines)}
        return Count(sum(request.state in (None, state) for state in states.values()))

    context.on_event(record)
    context.add_method("org.example.audit.Count", count, request=CountRequest, reply=Count)
