"""How a run ended, from what was recorded about it."""

import os
import signal

import msgspec

from instar._units import format_duration, format_size
from instar.messages import Usage
from instard.model.clock import Now
from instard.model.job import Exit, Record
from instard.model.states import move

_RETRIED = ("failed", "oom", "lost")
_HALT_LEAD_SECONDS = 2.0  # A job may get its SIGTERM before the keeper does.
_HALT_SECONDS = 1800.0  # systemd forces a reboot or a power-off after this long.


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def judge(record: Record, boot: str) -> tuple[str, str]:
    """The final state, and the reason in plain words."""
    job, run, stop = record.job, record.run, record.stop
    status = run.exit.status if run.exit else None
    # A stop that came after the process had ended by itself changed nothing.
    if stop and (job.pid is None or (run.exit and stop.signalled is not None and stop.signalled <= run.exit.mono)):
        return stop.final_state, stop.reason
    if kills := job.usage.oom_kills:
        return "oom", f"out of memory: the kernel killed {kills} of its processes {_shortage(record)}"
    if run.failure:
        return "failed", run.failure.message
    if status is None:
        cause = "the machine restarted" if run.boot != boot else "its keeper was killed"
        return "lost", f"{cause} while it ran, so its exit status is unknown"
    if status == signal.SIGKILL and run.exit and record.deadline and run.exit.mono >= record.deadline:
        # The store could not be written, so the job was killed with no stop on record.
        return "timeout", f"reached its time limit of {format_duration(job.time_seconds or 0)}"
    if os.WIFSIGNALED(status):
        return "failed", f"killed by {signal_name(os.WTERMSIG(status))}"
    code = os.WEXITSTATUS(status)
    return "failed" if code else "succeeded", f"exited with status {code}"


def cause_of_next_run(record: Record, boot: str) -> str | None:
    """For a run that has ended. None if it is the last."""
    if record.is_cancelled or not (record.runs_again or record.job.retries):
        return None
    state, _ = judge(record, boot)
    if record.runs_again and record.was_preempted:
        return None if state == "succeeded" else "preemption"  # It may have finished before the signal came.
    if record.runs_again:
        return "requeue"
    return "retry" if state in _RETRIED and record.retries_used < record.job.retries else None


def _shortage(record: Record) -> str:
    """A run that the first release measured has no `shortage`."""
    limit = record.job.limits.memory_bytes
    return record.run.shortage or (f"at its limit of {format_size(limit)}" if limit else "when memory ran short")


def was_halted(exit: Exit, halt: float | None) -> bool:
    """Whether the host's shutdown ended it. Its status then says nothing about the work, least of all if it is 0."""
    return halt is not None and halt - _HALT_LEAD_SECONDS <= exit.mono <= halt + _HALT_SECONDS


def conclude(record: Record, now: Now) -> None:
    job, run = record.job, record.run
    state, reason = judge(record, now.boot)
    move(job, state, reason)
    job.finished_at = run.exit.at if run.exit else now.wall
    if run.failure:
        job.exit_code = run.failure.code
    elif run.exit and run.exit.status is not None:
        code = os.waitstatus_to_exitcode(run.exit.status)
        job.exit_code, job.signal = (code, None) if code >= 0 else (None, -code)


def describe_run(ended: Record) -> str:
    job = ended.job
    return (
        f"run {ended.run.number} was {job.reason}"
        if job.state == "cancelled"
        else f"run {ended.run.number} {job.state}: {job.reason}"
    )


def final_usage(measured: Usage, record: Record) -> Usage:
    """Where the backend does not measure something, what wait4 said is better than nothing."""
    usage = msgspec.structs.replace(measured, memory_bytes=None, cache_bytes=None)
    if record.run.step_oom_kills:
        usage.oom_kills = max(usage.oom_kills or 0, record.run.step_oom_kills)
    if exit := record.run.exit:
        usage.cpu_seconds = exit.cpu if usage.cpu_seconds is None else usage.cpu_seconds
        usage.peak_memory_bytes = usage.peak_memory_bytes or exit.rss
        if exit.read is not None and exit.written is not None:
            usage.read_bytes = max(usage.read_bytes or 0, exit.read)
            usage.write_bytes = max(usage.write_bytes or 0, exit.written)
    return usage


def blame_step(step: Record, kills_in_job: int | None) -> None:
    """On v2 a step has no counter of its own. It is the victim if the job's rose while SIGKILL ended it."""
    status = step.run.exit.status if step.run.exit else None
    was_killed = status in (signal.SIGKILL, (128 + signal.SIGKILL) << 8)
    if step.job.usage.oom_kills is None and was_killed and (kills_in_job or 0) > (step.run.oom_before or 0):
        step.job.usage.oom_kills = 1
