# `make interface` writes this file from tools/client_template.py and messages.py. Edit those.
"""The blocking client. `instar.aio` has the same methods for trio and asyncio.

An option that is None is not sent.
"""

import contextlib
import os
import re
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from instar import messages as m
from instar._channel import Channel
from instar._exchange import RECONNECT_SECONDS
from instar._search import Search
from instar._typed import Argument, Environment, Many, NoOthers, deadlines, parse, place, wire


class Client:
    """Each method blocks until the daemon answers. Use one client in one thread at a time."""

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
        self._channel = Channel(place(socket, dir, host), reconnect_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection that is kept between calls."""
        self._channel.close()

    def call(self, method: str, /, **parameters: object) -> dict[str, Any]:
        """Any method, a plugin's too, with its parameters named as on the wire."""
        return self._channel.call(method, **parameters)

    def status(self) -> m.Status:
        """The daemon's versions, job counts and free resources."""
        return parse(self.call("Status"), m.Status)

    def submit(
        self,
        command: Sequence[Argument],
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        key: str | None = None,
        cwd: Argument | None = None,
        env: Environment | None = None,
        base_env: Environment | None = None,
        umask: int | None = None,
        user: str | None = None,
        output: Argument | None = None,
        error: Argument | None = None,
        nice: int | None = None,
        gpus: int | None = None,
        array: str | None = None,
        after_any: Many[str] | None = None,
        after_ok: Many[str] | None = None,
        in_job: str | None = None,
        now: bool | None = None,
        warn_signal: int | None = None,
        warn_seconds: float | None = None,
        part: m.Part | Mapping[str, object] | None = None,
        attached: bool | None = None,
        stdin: bool | None = None,
        terminal: m.Terminal | Mapping[str, object] | None = None,
        inherit: Many[Literal["rlimits", "groups", "nice"]] | None = None,
        rlimits: Mapping[str, str | int] | None = None,
        as_service: str | None = None,
        script: str | bytes | None = None,
        append: bool | None = None,
        retries: int | None = None,
        retry_delay_seconds: float | None = None,
        preemptible: bool | None = None,
        warn_to: Literal["main", "all", "steps"] | None = None,
        begin_at: float | None = None,
        begin_seconds: float | None = None,
        hold: bool | None = None,
        after_fail: Many[str] | None = None,
        sweep: Mapping[str, Sequence[Argument | float]] | None = None,
        each: Many[Argument] | Many[float] | None = None,
        run_env: Environment | None = None,
        make_folders: bool | None = None,
        numbered: bool | None = None,
        share: m.Share | Mapping[str, object] | None = None,
        notify: bool | None = None,
        priority: int | None = None,
        time_seconds: float | None = None,
        unlimited_time: bool | None = None,
        memory_bytes: int | None = None,
        swap_bytes: int | None = None,
        cpus: float | None = None,
        cpuset: str | None = None,
        max_pids: int | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> str:
        """Queue a job, and return its id.

        Args:
            command: The program and its arguments. No shell reads them.
            name: By default, the program's name.
            labels: Names and values to find the job by.
            key: A retry key: the same key returns the same id, and starts nothing.
            cwd: An absolute path. By default, its user's home.
            env: Variables to set, over the defaults and `base_env`.
            base_env: An environment to start from. It may differ between two calls with one key.
            umask: By default, 0o022.
            user: Run it as this user. For admins only.
            output: A file for stdout, in place of its log. %j is the id, and %a the array index.
            error: The same for stderr. By default, it goes with `output`.
            nice: By default, 0. Less is for admins only.
            gpus: How many GPUs to book.
            array: Run a task for each of these indices, as in "0-999%16", "1,5,7" or "0-100:10". With `sweep` or
                `each`, "%4" is enough.
            after_any: Start once these jobs have ended.
            after_ok: Start once these jobs have succeeded, and be cancelled if one does not.
            in_job: Run as a step of that job, inside its cgroup and limits.
            now: Start at once, or be refused.
            warn_signal: The signal that warns it of its time limit.
            warn_seconds: How long before the time limit to send `warn_signal`.
            part: Make it this node's part of a job on several nodes.
            attached: Make it wait for an attached reader of its log, rather than rotate unread output away.
            stdin: Give it a stdin to write to, in place of /dev/null.
            terminal: Give it a terminal of this size.
            inherit: What it takes from the calling process, in place of a fixed default.
            rlimits: Resource limits, as in {"nofile": "65536", "stack": "32M:unlimited"}.
            as_service: Run it with the user, live cwd, environment and umask of this service. For admins only.
            script: The text of a script, up to 1 MiB, to run a copy of. `command` then has its name and its arguments.
            append: Do not truncate `output` and `error`. Later runs never do.
            retries: Run it again up to this many times, after failed, oom or lost.
            retry_delay_seconds: How long to wait before each retry.
            preemptible: Let a job of higher priority stop it. It goes back to the queue, at no cost in retries.
            warn_to: Who gets `warn_signal`: its main process, all of its processes, or those of its steps.
            begin_at: Start no sooner than this Unix time.
            begin_seconds: Start no sooner than this long from now.
            hold: Keep it from starting until `unhold`.
            after_fail: Start once these jobs have ended without success, and be cancelled if one succeeds.
            sweep: Run a task for each combination of these values. It gets {NAME} in the command, and the variable
                NAME.
            each: Run a task for each of these items. It gets {} in the command, and the variable INSTAR_ITEM.
            run_env: Variables for each run to fill in, as in "%{index}". One that comes out empty is unset. They
                outlive the job, so they are no place for secrets.
            make_folders: Make the folders of `output` and `error` if they are missing.
            numbered: Set a job number aside for each task of the array: those after its own, and its own for the last.
            share: For a step: wait until its job's other steps leave this much, and book it.
            notify: Tell its user when it ends, once for an array. It is refused where no plugin would.
            priority: Higher starts first. Only admins raise it.
            time_seconds: End the job once it has run this long.
            unlimited_time: Have no time limit, whatever the node's default.
            memory_bytes: The memory to book, and to hold the job to.
            swap_bytes: The swap that it may use on top of its memory limit.
            cpus: The CPUs to book, and to cap it to. Fractions work too.
            cpuset: Run on these CPUs only, as in "0-3,8".
            max_pids: The most processes and threads that it may have.
        """
        return parse(self.call("Submit", **wire(m.SubmitRequest, locals())), m.Submitted).id

    def release(self, id: str, rank: int) -> m.Job:
        """Start a part that is held. Returns once it runs."""
        return parse(self.call("Release", **wire(m.ReleaseRequest, locals())), m.JobReply).job

    def get_job(self, id: str) -> m.Job:
        """The job as it is now."""
        return parse(self.call("GetJob", **wire(m.JobRequest, locals())), m.JobReply).job

    def list_jobs(
        self,
        *,
        all: bool | None = None,
        states: Many[str] | None = None,
        user: str | None = None,
        labels: Mapping[str, str] | None = None,
        after: str | None = None,
        limit: int | None = None,
        tasks: bool | None = None,
        name: str | None = None,
        ids: Many[str] | None = None,
        controllable: bool | None = None,
        since_at: float | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> m.JobPage:
        """One page of jobs, oldest first. `iter_jobs` goes through all pages.

        Args:
            all: Finished jobs too.
            states: Only jobs in these states.
            user: Only the jobs of this user name or uid.
            labels: Only jobs that have all of these labels.
            after: The `next` of the page before.
            limit: The most jobs in the page: 200 by default, and up to 1,000.
            tasks: An array's tasks too, once they have left the queue.
            name: Only jobs of this name.
            ids: Only these, in this order, finished or not. "12_[3-7]" stands for those tasks, started or not.
            controllable: Only jobs that the caller may cancel.
            since_at: Of the finished jobs, only those that ended at this Unix time or later.
        """
        return parse(self.call("ListJobs", **wire(m.ListJobsRequest, locals())), m.JobPage)

    def iter_jobs(
        self,
        *,
        page_size: int | None = None,
        all: bool | None = None,
        states: Many[str] | None = None,
        user: str | None = None,
        labels: Mapping[str, str] | None = None,
        tasks: bool | None = None,
        name: str | None = None,
        ids: Many[str] | None = None,
        controllable: bool | None = None,
        since_at: float | None = None,
    ) -> Generator[m.Job, None, None]:
        """Each job once, oldest first, as it was when its page was fetched. Those added meanwhile come last.

        Args:
            page_size: How many jobs to fetch at a time, up to 1,000.
            all: Finished jobs too.
            states: Only jobs in these states.
            user: Only the jobs of this user name or uid.
            labels: Only jobs that have all of these labels.
            tasks: An array's tasks too, once they have left the queue.
            name: Only jobs of this name.
            ids: Only these, in this order, finished or not. "12_[3-7]" stands for those tasks, started or not.
            controllable: Only jobs that the caller may cancel.
            since_at: Of the finished jobs, only those that ended at this Unix time or later.
        """
        parameters = wire(m.ListJobsRequest, locals(), limit=page_size, after=None)
        while True:
            page = parse(self.call("ListJobs", **parameters), m.JobPage)
            yield from page.jobs
            if page.next is None:
                return
            parameters["after"] = page.next

    def wait(self, id: str, *, timeout: float | None = None) -> m.Job:
        """Return the job once it has finished.

        Args:
            timeout: Raise `TimedOut` after this many seconds, and leave the job alone. 0 looks once.
        """
        parameters = wire(m.JobRequest, locals())
        if timeout is None:
            return parse(self.call("Wait", **parameters), m.JobReply).job
        to_answer, to_finish = deadlines(self._channel, timeout, f"job {id} has not finished")
        job = parse(self._channel.call("GetJob", to_answer, id=id), m.JobReply).job
        if job.state in m.FINAL_STATES:
            return job
        return parse(self._channel.call("Wait", to_finish, **parameters), m.JobReply).job

    def cancel(
        self, id: str, *, grace_seconds: float | None = None, hang_up: bool | None = None, **unchecked: Unpack[NoOthers]
    ) -> m.Job:
        """Send SIGTERM to every process of a job, and SIGKILL after the grace. Returns at once.

        Args:
            grace_seconds: The time between SIGTERM and SIGKILL. By default, jobs.grace in the config.
            hang_up: Send SIGHUP after the SIGTERM, which an interactive shell ignores.
        """
        return parse(self.call("Cancel", **wire(m.CancelRequest, locals())), m.JobReply).job

    def hold(self, id: str) -> m.Job:
        """Keep a queued job from starting, or an array from starting more tasks."""
        return parse(self.call("Hold", **wire(m.JobRequest, locals())), m.JobReply).job

    def unhold(self, id: str) -> m.Job:
        """Let a job that is held start."""
        return parse(self.call("Unhold", **wire(m.JobRequest, locals())), m.JobReply).job

    def requeue(
        self,
        id: str,
        *,
        grace_seconds: float | None = None,
        hold: bool | None = None,
        key: str | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> m.Job:
        """Stop a job's run, and queue it for another under the same id. Returns at once.

        Args:
            grace_seconds: The time between SIGTERM and SIGKILL. By default, jobs.grace in the config.
            hold: Keep the next run from starting until `unhold`.
            key: A retry key: the same key requeues only once.
        """
        return parse(self.call("Requeue", **wire(m.RequeueRequest, locals())), m.JobReply).job

    def rerun(
        self,
        id: str,
        *,
        failed: bool | None = None,
        key: str | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        cwd: Argument | None = None,
        env: Environment | None = None,
        base_env: Environment | None = None,
        output: Argument | None = None,
        error: Argument | None = None,
        append: bool | None = None,
        nice: int | None = None,
        inherit: Many[Literal["rlimits", "groups", "nice"]] | None = None,
        rlimits: Mapping[str, str | int] | None = None,
        gpus: int | None = None,
        array: str | None = None,
        warn_signal: int | None = None,
        warn_seconds: float | None = None,
        warn_to: Literal["main", "all", "steps"] | None = None,
        retries: int | None = None,
        retry_delay_seconds: float | None = None,
        preemptible: bool | None = None,
        begin_at: float | None = None,
        begin_seconds: float | None = None,
        hold: bool | None = None,
        after_any: Many[str] | None = None,
        after_ok: Many[str] | None = None,
        after_fail: Many[str] | None = None,
        now: bool | None = None,
        notify: bool | None = None,
        priority: int | None = None,
        time_seconds: float | None = None,
        unlimited_time: bool | None = None,
        memory_bytes: int | None = None,
        swap_bytes: int | None = None,
        cpus: float | None = None,
        cpuset: str | None = None,
        max_pids: int | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> str:
        """Queue a new job like a finished one, and return its id.

        Args:
            failed: Only what did not succeed. Of an array, that is those tasks.
            key: A retry key: the same key returns the same id, and starts nothing.
            name: Another name.
            labels: Labels to add.
            cwd: Another directory, as an absolute path.
            env: Variables to set, over those that it had.
            base_env: The environment to start from if its own is no longer kept.
            output: Another file for stdout.
            error: Another file for stderr.
            append: Whether to keep what is in those files.
            nice: Another niceness.
            inherit: What it takes from the calling process, in place of a fixed default.
            rlimits: Resource limits, over those that it had.
            gpus: How many GPUs to book.
            array: Other indices, or how many tasks run at once, as in "%4".
            warn_signal: The signal that warns it of its time limit.
            warn_seconds: How long before the time limit to send `warn_signal`.
            warn_to: Who gets `warn_signal`.
            retries: Run it again up to this many times, after failed, oom or lost.
            retry_delay_seconds: How long to wait before each retry.
            preemptible: Whether a job of higher priority may stop it.
            begin_at: Start no sooner than this Unix time.
            begin_seconds: Start no sooner than this long from now.
            hold: Keep it from starting until `unhold`.
            after_any: Start once these jobs have ended.
            after_ok: Start once these jobs have succeeded.
            after_fail: Start once these jobs have ended without success.
            now: Start at once, or be refused.
            notify: Whether to tell its user when it ends.
            priority: Higher starts first. Only admins raise it.
            time_seconds: End the job once it has run this long.
            unlimited_time: Have no time limit, whatever the node's default.
            memory_bytes: The memory to book, and to hold the job to.
            swap_bytes: The swap that it may use on top of its memory limit.
            cpus: The CPUs to book, and to cap it to. Fractions work too.
            cpuset: Run on these CPUs only, as in "0-3,8".
            max_pids: The most processes and threads that it may have.
        """
        return parse(self.call("Rerun", **wire(m.RerunRequest, locals())), m.Submitted).id

    def list_runs(self, id: str) -> list[m.Job]:
        """The job as each of its runs ended, and then as it is now."""
        return parse(self.call("ListRuns", **wire(m.JobRequest, locals())), m.Runs).runs

    def signal(
        self, id: str, signal: int, *, all: bool | None = None, key: str | None = None, **unchecked: Unpack[NoOthers]
    ) -> m.Job:
        """Signal a job's main process.

        Args:
            all: Signal every process of the job.
            key: A retry key: the same key signals only once.
        """
        return parse(self.call("Signal", **wire(m.SignalRequest, locals())), m.JobReply).job

    def update(
        self,
        id: str,
        *,
        array_limit: int | None = None,
        name: str | None = None,
        priority: int | None = None,
        time_seconds: float | None = None,
        unlimited_time: bool | None = None,
        memory_bytes: int | None = None,
        swap_bytes: int | None = None,
        cpus: float | None = None,
        cpuset: str | None = None,
        max_pids: int | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> m.Job:
        """Change the limits of an unfinished job. Those that are left out stay as they are.

        Args:
            array_limit: How many tasks of an array run at once. A lower number stops none.
            name: Another name.
            priority: Higher starts first. Only admins raise it.
            time_seconds: End the job once it has run this long.
            unlimited_time: Have no time limit, whatever the node's default.
            memory_bytes: The memory to book, and to hold the job to.
            swap_bytes: The swap that it may use on top of its memory limit.
            cpus: The CPUs to book, and to cap it to. Fractions work too.
            cpuset: Run on these CPUs only, as in "0-3,8".
            max_pids: The most processes and threads that it may have.
        """
        return parse(self.call("Update", **wire(m.UpdateRequest, locals())), m.JobReply).job

    def prune(
        self,
        *,
        ids: Many[str] | None = None,
        older_than_seconds: float | None = None,
        user: str | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> int:
        """Delete finished jobs and their logs, by `ids` or by age. Returns how many.

        Args:
            ids: Jobs or arrays that have finished.
            older_than_seconds: All that ended at least this long ago. 0 is all.
            user: With `older_than_seconds`, only the jobs of this user name or uid.
        """
        return parse(self.call("Prune", **wire(m.PruneRequest, locals())), m.Pruned).jobs

    def suspend(self, id: str) -> m.Suspended:
        """Freeze every process of a job."""
        return parse(self.call("Suspend", **wire(m.JobRequest, locals())), m.Suspended)

    def resume(
        self,
        id: str,
        *,
        force: bool | None = None,
        vote: str | None = None,
        key: str | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> m.Job:
        """Run the preresume hooks, and thaw the job if all accept.

        Args:
            force: Skip the hooks. For admins only.
            vote: An earlier vote, which stands in for running the hooks again.
            key: A retry key: the same key returns the same verdict.
        """
        return parse(self.call("Resume", **wire(m.ResumeRequest, locals())), m.JobReply).job

    def vote_resume(self, id: str, *, key: str | None = None, **unchecked: Unpack[NoOthers]) -> m.Vote:
        """Run the preresume hooks, and leave the job suspended.

        Args:
            key: A retry key: the same key returns the same verdict.
        """
        return parse(self.call("VoteResume", **wire(m.VoteRequest, locals())), m.Vote)

    def input(
        self,
        id: str,
        data: bytes,
        *,
        offset: int,
        close: bool | None = None,
        terminal: m.Terminal | Mapping[str, object] | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> m.InputTaken:
        """Write to a job's stdin. Go on from the reply's offset, which may be short of the end of `data`.

        Args:
            offset: Where `data` starts in the whole input, so that sending it again writes nothing twice.
            data: Up to 64 KiB.
            close: End the input once all of `data` is written.
            terminal: A new size for the job's terminal.
        """
        return parse(self.call("Input", **wire(m.InputRequest, locals())), m.InputTaken)

    def drain(
        self,
        *,
        timeout: float | None = None,
        reason: str | None = None,
        wait: bool | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> m.Drained:
        """Start no more jobs.

        Args:
            timeout: With `wait`, raise `TimedOut` if jobs still run after this many seconds. The node stays drained.
            reason: Shown for each job that waits.
            wait: Return only once no job runs.
        """
        parameters = wire(m.DrainRequest, locals())
        if timeout is None:
            return parse(self.call("Drain", **parameters), m.Drained)
        to_answer, to_finish = deadlines(self._channel, timeout, "jobs still run")
        waits = parameters.pop("wait", False)
        drained = parse(self._channel.call("Drain", to_answer, **parameters), m.Drained)
        if not waits or not drained.jobs_left:
            return drained
        return parse(self._channel.call("Drain", to_finish, wait=waits, **parameters), m.Drained)

    def undrain(self) -> None:
        """Start jobs again."""
        self.call("Undrain")

    def list_services(self, *names: str) -> list[m.Service]:
        """These services, or all of them."""
        return parse(self.call("ListServices", **wire(m.ListServicesRequest, locals())), m.Services).services

    def start_services(self, *names: str, key: str | None = None, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Start all of them or none. Returns once they are ready.

        Args:
            key: A retry key: the same key returns the same verdict.
        """
        return parse(self.call("StartServices", **wire(m.ServicesRequest, locals())), m.Services).services

    def stop_services(self, *names: str, key: str | None = None, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Returns once they have stopped.

        Args:
            key: A retry key: the same key returns the same verdict.
        """
        return parse(self.call("StopServices", **wire(m.ServicesRequest, locals())), m.Services).services

    def restart_services(
        self, *names: str, key: str | None = None, all: bool | None = None, **unchecked: Unpack[NoOthers]
    ) -> list[m.Service]:
        """Restart all of them or none. Returns once they are ready.

        Args:
            key: A retry key: the same key returns the same verdict.
            all: In place of names, every service that is not stopped.
        """
        return parse(self.call("RestartServices", **wire(m.RestartRequest, locals())), m.Services).services

    def rollback_services(
        self, *names: str, key: str | None = None, to: int | None = None, **unchecked: Unpack[NoOthers]
    ) -> list[m.Service]:
        """Deploy the previous good release of all of them or none. Returns once they are ready.

        Args:
            key: A retry key: the same key returns the same verdict.
            to: The number of another release.
        """
        return parse(self.call("RollbackServices", **wire(m.RollbackRequest, locals())), m.Services).services

    def abort_deploy(self, name: str, *, key: str | None = None, **unchecked: Unpack[NoOthers]) -> list[m.Service]:
        """Roll back the deploy that this service is in. Returns all of its services, once that is done.

        Args:
            key: A retry key: the same key aborts no later deploy.
        """
        return parse(self.call("AbortDeploy", **wire(m.AbortRequest, locals())), m.Services).services

    def list_releases(self, name: str) -> list[m.ServiceRelease]:
        """What each deploy did to this service, oldest first."""
        return parse(self.call("ListReleases", **wire(m.ServiceRequest, locals())), m.Releases).releases

    def scale_service(
        self, name: str, instances: int, *, key: str | None = None, **unchecked: Unpack[NoOthers]
    ) -> list[m.Service]:
        """Returns once the service has that many instances.

        Args:
            key: A retry key: the same key returns the same verdict.
        """
        return parse(self.call("ScaleService", **wire(m.ScaleRequest, locals())), m.Services).services

    def list_schedules(self) -> list[m.Schedule]:
        """Each schedule, with its next and its last run."""
        return parse(self.call("ListSchedules"), m.Schedules).schedules

    def start_schedule(self, name: str, *, key: str | None = None, **unchecked: Unpack[NoOthers]) -> str:
        """Submit a schedule's job now, and return its id.

        Args:
            key: A retry key: the same key returns the same id, and starts nothing.
        """
        return parse(self.call("StartSchedule", **wire(m.StartScheduleRequest, locals())), m.Submitted).id

    def list_processes(self, id: str) -> list[m.Process]:
        """The processes that a job has now."""
        return parse(self.call("ListProcesses", **wire(m.JobRequest, locals())), m.Processes).processes

    def get_usage(
        self,
        *,
        since_seconds: float | None = None,
        by: Literal["user", "name", "state"] | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> list[m.UsageRow]:
        """Sum the finished jobs: everyone's for admins, else the caller's.

        Args:
            since_seconds: Only jobs that finished this recently.
            by: What each row stands for. By default, a user.
        """
        return parse(self.call("GetUsage", **wire(m.UsageRequest, locals())), m.UsageReport).rows

    def get_load(self) -> m.Load:
        """How busy the host and each GPU are, and who has which GPU."""
        return parse(self.call("GetLoad"), m.Load)

    def doctor(self) -> list[m.Finding]:
        """What this node can enforce, and what is wrong with it."""
        return parse(self.call("Doctor"), m.Diagnosis).findings

    def logs(
        self,
        id: str,
        *,
        grep: str | re.Pattern[str] | None = None,
        stream: Literal["stdout", "stderr", "both"] | None = None,
        follow: bool | None = None,
        cursor: str | None = None,
        tail: int | None = None,
        since_at: float | None = None,
        timestamps: bool | None = None,
        attached: bool | None = None,
        until_at: float | None = None,
        also: Many[str] | None = None,
        contains: Argument | None = None,
        run: int | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> Generator[m.LogChunk, None, None]:
        """The output of a job, a service or an instance, or of several.

        Args:
            grep: Only the lines in which this regular expression is found. It runs here, and `tail` counts those lines.
            stream: By default, stdout.
            follow: Go on until the job ends.
            cursor: Go on after the chunk that had this cursor.
            tail: Without a cursor, start this many lines from the end.
            since_at: Start at this Unix time.
            timestamps: Put what was written at different times in different chunks.
            attached: Be the reader that an attached job waits for.
            until_at: End at this Unix time, also when following.
            also: More jobs, services or instances, merged with `id` in time order. `tail` counts for each.
            contains: Only the lines that hold this plain text. `tail` counts those.
            run: Only this run of a job. By default, all.
        """
        parameters = wire(m.LogsRequest, locals())
        search = Search(grep, parameters)
        for request in search.requests():
            with contextlib.closing(self._channel.stream("Logs", **request)) as replies:
                for reply in replies:
                    for chunk in search.take(reply):
                        yield parse(chunk, m.LogChunk)
            for chunk in search.finish():
                yield parse(chunk, m.LogChunk)

    def events(self, cursor: int | None = None) -> Generator[m.Event, None, None]:
        """Every event after `cursor`, or after this call."""
        start = self.status().cursor if cursor is None else cursor
        return (parse(reply, m.Event) for reply in self._channel.stream("Events", cursor=start))

    def reconfigure(
        self,
        *,
        dry_run: bool | None = None,
        if_changed: bool | None = None,
        probation_seconds: float | None = None,
        to: int | None = None,
        key: str | None = None,
        **unchecked: Unpack[NoOthers],
    ) -> m.Reconfigured:
        """Hand over to a fresh daemon. Raises `RolledBack` if that fails.

        Args:
            dry_run: Load everything and return the changes, but apply nothing.
            if_changed: Do nothing if the config, the plugins and the code are the same.
            probation_seconds: How long the new daemon must stay healthy. By default, reconfigure.probation in the
                config.
            to: Apply the stored config of this generation.
            key: A retry key: the same key returns the same verdict.
        """
        return parse(self.call("Reconfigure", **wire(m.ReconfigureRequest, locals())), m.Reconfigured)

    def history(
        self, *, limit: int | None = None, before: int | None = None, **unchecked: Unpack[NoOthers]
    ) -> list[m.Attempt]:
        """The latest starts and reconfigures, oldest first.

        Args:
            limit: The most attempts: 100 by default, and up to 1,000.
            before: Only attempts before the one with this id.
        """
        return parse(self.call("History", **wire(m.HistoryRequest, locals())), m.History).attempts

    def metrics(self) -> str:
        """The metrics, in Prometheus's text format."""
        return parse(self.call("Metrics"), m.Metrics).text

    def shutdown(self, *, kill: bool = False) -> m.Stopped:
        """Stop the daemon.

        Args:
            kill: Also end every job and the keeper, and remove the cgroups.
        """
        return parse(self.call("Shutdown", **wire(m.ShutdownRequest, locals())), m.Stopped)
