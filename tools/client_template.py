"""The one source of `instar.client` and `instar.aio`. `make interface` writes both, with make_clients.py.

- Write the async form. The blocking one is the same without `async` and `await`.
- A method that calls `wire(m.SomeRequest, locals())` gains a typed, documented keyword for each field of that
  request, but for those that it declares itself or passes to `wire`.
- What differs between the two goes under `# if async` and `# if blocking`, up to `# end`.
"""

# ruff: noqa: F811
import contextlib
import os
import re
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, Self, Unpack

from instar import messages as m
from instar._async_channel import AsyncChannel
from instar._exchange import RECONNECT_SECONDS
from instar._search import Search
from instar._typed import Argument, NoOthers, deadlines, parse, place, wire


class AsyncClient:
    # if async
    """Any number of tasks may share one client: each open call has a connection of its own.

    Cancelling a call closes its connection. Read streams under `contextlib.aclosing`.
    """

    # if blocking
    """Each method blocks until the daemon answers. Use one client in one thread at a time."""
    # end

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        dir: str | os.PathLike[str] | None = None,
        host: str | None = None,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        """Finds the daemon as the `instar` command does, and connects at the first call.

        Args:
            socket: The daemon's socket.
            dir: The folder that was given to `instard --dir`.
            host: The node to reach through ssh.
            reconnect_seconds: If the daemon dies, a call tries this long to resume. Nothing runs twice, and no
                stream has a gap.
        """
        self._channel = AsyncChannel(place(socket, dir, host), reconnect_seconds)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connection that is kept between calls."""
        await self._channel.aclose()

    async def call(self, method: str, /, **parameters: object) -> dict[str, Any]:
        """Any method, a plugin's too, with its parameters named as on the wire."""
        return await self._channel.call(method, **parameters)

    async def status(self) -> m.Status:
        """The daemon's versions, job counts and free resources."""
        return parse(await self.call("Status"), m.Status)

    async def submit(self, command: Sequence[Argument], **unchecked: Unpack[NoOthers]) -> str:
        """Queue a job, and return its id."""
        return parse(await self.call("Submit", **wire(m.SubmitRequest, locals())), m.Submitted).id

    async def release(self, id: str, rank: int) -> m.Job:
        """Start a part that is held. Returns once it runs."""
        return parse(await self.call("Release", **wire(m.ReleaseRequest, locals())), m.JobReply).job

    async def get_job(self, id: str) -> m.Job:
        """The job as it is now."""
        return parse(await self.call("GetJob", **wire(m.JobRequest, locals())), m.JobReply).job

    async def list_jobs(self, **unchecked: Unpack[NoOthers]) -> m.JobPage:
        """One page of jobs, oldest first. `iter_jobs` goes through all pages."""
        return parse(await self.call("ListJobs", **wire(m.ListJobsRequest, locals())), m.JobPage)

    async def iter_jobs(self, *, page_size: int | None = None) -> AsyncGenerator[m.Job, None]:
        """Each job once, oldest first, as it was when its page was fetched. Those added meanwhile come last.

        Args:
            page_size: How many jobs to fetch at a time, up to 1,000.
        """
        parameters = wire(m.ListJobsRequest, locals(), limit=page_size, after=None)
        while True:
            page = parse(await self.call("ListJobs", **parameters), m.JobPage)
            for job in page.jobs:
                yield job
            if page.next is None:
                return
            parameters["after"] = page.next

    async def wait(self, id: str, *, timeout: float | None = None) -> m.Job:
        """Return the job once it has finished.

        Args:
            timeout: Raise `TimedOut` after this many seconds, and leave the job alone. 0 looks once.
        """
        parameters = wire(m.JobRequest, locals())
        if timeout is None:
            return parse(await self.call("Wait", **parameters), m.JobReply).job
        to_answer, to_finish = deadlines(self._channel, timeout, f"job {id} has not finished")
        job = parse(await self._channel.call("GetJob", to_answer, id=id), m.JobReply).job
        if job.state in m.FINAL_STATES:
            return job
        return parse(await self._channel.call("Wait", to_finish, **parameters), m.JobReply).job

    async def cancel(self, id: str, **unchecked: Unpack[NoOthers]) -> m.Job:
        """Send SIGTERM to every process of a job, and SIGKILL after the grace. Returns at once."""
        return parse(await self.call("Cancel", **wire(m.CancelRequest, locals())), m.JobReply).job

    async def hold(self, id: str) -> m.Job:
        """Keep a queued job from starting, or an array from starting more tasks."""
        return parse(await self.call("Hold", **wire(m.JobRequest, locals())), m.JobReply).job

    async def unhold(self, id: str) -> m.Job:
        """Let a job that is held start."""
        return parse(await self.call("Unhold", **wire(m.JobRequest, locals())), m.JobReply).job

    async def requeue(self, id: str, **unchecked: Unpack[NoOthers]) -> m.Job:
        """Stop a job's run, and queue it for another under the same id. Returns at once."""
        return parse(await self.call("Requeue", **wire(m.RequeueRequest, locals())), m.JobReply).job

    async def rerun(self, id: str, **unchecked: Unpack[NoOthers]) -> str:
        """Queue a new job like a finished one, and return its id."""
        return parse(await self.call("Rerun", **wire(m.RerunRequest, locals())), m.Submitted).id

    async def list_runs(self, id: str) -> list[m.Job]:
        """The job as each of its runs ended, and then as it is now."""
        return parse(await self.call("ListRuns", **wire(m.JobRequest, locals())), m.Runs).runs

    async def signal(self, id: str, signal: int, **unchecked: Unpack[NoOthers]) -> m.Job:
        """Signal a job's main process."""
        return parse(await self.call("Signal", **wire(m.SignalRequest, locals())), m.JobReply).job

    async def update(self, id: str, **unchecked: Unpack[NoOthers]) -> m.Job:
        """Change the limits of an unfinished job. Those that are left out stay as they are."""
        return parse(await self.call("Update", **wire(m.UpdateRequest, locals())), m.JobReply).job

    async def prune(self, **unchecked: Unpack[NoOthers]) -> int:
        """Delete finished jobs and their logs, by `ids` or by age. Returns how many."""
        return parse(await self.call("Prune", **wire(m.PruneRequest, locals())), m.Pruned).jobs

    async def suspend(self, id: str) -> m.Suspended:
        """Freeze every process of a job."""
        return parse(await self.call("Suspend", **wire(m.JobRequest, locals())), m.Suspended)

    async def resume(self, id: str, **unchecked: Unpack[NoOthers]) -> m.Job:
        """Run the preresume hooks, and thaw the job if all accept."""
        return parse(await self.call("Resume", **wire(m.ResumeRequest, locals())), m.JobReply).job

    async def vote_resume(self, id: str, **unchecked: Unpack[NoOthers]) -> m.Vote:
        """Run the preresume hooks, and leave the job suspended."""
        return parse(await self.call("VoteResume", **wire(m.VoteRequest, locals())), m.Vote)

    async def input(self, id: str, data: bytes, *, offset: int, **unchecked: Unpack[NoOthers]) -> m.InputTaken:
        """Write to a job's stdin. Go on from the reply's offset, which may be short of the end of `data`."""
        return parse(await self.call("Input", **wire(m.InputRequest, locals())), m.InputTaken)

    async def drain(self, *, timeout: float | None = None, **unchecked: Unpack[NoOthers]) -> m.Drained:
        """Start no more jobs.

        Args:
            timeout: With `wait`, raise `TimedOut` if jobs still run after this many seconds. The node stays drained.
        """
        parameters = wire(m.DrainRequest, locals())
        if timeout is None:
            return parse(await self.call("Drain", **parameters), m.Drained)
        to_answer, to_finish = deadlines(self._channel, timeout, "jobs still run")
        waits = parameters.pop("wait", False)
        drained = parse(await self._channel.call("Drain", to_answer, **parameters), m.Drained)
        if not waits or not drained.jobs_left:
            return drained
        return parse(await self._channel.call("Drain", to_finish, wait=waits, **parameters), m.Drained)

    async def undrain(self) -> None:
        """Start jobs again."""
        await self.call("Undrain")

    async def list_services(self, *names: str) -> list[m.Service]:
        """These services, or all of them."""
        return parse(await self.call("ListServices", **wire(m.ListServicesRequest, locals())), m.Services).services

    async def start_services(self, *names: str, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Start all of them or none. Returns once they are ready."""
        return parse(await self.call("StartServices", **wire(m.ServicesRequest, locals())), m.Services).services

    async def stop_services(self, *names: str, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Returns once they have stopped."""
        return parse(await self.call("StopServices", **wire(m.ServicesRequest, locals())), m.Services).services

    async def restart_services(self, *names: str, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Restart all of them or none. Returns once they are ready."""
        return parse(await self.call("RestartServices", **wire(m.RestartRequest, locals())), m.Services).services

    async def rollback_services(self, *names: str, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Deploy the previous good release of all of them or none. Returns once they are ready."""
        return parse(await self.call("RollbackServices", **wire(m.RollbackRequest, locals())), m.Services).services

    async def abort_deploy(self, name: str, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Roll back the deploy that this service is in. Returns all of its services, once that is done."""
        return parse(await self.call("AbortDeploy", **wire(m.AbortRequest, locals())), m.Services).services

    async def list_releases(self, name: str) -> list[m.ServiceRelease]:
        """What each deploy did to this service, oldest first."""
        return parse(await self.call("ListReleases", **wire(m.ServiceRequest, locals())), m.Releases).releases

    async def scale_service(self, name: str, instances: int, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Returns once the service has that many instances."""
        return parse(await self.call("ScaleService", **wire(m.ScaleRequest, locals())), m.Services).services

    async def list_schedules(self) -> list[m.Schedule]:
        """Each schedule, with its next and its last run."""
        return parse(await self.call("ListSchedules"), m.Schedules).schedules

    async def start_schedule(self, name: str, **unchecked: Unpack[NoOthers]) -> str:
        """Submit a schedule's job now, and return its id."""
        return parse(await self.call("StartSchedule", **wire(m.StartScheduleRequest, locals())), m.Submitted).id

    async def list_processes(self, id: str) -> list[m.Process]:
        """The processes that a job has now."""
        return parse(await self.call("ListProcesses", **wire(m.JobRequest, locals())), m.Processes).processes

    async def get_usage(self, **unchecked: Unpack[NoOthers]) -> list[m.UsageRow]:
        """Sum the finished jobs: everyone's for admins, else the caller's."""
        return parse(await self.call("GetUsage", **wire(m.UsageRequest, locals())), m.UsageReport).rows

    async def get_load(self) -> m.Load:
        """How busy the host and each GPU are, and who has which GPU."""
        return parse(await self.call("GetLoad"), m.Load)

    async def doctor(self) -> list[m.Finding]:
        """What this node can enforce, and what is wrong with it."""
        return parse(await self.call("Doctor"), m.Diagnosis).findings

    async def logs(
        self, id: str, *, grep: str | re.Pattern[str] | None = None, **unchecked: Unpack[NoOthers]
    ) -> AsyncGenerator[m.LogChunk, None]:
        """The output of a job, a service or an instance, or of several.

        Args:
            grep: Only the lines in which this regular expression is found. It runs here, and `tail` counts those lines.
        """
        parameters = wire(m.LogsRequest, locals())
        search = Search(grep, parameters)
        for request in search.requests():
            async with contextlib.aclosing(self._channel.stream("Logs", **request)) as replies:
                async for reply in replies:
                    for chunk in search.take(reply):
                        yield parse(chunk, m.LogChunk)
            for chunk in search.finish():
                yield parse(chunk, m.LogChunk)

    # if async
    async def events(self, cursor: int | None = None) -> AsyncGenerator[m.Event, None]:
        """Every event after `cursor`, or after the first read."""
        start = (await self.status()).cursor if cursor is None else cursor
        async with contextlib.aclosing(self._channel.stream("Events", cursor=start)) as replies:
            async for reply in replies:
                yield parse(reply, m.Event)

    # if blocking
    def events(self, cursor: int | None = None) -> Generator[m.Event, None, None]:
        """Every event after `cursor`, or after this call."""
        start = self.status().cursor if cursor is None else cursor
        return (parse(reply, m.Event) for reply in self._channel.stream("Events", cursor=start))

    # end

    async def reconfigure(self, **unchecked: Unpack[NoOthers]) -> m.Reconfigured:
        """Hand over to a fresh daemon. Raises `RolledBack` if that fails."""
        return parse(await self.call("Reconfigure", **wire(m.ReconfigureRequest, locals())), m.Reconfigured)

    async def history(self, **unchecked: Unpack[NoOthers]) -> list[m.Attempt]:
        """The latest starts and reconfigures, oldest first."""
        return parse(await self.call("History", **wire(m.HistoryRequest, locals())), m.History).attempts

    async def metrics(self) -> str:
        """The metrics, in Prometheus's text format."""
        return parse(await self.call("Metrics"), m.Metrics).text

    async def shutdown(self, *, kill: bool = False) -> m.Stopped:
        """Stop the daemon."""
        return parse(await self.call("Shutdown", **wire(m.ShutdownRequest, locals())), m.Stopped)
