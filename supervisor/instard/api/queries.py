"""The methods that read jobs."""

import contextlib
from collections.abc import Callable

from instar import messages as m
from instar.text import to_wire
from instard import linux
from instard.api.lookup import find, find_own
from instard.errors import refusal
from instard.model import arrays
from instard.model.job import Record
from instard.model.states import STARTED_STATES
from instard.rpc.calls import Call, Steps, Wait
from instard.runner import clock
from instard.runner.groups import Groups
from instard.scheduler.queue import Queue
from instard.store import Store, topics

_SCANNED_PER_PAGE = 2000
_SCANNED_BYTES_PER_PAGE = 4 << 20
_PAGE_BYTES = 1 << 20


class Queries:
    def __init__(self, store: Store, groups: Groups, queue: Queue) -> None:
        self._store = store
        self._groups = groups
        self._queue = queue

    def _show(self, records: list[Record]) -> Steps[list[m.Job]]:
        """With what is true just now, and not stored."""
        explain = self._queue.explainer()
        members = [self._describe(record, explain) for record in records]
        for record, tasks in zip(records, members, strict=True):
            self._measure(record)
            yield
            for id in tasks:
                if task := self._store.jobs.get(id):
                    self._measure(task)
                    arrays.add_usage(record.job.usage, task.job.usage)
                yield
        return [record.job for record in records]

    def _describe(self, record: Record, explain: Callable[[Record], str | None]) -> list[str]:
        """Returns the tasks whose usage its own lacks."""
        job = record.job
        if job.state == "queued" or (job.array and job.state == "running" and "running" not in job.array.counts):
            array = self._store.jobs.get(job.parent) if job.parent else None
            job.reason = explain(array or record)
        if job.elapsed_seconds is None:
            job.elapsed_seconds = record.elapsed(clock.now())
        return self._store.jobs.member_ids(job.id) if job.array and not record.is_finished else []

    def _measure(self, record: Record) -> None:
        if record.job.state in STARTED_STATES and not record.run.measured and not record.job.array:
            with contextlib.suppress(OSError):
                record.job.usage = self._groups.of(record).usage()

    def get_job(self, call: Call, request: m.JobRequest) -> Steps[m.JobReply]:
        (job,) = yield from self._show([find(self._store, request.id)])
        return m.JobReply(job)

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
        states = set(request.states or (every_state if request.all else m.ACTIVE_STATES))
        page, records = m.JobPage([], self._store.events.latest()), list[Record]()
        room, unscanned = _PAGE_BYTES, _SCANNED_BYTES_PER_PAGE
        unfinished = sorted(states) if states <= set(m.ACTIVE_STATES) else []
        with self._store.jobs.scan(int(request.after or 0), unfinished, tasks=request.tasks) as found:
            last = None
            for scanned, (seq, record, size) in enumerate(found):
                if len(records) == request.limit or min(room, unscanned) <= 0 or scanned == _SCANNED_PER_PAGE:
                    page.next = str(last)
                    break
                last, unscanned = seq, unscanned - size
                if record and _is_wanted(record.job, states, request):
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


def _is_wanted(job: m.Job, states: set[str], request: m.ListJobsRequest) -> bool:
    is_theirs = request.user in (None, job.user, str(job.uid))
    return _is_in(job, states) and is_theirs and request.labels.items() <= job.labels.items()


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
