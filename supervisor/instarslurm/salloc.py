"""usage: salloc [OPTION...] [COMMAND [ARGUMENT...]]

Get a job, and run a command in it, or else your shell. The job ends when that does.
"""

from __future__ import annotations

import os
import pwd

from instarslurm import job_options
from instarslurm.allocation import Allocation
from instarslurm.failure import Failure, say
from instarslurm.launch import Launch, Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel
    from instarslurm.options import Given

_HOLDER = ["sleep", "2147483647"]


def main(channel: Channel, words: list[str]) -> int:
    syntax = job_options.syntax("salloc")
    typed, command = syntax.parse(words)
    given = job_options.merged(job_options.from_variables("salloc", syntax), typed)
    allocation = Allocation(channel, "salloc", given, "no-shell" if "no-shell" in given else "interactive")
    if "no-shell" in given:
        return _hold(channel, allocation, given)
    session = Launch("salloc", channel)
    session.names_tasks = False
    id, has_started = session.allocate(allocation, command or [_shell()], given)
    if has_started:
        _tell(given, f"Granted job allocation {id}")
        session.run([_task(session)])
    status = session.finish()
    if has_started:
        _tell(given, f"Relinquishing job allocation {id}")
    return status


def _tell(given: Given, message: str) -> None:
    if "quiet" not in given:
        say("salloc", message)


def _shell() -> str:
    try:
        return os.environ.get("SHELL") or pwd.getpwuid(os.geteuid()).pw_shell
    except KeyError:
        return "/bin/sh"


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # It is no terminal, or not our controlling one.
        return os.isatty(0)


def _task(session: Launch) -> Task:
    streams = session.streams
    if os.isatty(1) and _is_in_foreground():
        terminal = streams.terminal()
        task = Task({}, [terminal, os.dup(terminal), os.dup(terminal if os.isatty(2) else 2)])
        task.has_terminal = True
        return task
    outputs = [streams.output(fd, label="", by_lines=False, as_terminal=False) for fd in (1, 2)]
    return Task({}, [streams.input(None, is_shared=False), *outputs])


def _hold(channel: Channel, allocation: Allocation, given: Given) -> int:
    """A job that does nothing until it is cancelled, for `srun --jobid`."""
    if given.get("immediate"):
        raise Failure("with --no-shell, --immediate takes no time")
    cursor = channel.call("Status")["cursor"]
    allocation.request |= {"command": _HOLDER, "now": "immediate" in given}
    id = allocation.submit()
    jobs = (event["job"] for event in channel.stream("Events", cursor=cursor) if event.get("job"))
    job = next(job for job in jobs if job["id"] == id and job["state"] not in ("queued", "starting"))
    if job["state"] != "running":
        raise Failure(f"job {id}: {job['reason']}")
    _tell(given, f"Granted job allocation {id}")
    return 0
