"""The methods that read jobs."""

import contextlib

from instar import messages as m
from instar.text import to_wire
from instard import linux
from instard.api import selection
from instard.api.lookup import find, find_own
from instard.errors import refusal
from instard.jobs.tasks import fill_in
from instard.model import arrays
from instard.model.job import Record
from instard.model.states import STARTED_STATES
from instard.rpc.access import Caller
from instard.rpc.calls import Call, Steps, Wait
from instard.runner import clock
from instard.runner.groups import Groups
from instard.scheduler.outlook import Outlook
from instard.scheduler.queue import Queue
from instard.store import Store, topics

_SCANNED_PER_PAGE = 2000
_NAMED_PER_PAGE = 250
_SCANNED_BYTES_PER_PAGE = 4 << 20
_PAGE_BYTES = 1 << 20


class Queries:
    def __init__(self, store: Store, groups: Groups, queue: Queue) -> None:
        self._store = store
        self._groups = groups
        self._queue = queue

    def _show(self, records: list[Record]) -> Steps[list[m.Job]]:
        """With what is true just now, and not stored."""
        outlook = Outlook(self._store, self._queue)
        members = [self._describe(record, outlook) for record in records]
        for record, tasks in zip(records, members, strict=True):
            self._measure(record)
            if _waits(record):
                record.job.position = outlook.position(record)
                record.job.expected_start_at = yield from outlook.expected_start(record)
            yield
            for id in tasks:
                if task := self._store.jobs.get(id):
                    self._measure(task)
                    arrays.add_usage(record.job.usage, task.job.usage)
                yield
        return [record.job for record in records]

    def _describe(self, record: Record, outlook: Outlook) -> list[str]:
        """Returns the tasks whose usage its own lacks."""
        job = record.job
        has_no_values = record.kind == "task" and job.pid is None and not job.variables
        array = self._store.jobs.get(job.parent) if job.parent and (has_no_values or job.state == "queued") else None
        if array and has_no_values:
            fill_in(self._store, record, array)
        is_idle_array = job.array and job.state == "running" and ("running" not in job.array.counts or job.held_by)
        if job.state == "queued" or is_idle_array:
            job.reason = outlook.reason(record if record.is_deferred else array or record)
        job.steps = record.steps
        if job.array:
            job.array.reached = record.position
        if job.elapsed_seconds is None:
            job.elapsed_seconds = record.elapsed(clock.now())
        return self._store.jobs.started_member_ids(job.id) if job.array and not record.is_finished else []

    def _measure(self, record: Record) -> None:
        if record.job.state in STARTED_STATES and not record.run.measured and not record.job.array:
            with contextlib.suppress(OSError):
                record.job.usage = self._groups.of(record).usage()

    def get_job(self, call: Call, request: m.JobRequest) -> Steps[m.JobReply]:
        (job,) = yield from self._show([find(self._store, request.id)])
        return m.JobReply(job)

    def list_runs(self, call: Call, request: m.JobRequest) -> Steps[m.Runs]:
        record = find(self._store, request.id)
        earlier = [each.job for each in self._store.jobs.earlier_runs(record.job.id)]
        return m.Runs([*earlier, *(yield from self._show([record]))])

    def wait(self, call: Call, request: m.JobRequest) -> m.JobReply | Wait:
        record = find(self._store, request.id)
        return m.JobReply(record.job) if record.is_finished else Wait(topics.state_of(request.id))

    def list_jobs(self, call: Call, request: m.ListJobsRequest) -> Steps[m.JobPage]:
        every_state = (*m.ACTIVE_STATES, *m.FINAL_STATES)
        for state in request.states:
            if state not in every_state:
                raise refusal("InvalidRequest", f"{state[:50]!r} is not a state; choose from {', '.join(every_state)}")
        if request.after is not None and not (request.after.isdecimal() and len(request.after) < 19):
            raise refusal("InvalidRequest", "after must be the next of an earlier page")
        states = set(request.states or (every_state if request.all or request.ids else m.ACTIVE_STATES))
        page, records = m.JobPage([], self._store.events.latest()), list[Record]()
        room, unscanned = _PAGE_BYTES, _SCANNED_BYTES_PER_PAGE
        unfinished = sorted(states) if states <= set(m.ACTIVE_STATES) else []
        after, most = int(request.after or 0), _NAMED_PER_PAGE if request.ids else _SCANNED_PER_PAGE
        named = contextlib.nullcontext(selection.named(self._store, request.ids, after, tasks=request.tasks))
        scan = self._store.jobs.scan(after, unfinished, tasks=request.tasks, since=request.since_at or 0)
        with named if request.ids else scan as found:
            last = None
            for scanned, (seq, record, size) in enumerate(found):
                if len(records) == request.limit or min(room, unscanned) <= 0 or scanned == most:
                    page.next = str(last)
                    break
                last, unscanned = seq, unscanned - size
                if record and _is_wanted(record.job, states, request, call.caller):
                    records.append(record)
                    room -= size
        page.jobs = yield from self._show(records)
        return page

    def list_processes(self, call: Call, request: m.JobRequest) -> Steps[m.Processes]:
        record = find_own(self._store, call.caller, request.id, "list the processes of")
        processes = []
        for target in map(self._store.jobs.get, self._store.jobs.target_ids(record)):
            for pid in self._groups.pids(target) if target and target.job.state in STARTED_STATES else ():
                if process := _process(pid):
                    processes.append(process)
                yield
            yield
        return m.Processes(processes)


def _waits(record: Record) -> bool:
    job = record.job
    return "queued" in job.array.counts and not record.stop if job.array else job.state == "queued"


def _is_wanted(job: m.Job, states: set[str], request: m.ListJobsRequest, caller: Caller) -> bool:
    if request.controllable and (job.service or not (caller.is_admin or job.uid == caller.uid)):
        return False
    if request.since_at and (job.finished_at or request.since_at) < request.since_at:
        return False
    is_theirs = request.user in (None, job.user, str(job.uid))
    is_so_called = request.name in (None, job.name) and request.labels.items() <= job.labels.items()
    return _is_in(job, states) and is_theirs and is_so_called


def _is_in(job: m.Job, states: set[str]) -> bool:
    """An array stands for its tasks, so it is also in the state of each that has yet to finish."""
    tasks = job.array.counts if job.array else ()
    return job.state in states or any(state in states and state in m.ACTIVE_STATES for state in tasks)


def _process(pid: int) -> m.Process | None:
    if (stat := linux.process_stat(pid)) is None:
        return None
    try:
        # Not cmdline: reading that waits for the process's memory, which its owner can hold up for ever.
        with open(f"/proc/{pid}/comm", "rb") as file:
            name = file.read().removesuffix(b"\n")
    except OSError:
        return None
    return m.Process(pid, int(stat[1]), stat[0].decode(), to_wire(name))
