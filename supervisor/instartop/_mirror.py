"""What is known of the node, from events and from listings. It has no I/O.

An event is prompt, but has no usage and no reason to wait. A listing has both, but is slow, so it may be older than
an event that came meanwhile. Their cursors say which of the two holds.
"""

import time

from msgspec import Struct

from instar import messages as m

_LINGER_SECONDS = 60.0
_MOST_FINISHED = 100
_SHORTEST_SAMPLE_SECONDS = 1.0  # The kernel counts in ticks, so a rate over less is mostly noise.


class Meter(Struct):
    """The rate of a counter of CPU seconds."""

    seconds: float = 0.0
    at: float | None = None
    rate: float | None = None

    def read(self, seconds: float, now: float, age: float | None = None) -> None:
        """Until there are two readings, the rate is the mean over `age`."""
        if self.at is None or seconds < self.seconds:
            self.rate = seconds / max(age, _SHORTEST_SAMPLE_SECONDS) if age is not None else None
        elif now - self.at >= _SHORTEST_SAMPLE_SECONDS:
            self.rate = (seconds - self.seconds) / (now - self.at)
        else:
            return
        self.seconds, self.at = seconds, now


class Entry(Struct):
    job: m.Job
    cursor: int
    seen_at: float
    meter: Meter
    memory: int | None = None

    @property
    def is_finished(self) -> bool:
        return self.job.state in m.FINAL_STATES

    @property
    def is_started(self) -> bool:
        return not self.is_finished and self.job.state != "queued"

    @property
    def holds_resources(self) -> bool:
        """An array's are its tasks', and a step's are its job's."""
        job = self.job
        return self.is_started and not job.array and (job.parent is None or job.array_index is not None)

    @property
    def cpus(self) -> float | None:
        return self.meter.rate if self.is_started else None

    def elapsed(self, now: float) -> float | None:
        job = self.job
        if job.started_at is None or job.state == "queued":
            return None
        if job.elapsed_seconds is None:  # Events and the first release tell only the dates.
            return max((job.finished_at or time.time()) - job.started_at - job.suspended_seconds, 0)
        return job.elapsed_seconds + (now - self.seen_at if job.state == "running" else 0)


class Mirror:
    def __init__(self, status: m.Status) -> None:
        self.status = status
        self.entries: dict[str, Entry] = {}
        self.listed_cursor = -1
        self.is_queue_cut = False
        self.services: list[m.Service] = []
        self.service_news: dict[str, m.ServiceEvent] = {}  # The last word about each one's deploy.
        self.attempts: list[m.Attempt] | None = None  # None for a user who is no admin.
        self.load: m.Load | None = None  # None on a daemon that lacks GetLoad.
        self.host_meter = Meter()

    def forget_events(self) -> None:
        """For when some were missed, or cursors can no longer be compared, as with a new store."""
        self.entries, self.listed_cursor, self.service_news = {}, -1, {}

    def take_event(self, event: m.Event, now: float) -> None:
        if event.service and event.service.what in ("deploying", "applied", "rolled_back", "taken_back"):
            self.service_news[event.service.name] = event.service
        job = event.job
        if job is None:
            return
        if job.state == "succeeded" and job.parent:  # Their array counts them, and they would crowd out the rest.
            self.entries.pop(job.id, None)
        elif job.state in m.FINAL_STATES or event.cursor > self.listed_cursor:
            self._put(job, event.cursor, now)

    def take_listing(self, jobs: list[tuple[m.Job, float]], cursor: int) -> None:
        """All unfinished jobs, each with the time at which it came."""
        listed = {job.id for job, _ in jobs}
        self.listed_cursor = cursor
        self.entries = {
            id: entry
            for id, entry in self.entries.items()
            if id in listed or entry.is_finished or entry.cursor > cursor
        }
        for job, now in jobs:
            known = self.entries.get(job.id)
            if known and known.cursor > cursor and known.job.state != job.state:
                continue
            entry = self._put(job, max(cursor, known.cursor) if known else cursor, now)
            entry.memory = job.usage.memory_bytes
            if job.usage.cpu_seconds is not None:
                entry.meter.read(job.usage.cpu_seconds, now, entry.elapsed(now))

    def take_load(self, load: m.Load | None) -> None:
        self.load = load
        if load:
            self.host_meter.read(load.cpu_seconds, load.now_monotonic)

    def _put(self, job: m.Job, cursor: int, now: float) -> Entry:
        entry, known = Entry(job, cursor, now, Meter()), self.entries.pop(job.id, None)
        if known and known.is_started and entry.is_started:
            entry.meter, entry.memory = known.meter, known.memory
        self.entries[job.id] = entry
        return entry

    def expire(self, now: float, *, keep: str | None) -> None:
        """Drops the jobs that ended a while ago, and all but the latest of a crowd."""
        finished = [entry for id, entry in self.entries.items() if entry.is_finished and id != keep]
        for place, entry in enumerate(reversed(finished)):
            if place >= _MOST_FINISHED or now - entry.seen_at > _LINGER_SECONDS:
                del self.entries[entry.job.id]
