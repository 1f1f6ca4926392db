"""The methods Logs and Input."""

import re
from collections.abc import Hashable

from instar.errors import CallError
from instar.messages import InputRequest, InputTaken, LogChunk, LogsRequest
from instard.api.lookup import find_own
from instard.errors import refusal
from instard.logs.log import Log
from instard.logs.reading import Reading, Source
from instard.model import ids
from instard.model.job import Record
from instard.rpc.access import Caller
from instard.rpc.calls import Call, More, Wait
from instard.runner.keeper import Keeper
from instard.runner.streams import Streams
from instard.store import Store, topics


class StreamMethods:
    def __init__(self, store: Store, streams: Streams, keeper: Keeper) -> None:
        self._store = store
        self._streams = streams
        self._keeper = keeper

    def write(self, call: Call, request: InputRequest) -> InputTaken | Wait:
        id = request.id
        record = find_own(self._store, call.caller, id, "write to")
        if record.run.input_was_cut:
            raise _cut_short(id)
        if record.is_finished or record.run.exit:
            return InputTaken(request.offset, True)
        spec = self._store.specs.get(record)
        if not spec.stdin and not spec.terminal:
            raise refusal("WrongState", f"job {id} was submitted without stdin", id=id)
        if record.job.pid is None:
            return Wait(topics.state_of(id))
        if request.terminal:
            self._keeper.resize(ids.child_of(record), request.terminal.rows, request.terminal.columns)
            if not request.data and not request.close:
                return InputTaken(request.offset, False)
        if taken := self._already_taken(request):
            return taken
        return Wait(self._streams.feed(ids.child_of(record), request.offset, request.data, close=request.close))

    def _already_taken(self, request: InputRequest) -> InputTaken | None:
        fed, end = self._streams.fed(request.id), request.offset + len(request.data)
        if fed is None:
            return None
        if fed.offset is None:
            raise _cut_short(request.id)
        if fed.closed or (fed.offset > request.offset and not (request.close and fed.offset >= end)):
            return InputTaken(fed.offset, fed.closed)
        if fed.offset == end and not request.close:
            return InputTaken(end, False)
        if fed.offset < request.offset and fed.asked == request.offset:
            message = f"job {request.id} has been given {fed.offset} bytes, not {request.offset}"
            raise refusal("InvalidRequest", message)
        return None

    def read(self, call: Call, request: LogsRequest) -> LogChunk | More | Wait:
        source = self.source_of(call.caller, request.id, request)
        if source.is_placed:
            return self.read_from(source, call, request)
        if request.follow and not source.is_finished:
            return Wait(self.growth_of(source, 0))
        return LogChunk("stdout", b"", "0")

    def source_of(self, caller: Caller, id: str, request: LogsRequest) -> Source:
        record = find_own(self._store, caller, id, "read the output of")
        job, stream = record.job, request.stream
        if job.array:
            first = f"{job.id}_{re.split('[-,]', job.array.indices)[0]}"
            raise refusal("WrongState", f"{job.id} is an array; name one of its tasks, such as {first}", id=job.id)
        path = {"stdout": job.output, "stderr": job.error}.get(stream)
        if path and path not in ("/dev/stdout", "/dev/stderr"):
            raise refusal("WrongState", f"job {job.id} writes its {stream} to {path}", id=job.id)
        source = Source(job.id, record.is_finished, can_grow=job.pid is not None, end=record.log_end)
        if request.run and record.kind != "step":
            self._narrow(source, record, request.run)
        if not job.service:
            source.child = ids.child_of(record)
        elif job.pid is not None:
            source.name, source.number, source.start = job.service, int(job.id), record.run.log_start
        else:
            source.is_placed = False
        return source

    def _narrow(self, source: Source, record: Record, number: int) -> None:
        id, runs = record.job.id, record.run.number
        if number > runs:
            raise refusal("WrongState", f"job {id} has no run {number}: its last so far is {runs}", id=id)
        before, wanted = (self._store.jobs.earlier_run(id, each) for each in (number - 1, number))
        if number > 1 and before is None:
            raise refusal("WrongState", f"it is no longer known where run {number} of job {id} began", id=id)
        source.start = before.log_end if before else 0
        if number < runs:
            if wanted is None:
                raise refusal("WrongState", f"it is no longer known where run {number} of job {id} ended", id=id)
            source.stop, source.is_finished = wanted.log_end, True

    def log_of(self, name: str, written_to: int) -> Log:
        return self._streams.log(name, written_to)

    def growth_of(self, source: Source, offset: int) -> Hashable:
        """The topic that is notified when there may be more to read, or the source has finished."""
        if not source.is_placed:
            return topics.state_of(source.name)
        if not source.can_grow:
            return topics.output_of(source.name)
        return self._streams.watch(source.name, offset)

    def read_from(self, source: Source, call: Call, request: LogsRequest) -> LogChunk | More | Wait:
        reading = Reading(self._streams.log(source.name, source.end), source, request, call.progress)
        chunks = reading.step(only_one=not call.more)
        if request.attached and source.child and not source.is_finished:
            self._keeper.set_reader_offset(source.child, reading.offset)
        if chunks is not None:
            return More(chunks) if call.more or not chunks else chunks[0]
        if source.is_finished or not request.follow:
            return reading.marker()
        if call.more and request.tail is not None and request.cursor is None and not call.progress.get("is_marked"):
            call.progress["is_marked"] = True  # With no cursor, a caller that resumed would count from a later end.
            return More([reading.marker()])
        return Wait(self.growth_of(source, reading.offset))


def _cut_short(id: str) -> CallError:
    return refusal("Interrupted", f"the keeper was killed, so job {id} saw its input end early")
