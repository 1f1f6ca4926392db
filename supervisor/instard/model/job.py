"""A job is what was asked for. A run is one attempt at it, with its own process, cgroup, exit and usage.

What is wanted (`stop`, `suspension`) is kept apart from what is so (the `run`), and `lifecycle` moves the second
towards the first. The public `Job` shows the current run.

The store holds these structs. A field is only ever added, and keeps its stored name and its default, as defaults are
not stored. After a rollback, an older release saves a record without the fields that it lacks, so what must survive
that needs a new table.
"""

import math
import signal as signals

import msgspec
from msgspec import Struct, field

from instar.messages import Job
from instard.backend import Leader
from instard.model.clock import Now


class Spec(Struct, omit_defaults=True):
    """The private part of a job, which never changes. An array's serves all its tasks."""

    env: dict[str, str]
    umask: int
    nice: int = 0
    stdin: bool = False
    terminal: tuple[int, int] | None = None
    attached: bool = False
    log_bytes: int | None = None
    listen: list[str] = []
    notify: bool = False
    probe: str | None = None  # The kind of socket that it alone listens on: tcp or unix.
    rlimits: dict[str, tuple[int, int]] = {}  # Its submitter's, where they are not the defaults.
    nice_is_inherited: bool = False
    gid: int | None = None  # None for the groups of its user's account.
    groups: list[int] = []
    # Inherited variables that a shell would bring up to date.
    shell_managed: list[str] = field(default_factory=list, name="in_step")
    shared_env: str | None = None  # In the store, this digest stands for a large `env`.
    by_user: bool = False  # No admin submitted it, so its log counts towards a cap.
    script: bytes | None = None
    chosen_rlimits: dict[str, str] = {}  # The job's have those of the config too, once it has started.
    chosen_env: list[str] = []  # The variables that were set for it, and not inherited.
    patterns: tuple[str | None, str | None] | None = None  # Its output and error, before %j and %a are filled in.
    run_env: dict[str, str] = {}
    makes_folders: bool = False


class Recipe(Struct, omit_defaults=True):
    """The fields of a `Spec` that outlive the job, for `rerun`."""

    umask: int = 0o022
    nice: int = 0
    stdin: bool = False
    terminal: tuple[int, int] | None = None
    script: bytes | None = None
    chosen_rlimits: dict[str, str] = {}
    chosen_env: list[str] = []
    patterns: tuple[str | None, str | None] | None = None
    run_env: dict[str, str] = {}
    makes_folders: bool = False

    @classmethod
    def of(cls, spec: Spec) -> "Recipe":
        recipe = cls(*(getattr(spec, name) for name in cls.__struct_fields__))
        recipe.nice = 0 if spec.nice_is_inherited else spec.nice
        return recipe


class Stop(Struct, omit_defaults=True):
    final_state: str = field(name="state")
    reason: str
    grace: float
    at: float
    signalled: float | None = None
    signal: int = int(signals.SIGTERM)
    children_too: bool = True
    hangs_up: bool = False


class Failure(Struct):
    """Why a process could not be launched."""

    message: str
    code: int


class Exit(Struct, omit_defaults=True):
    status: int | None  # As from waitpid; None if it cannot be known.
    at: float
    mono: float
    ticks: int | None = None
    cpu: float | None = None
    rss: int | None = None
    read: int | None = None
    written: int | None = None


class Chain(Struct, omit_defaults=True):
    """Hooks that are being run. They are copied here, so a reconfigure cannot skip or repeat one."""

    event: str
    hooks: list[tuple[list[str], float]]  # The command and the time-out of each. The first is in flight.
    child: str = field(name="task")
    boot: str
    deadline: float
    leader: Leader | None = None
    timed_out: bool = False


class Ballot(Struct, omit_defaults=True):
    """A wish to run the preresume hooks, and the calls that wait for the answer."""

    keys: list[str]
    thaw: bool = False
    is_open: bool = False  # Its hooks are running.
    rejection: str | None = None


class Suspension(Struct, omit_defaults=True):
    user: str
    by_admin: bool
    allowance: float | None  # For how long it stops the job's clock; None for as long as it lasts.
    asked: float
    frozen: float | None = None
    announced: bool = False  # Its postsuspend hooks have been started.
    ballot: Ballot | None = None
    votes: dict[str, float] = {}  # Accepted ballots, by key, and when they expire.
    thawing: bool = False


class Run(Struct, omit_defaults=True):
    number: int = field(default=1, name="run_number")
    boot: str | None = None
    tree: str | None = None
    gpu_keys: list[str] = []
    gpu_env: dict[str, str] = {}
    hold_until: float | None = None  # Set while a part waits for its Release.
    launched: bool = False  # The keeper may know it.
    ticks: int | None = None
    started: float | None = None
    warned: bool = False
    chain: Chain | None = None
    failure: Failure | None = None
    exit: Exit | None = None
    output_is_stored: bool = field(default=False, name="drained")
    input_was_cut: bool = False  # Its keeper was killed while a client fed its stdin.
    lingers: bool = True  # What outlives its main process may end by itself.
    sweeping: float | None = None  # Since when we are killing what is left of it.
    measured: bool = False  # Its usage is final, so its cgroup may go.
    shortage: str | None = None  # Which limit its memory ran out at, if it did.
    epilog_begun: bool = False
    log_start: int = 0  # Where an instance's output starts in its service's log.
    probe: str | None = None  # The address of an instance's own socket.
    oom_before: int | None = None  # The OOM kills that a step's job had counted when the step began.
    step_oom_kills: int = 0  # Of a job's finished steps. On v1 the count goes away with a step's cgroup.
    overtook: list[int] = []  # The jobs whose claims it passed, if it was backfilled.


class Record(Struct, omit_defaults=True):
    job: Job
    run: Run = field(default_factory=Run)  # The current one, or the next if the job is queued.
    wake: float | None = None  # When to look at it again.
    is_waiting: bool = False  # It waits for other jobs.
    stop: Stop | None = None
    awaits_begin: bool = False
    retry_at: tuple[str, float] | None = None  # The boot and the time in which its retry delay ends.
    held_by_admin: bool = False
    runs_again: bool = False  # It was requeued or preempted, so the stop ends this run, and not the job.
    was_preempted: bool = False
    is_cancelled: bool = False  # Whatever this run ends as, no other follows.
    retries_used: int = 0
    turn: float | None = None  # Its place in the queue, once `requeue` has sent it to the back.
    is_set_back: bool = False  # A task that was held or has run, and is queued with a record of its own.
    bars_downgrade: bool = False  # A release with a lower `READER` would run it wrongly.
    log_end: int = 0  # The offset that its own log had reached at the last report.
    log_size: int = 0  # How much of that was kept.
    hooks_run: int = 0
    steps: int = 0

    suspension: Suspension | None = None
    suspensions: int = 0
    freeze_failure: str | None = None
    self_suspended: float = 0.0  # The share of `job.suspended_seconds` that its user asked for.
    ballots: list[Ballot] = []  # The last few that have closed.

    position: int = 0  # How far an array has come through its indices.
    ready_tasks: int = 0  # Of its tasks that are set back, those that wait only for room,
    deferred_tasks: int = 0  # and the others.
    has_sweep: bool = False
    makes_folders: bool = False  # As in its spec. The model must know, as an older keeper cannot.
    is_plain: bool = False  # Its spec is known to have nothing that a rerun needs, beside the environment.
    worst: tuple[int, str, int | None, int | None] | None = None  # An array's first failure.
    began: tuple[str, float] | None = None  # The boot and the time in which an array's first task started.

    @property
    def kind(self) -> str:
        job = self.job
        if job.parent:
            return "step" if job.array_index is None else "task"
        if job.array:
            return "array"
        return "instance" if job.service else "job"

    @property
    def is_proxy(self) -> bool:
        return self.job.service is not None and self.job.service_index is None

    @property
    def leader(self) -> Leader | None:
        run = self.run
        if not self.job.pid or run.ticks is None:
            return None
        return Leader(self.job.pid, run.ticks, run.exit.ticks if run.exit else None)

    @property
    def is_finished(self) -> bool:
        return self.job.finished_at is not None

    @property
    def is_deferred(self) -> bool:
        """Whether it waits for anything but room."""
        return self.is_waiting or self.awaits_begin or self.retry_at is not None or self.job.held_by is not None

    @property
    def is_ending(self) -> bool:
        return self.stop is not None or self.run.exit is not None

    @property
    def is_stuck(self) -> bool:
        return self.is_ending and (self.job.reason or "").startswith("stuck")

    @property
    def deadline(self) -> float | None:
        job, suspension = self.job, self.suspension
        if job.time_seconds is None or self.run.started is None:
            return None
        end = self.run.started + job.time_seconds + job.suspended_seconds
        if suspension and suspension.frozen is not None:
            return None if suspension.allowance is None else end + suspension.allowance
        return end

    @property
    def wall_seconds(self) -> float:
        """Of a run that has ended, with its suspensions. Nobody knows when a lost one ended."""
        run = self.run
        return max(run.exit.mono - run.started, 0) if run.exit and run.started and self.job.state != "lost" else 0

    def elapsed(self, now: Now) -> float | None:
        """How long it has run, without its suspensions. None if that cannot be known."""
        job, run, suspension = self.job, self.run, self.suspension
        if job.started_at is None:
            return None
        if job.array and self.began and self.began[0] == now.boot:
            return now.mono - self.began[1]
        if job.array:  # It spans a reboot, across which only the wall clock runs.
            return max((job.finished_at or now.wall) - job.started_at, 0)
        if run.started is None or (run.boot != now.boot and (run.exit is None or run.exit.status is None)):
            return None
        paused = job.suspended_seconds
        if suspension and suspension.frozen is not None:
            allowance = math.inf if suspension.allowance is None else suspension.allowance
            paused += min(now.mono - suspension.frozen, allowance)
        end = run.exit.mono if run.exit else now.mono
        return max(end - run.started - paused, 0)

    def snapshot(self) -> "Record":
        """A copy whose own fields, and those of its job and run, no transition will change."""
        replace = msgspec.structs.replace
        return replace(self, job=replace(self.job), run=replace(self.run))
