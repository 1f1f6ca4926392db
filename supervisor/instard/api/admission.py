"""From a request to a job, or to the reason why not."""

import os
import re
import time

from instar.messages import Job, Limits, SubmitRequest, Usage
from instar.text import from_wire, printable
from instard.api import scripts
from instard.backend import Support
from instard.config.model import JobLimits, Jobs
from instard.errors import refusal
from instard.gpus.pool import without_selectors
from instard.model import placeholders, sweeps
from instard.model.job import Spec
from instard.rpc.access import Caller, uid_named, user_name
from instard.runner import limits

MAX_COMMAND_BYTES = 256 << 10
MAX_PATH_BYTES = 4096

# They describe the submitter's own process, and would mislead the job.
_NOT_INHERITED = {
    "INSTAR_JOB_ID",
    "INSTAR_STEP_ID",
    "INSTAR_ARRAY_ID",
    "INSTAR_ARRAY_INDEX",
    "INSTAR_RUN",
    "INSTAR_ITEM",
    "INSTAR_SCHEDULE",
    "INSTAR_GPUS",
    "INSTAR_GPU_UUIDS",
    "INSTAR_SERVICE",
    "INSTAR_SERVICE_INDEX",
    "INSTAR_RANK",
    "INSTAR_NODELIST",
    "INSTAR_NODE_COUNT",
    "NOTIFY_SOCKET",
    "LISTEN_FDS",
    "LISTEN_PID",
    "LISTEN_FDNAMES",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
}
_NOT_FOR_STEPS = {
    "memory_bytes": "--memory",
    "swap_bytes": "--swap",
    "cpus": "--cpus",
    "cpuset": "--cpuset",
    "max_pids": "--max-pids",
    "gpus": "--gpus",
    "priority": "--priority",
    "user": "--user",
    "array": "--array",
    "part": "--nodelist",
    "after_any": "--after-any",
    "after_ok": "--after-ok",
}
_NEED_THE_QUEUE = {  # A step and a part start at once, and run once.
    "after_fail": "--after-fail",
    "retries": "--retries",
    "preemptible": "--preemptible",
    "hold": "--hold",
    "begin_at": "--begin",
    "begin_seconds": "--begin",
    "sweep": "--sweep",
    "each": "--each",
}
_SHELL_MANAGED = ("PWD", "_")  # A shell sets these anew for each directory and each command.
_SHAREABLE = re.compile(r"/dev/(null|zero|full|stdout|stderr|console|tty\w*|pts/\d+|fd/\d+)|/proc/self/fd/\d+")
_HARMLESS = re.compile(r"PATH|TERM|TZ|LANG|LANGUAGE|LC_[A-Z]+")


def admit(request: SubmitRequest, caller: Caller, config: Jobs, support: Support) -> tuple[Job, Spec]:
    """The job has no id yet."""
    job, spec = _admit(request, caller, _user(request.user, caller))
    job.limits, job.time_seconds = limits.amend(*limits.initial(config), request, config.maxima)
    limits.require_enforceable(job.limits, support)
    if (request.priority or 0) > 0:
        caller.require_admin("raise a job's priority")
    if request.part and (request.array is not None or request.after_any or request.after_ok):
        raise refusal("InvalidRequest", "a part starts at once, so it is no array and waits for no job")
    if request.part and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", request.name or ""):
        raise refusal("InvalidRequest", "a part needs a name: a letter, then letters, digits, '.', '-' or '_'")
    is_attached = request.stdin or request.terminal
    is_array = request.array is not None or request.sweep or request.each is not None
    if is_array and (is_attached or request.now):
        raise refusal("InvalidRequest", "an array cannot be attached or start --now; submit it, then wait for it")
    if request.numbered and not is_array:
        raise refusal("InvalidRequest", "numbered is for the tasks of an array")
    if request.share:
        raise refusal("InvalidRequest", "a share is a step's part of its job, so it needs inJob")
    if is_array and not request.append and any(_tasks_would_clash(path) for path in (job.output, job.error) if path):
        raise refusal(
            "InvalidRequest", "the tasks would overwrite each other's output; put %a in its name, or --append"
        )
    if request.now and (request.after_any or request.after_ok or request.after_fail):
        raise refusal("InvalidRequest", "a job cannot both start --now and wait for another")
    job.priority, job.gpus = request.priority or 0, request.gpus or 0
    _add_waits(job, request, caller)
    _add_later_runs(job, request)
    _check_warning(job)
    return job, spec


def _add_waits(job: Job, request: SubmitRequest, caller: Caller) -> None:
    if request.part:
        _refuse_queue_options(request, "a part starts at once and runs once")
    if both := set(request.after_ok) & set(request.after_fail):
        raise refusal("InvalidRequest", f"this job can never start: job {min(both)} cannot both succeed and fail")
    if request.begin_at is not None and request.begin_seconds is not None:
        raise refusal("InvalidRequest", "give either beginAt or beginSeconds")
    job.after_any, job.after_ok, job.after_fail = request.after_any, request.after_ok, request.after_fail
    job.begin_at = request.begin_at if request.begin_seconds is None else job.submitted_at + request.begin_seconds
    job.held_by = caller.name if request.hold else None
    if request.now and (request.hold or job.begin_at is not None):
        raise refusal("InvalidRequest", "a job cannot both start --now and wait, as with --hold or --begin")


def _add_later_runs(job: Job, request: SubmitRequest) -> None:
    if (request.retries or request.preemptible) and (request.stdin or request.terminal):
        problem = "input cannot be given twice, so a job with --retries or --preemptible takes none"
        raise refusal("InvalidRequest", f"{problem}; use `run -n`, and no --pty")
    if request.retry_delay_seconds and not request.retries:
        raise refusal("InvalidRequest", "--retry-delay needs --retries")
    job.retries, job.retry_delay_seconds = request.retries, request.retry_delay_seconds
    job.preemptible = request.preemptible


def _refuse_queue_options(request: SubmitRequest, why: str) -> None:
    for field, option in _NEED_THE_QUEUE.items():
        if getattr(request, field):
            raise refusal("InvalidRequest", f"{why}, so it takes no {option}")


def check_sweep(request: SubmitRequest, axes: sweeps.Axes) -> None:
    if ours := dict(axes).keys() - without_selectors(dict.fromkeys(dict(axes), "")):
        raise refusal("InvalidRequest", f"{min(ours)} cannot be swept; with --gpus 1, each task gets a GPU of its own")
    if sum(map(len, request.command)) + sweeps.most_added(request.command, axes) > MAX_COMMAND_BYTES:
        raise refusal("LimitExceeded", "a command is at most 256 KiB, also with its values filled in")
    if sweeps.has_placeholder([request.output or "", request.error or ""], axes):
        raise refusal("InvalidRequest", "values are not put in the names of --output and --error; use %a")
    sweeps.require_no_shell_reads(request.command, axes)


def admit_step(request: SubmitRequest, caller: Caller, parent: Job) -> tuple[Job, Spec]:
    for field, option in _NOT_FOR_STEPS.items():
        if getattr(request, field) not in (None, []):
            raise refusal("InvalidRequest", f"a step has its job's user, limits and turn, so it takes no {option}")
    _refuse_queue_options(request, "a step starts at once and runs once")
    job, spec = _admit(request, caller, parent.uid)
    job.run, job.variables, job.number = parent.run, parent.variables, parent.number
    job.parent, job.time_seconds = parent.id, limits.amend(Limits(), None, request, JobLimits())[1]
    _check_warning(job)
    return job, spec


def _admit(request: SubmitRequest, caller: Caller, uid: int) -> tuple[Job, Spec]:
    _check_text(request)
    if request.nice < 0:
        caller.require_admin("lower a job's niceness")
    if uid == 0 and caller.uid != 0:
        raise refusal("PermissionDenied", "only root may run a job as root")
    inherited = {name: value for name, value in request.base_env.items() if name not in _NOT_INHERITED}
    if uid != caller.uid:  # That user could read the caller's secrets.
        inherited = {name: value for name, value in inherited.items() if _HARMLESS.fullmatch(name)}
    job = Job(
        id="",
        name=request.name or os.path.basename(request.command[0])[:256],
        user=caller.name if uid == caller.uid else user_name(uid),
        uid=uid,
        state="queued",
        command=request.command,
        labels=request.labels,
        submitted_at=time.time(),
        limits=Limits(),
        usage=Usage(),
        cwd=request.cwd,
        output=request.output,
        error=request.error or request.output,
        warn_signal=request.warn_signal,
        warn_seconds=request.warn_seconds,
        rlimits=request.rlimits,
        warn_to=request.warn_to,
        append=request.append,
        script=request.script is not None,
        terminal=request.terminal is not None,
        notify=request.notify,
    )
    terminal = (request.terminal.rows, request.terminal.columns) if request.terminal else None
    spec = Spec(inherited | request.env, request.umask, request.nice, request.stdin, terminal, request.attached)
    spec.shell_managed = [name for name in _SHELL_MANAGED if name in inherited and name not in request.env]
    spec.chosen_env, spec.chosen_rlimits = list(request.env), request.rlimits
    spec.run_env, spec.makes_folders = request.run_env, request.make_folders
    if job.output or job.error:
        spec.patterns = job.output, job.error
    if request.script is not None:
        spec.script = scripts.cleaned(request.command[0], request.script)
    return job, spec


def _tasks_would_clash(pattern: str) -> bool:
    path = os.path.normpath(pattern)
    return not placeholders.differs_by_task(path) and not _SHAREABLE.fullmatch(path)


def _check_warning(job: Job) -> None:
    if (job.warn_signal is None) != (job.warn_seconds is None):
        raise refusal("InvalidRequest", "warnSignal and warnSeconds go together")
    if job.warn_to != "main" and job.warn_signal is None:
        raise refusal("InvalidRequest", "--warn-to needs --warn")
    if job.warn_seconds is not None and not 0 < job.warn_seconds < (job.time_seconds or 0):
        raise refusal(
            "InvalidRequest",
            "a warning comes before the time limit, so it needs a --time that is longer, and a lead above 0",
        )


def _check_text(request: SubmitRequest) -> None:
    env = request.base_env | request.env | request.run_env
    paths = [path for path in (request.cwd, request.output, request.error) if path is not None]
    swept = [value for values in (request.each or [], *(axis.values for axis in request.sweep)) for value in values]
    # There can be 500,000 of them, so they are joined, by a character that is no part of an escape.
    if b"\0" in from_wire(" ".join([*request.command, *paths, *env, *env.values(), *swept])):
        raise refusal("InvalidRequest", "arguments, paths, values and the environment cannot hold a NUL character")
    if len(from_wire(" ".join(request.command))) + 1 > MAX_COMMAND_BYTES:
        raise refusal("LimitExceeded", "a command is at most 256 KiB; put it in a script")
    if not request.command[0]:
        raise refusal("InvalidRequest", "the command is empty")
    if not all(0 < len(from_wire(path)) <= MAX_PATH_BYTES for path in paths):
        raise refusal("InvalidRequest", f"a path has 1 to {MAX_PATH_BYTES} bytes")
    if request.append and not (request.output or request.error):
        raise refusal("InvalidRequest", "--append needs --output or --error")
    if request.cwd is not None and not request.cwd.startswith("/"):
        raise refusal("InvalidRequest", f"cwd must be an absolute path, not {printable(request.cwd)}")
    for name in env:
        if not name or "=" in name:
            raise refusal("InvalidRequest", f"{name[:100]!r} cannot be the name of an environment variable")


def _user(name: str | None, caller: Caller) -> int:
    if name is None or name in (caller.name, str(caller.uid)):
        # Root may call a daemon that is not root, which can only run jobs as itself.
        return caller.uid if os.geteuid() == 0 else os.geteuid()
    caller.require_admin("run a job as another user")
    try:
        uid = uid_named(name)
    except ValueError as error:
        raise refusal("InvalidRequest", str(error)) from None
    if os.geteuid() not in (0, uid):
        raise refusal("PermissionDenied", "only a daemon that runs as root can run jobs as another user")
    return uid
