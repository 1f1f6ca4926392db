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
from instard.rpc.calls import Call, Wait
from instard.runner import clock
from instard.runner.groups import Groups
from instard.scheduler.queue import Queue
from instard.store import Store, topics
from instard.store.bodies import decode_record

_SCANNED_PER_PAGE = 2000
_PAGE_BYTES = 1 << 20


class Queries:
    def __init__(self, store: Store, groups: Groups, queue: Queue) -> None:
        self._store = store
        self._groups = groups
        self._queue = queue

    def _view(self, record: Record, explain: Callable[[Record], str | None]) -> m.Job:
        """With what is true just now, and not stored."""
        job = record.job
        if job.state == "queued" or (job.array and job.state == "running" and "running" not in job.array.counts):
            array = self._store.jobs.get(job.parent) if job.parent else None
            job.reason = explain(array or record)
        elif job.state in STARTED_STATES and not record.run.measured and not job.array:
            with contextlib.suppress(OSError):
                job.usage = self._groups.of(record).usage()
        if job.array and not record.is_finished:
            for task in self._store.jobs.members(job.id):
                arrays.add_usage(job.usage, self._view(task, explain).usage)
        if job.elapsed_seconds is None:
            job.elapsed_seconds = record.elapsed(clock.now())
        return job

    def get_job(self, call: Call, request: m.JobRequest) -> m.JobReply:
        return m.JobReply(self._view(find(self._store, request.id), self._queue.explainer()))

    def wait(self, call: Call, request: m.JobRequest) -> m.JobReply | Wait:
        record = find(self._store, request.id)
        return m.JobReply(record.job) if record.is_finished else Wait(topics.state_of(request.id))

    def list_jobs(self, call: Call, request: m.ListJobsRequest) -> m.JobPage:
        every_state = (*m.ACTIVE_STATES, *m.FINAL_STATES)
        for state in request.states:
            if state not in every_state:
                raise refusal("InvalidRequest", f"{state[:50]!r} is not a state; choose from {', '.join(every_state)}")
        if request.after is not None and not (request.after.isdecimal() and len(request.after) < 19):
            raise refusal("InvalidRequest", "after must be the next of an earlier page")
        states = set(request.states or (every_state if request.all else m.ACTIVE_STATES))
        page, room = m.JobPage([], self._store.events.latest()), _PAGE_BYTES
        unfinished = sorted(states) if states <= set(m.ACTIVE_STATES) else []
        with self._store.jobs.scan(int(request.after or 0), unfinished) as found:
            last, explain = None, self._queue.explainer()
            for scanned, (seq, kind, body) in enumerate(found):
                if len(page.jobs) == request.limit or room <= 0 or scanned == _SCANNED_PER_PAGE:
                    page.next = str(last)
                    break
                last = seq
                if kind == "task" and not request.tasks:
                    continue
                record = decode_record(body)
                job = record.job
                is_theirs = request.user in (None, job.user, str(job.uid))
                if _is_in(job, states) and is_theirs and request.labels.items() <= job.labels.items():
                    page.jobs.append(self._view(record, explain))
                    room -= len(body)
        return page

    def list_processes(self, call: Call, request: m.JobRequest) -> m.Processes:
        record = find_own(self._store, call.caller, request.id, "list the processes of")
        targets = self._store.jobs.targets(record)
        pids = [pid for each in targets if each.job.state in STARTED_STATES for pid in self._groups.pids(each)]
        return m.Processes([process for process in map(_describe, pids) if process])


def _is_in(job: m.Job, states: set[str]) -> bool:
    """An array stands for its tasks, so it is also in the state of each that has yet to finish."""
    tasks = job.array.counts if job.array else ()
    return job.state in states or any(state in states and state in m.ACTIVE_STATES for state in tasks)


def _describe(pid: int) -> m.Process | None:
    if (stat := linux.process_stat(pid)) is None:
        return None
    try:
        # Not cmdline: reading that waits for the process's memory, which its owner can hold up for ever.
        with open(f"/proc/{pid}/comm", "rb") as file:
            name = file.read().removesuffix(b"\n")
    except OSError:
        return None
    return m.Process(pid, int(stat[1]), stat[0].decode(), to_wire(name))
