"""What can happen to a job: wishes, the keeper's reports, and the answers to effects."""

import signal as signals

from msgspec import Struct, field

from instar.messages import Job, Limits, Usage
from instard.model.job import Exit, Failure, Record, Suspension


class Event(Struct, frozen=True):
    pass


class Tick(Event, frozen=True):
    """Time has passed, or something that the job waits for has changed."""


class Start(Event, frozen=True):
    """Its turn has come, and this is where it runs."""

    tree: str | None
    cgroup: str | None
    rlimits: dict[str, str] = {}
    denied_devices: list[str] | None = None
    gpu_keys: list[str] = []
    gpu_devices: list[str] = []
    gpu_env: dict[str, str] = {}
    oom_before: int | None = None
    overtook: list[int] = []


class Refuse(Event, frozen=True):
    """An instance cannot be started."""

    problem: str


class Release(Event, frozen=True):
    rank: int


class AskStop(Event, frozen=True):
    """A second one can only shorten the grace."""

    final_state: str
    reason: str
    grace: float
    signal: int = int(signals.SIGTERM)
    children_too: bool = True
    hangs_up: bool = False
    tasks_too: bool = True  # Otherwise the sender tells an array's started tasks itself.


class Hold(Event, frozen=True):
    user: str
    by_admin: bool


class Unhold(Event, frozen=True):
    pass


class Requeue(Event, frozen=True):
    """Stop this run, and queue the job for another."""

    reason: str
    grace: float
    turn: float | None = None  # By default it keeps its place in the queue.
    hold: Hold | None = None
    is_preemption: bool = False


class Amend(Event, frozen=True):
    limits: Limits
    time_seconds: float | None
    priority: int
    array_limit: int | None = None
    name: str | None = None


class Suspend(Event, frozen=True):
    user: str
    by_admin: bool


class Resume(Event, frozen=True):
    """Without `thaw`, it only asks the preresume hooks for a vote."""

    key: str
    thaw: bool
    force: bool = False
    vote: str | None = None


class Report(Event, frozen=True):
    """What the keeper knows about a child. `instard.keeper` describes the fields."""

    id: str
    boot: str
    pid: int | None
    at: float
    mono: float
    started: bool
    output_is_stored: bool = field(name="drained")
    ticks: int | None = None
    exit: Exit | None = None
    failure: Failure | None = None
    halt: float | None = None
    input: str | None = None
    dropped: int | None = None
    end: int = 0
    kept: int = 0
    log: str | None = None
    index: int | None = None
    log_start: int | None = None
    probe: str | None = None
    note: str | None = None


class Missing(Event, frozen=True):
    """The keeper does not know the run."""

    group_is_empty: bool


class HookReport(Event, frozen=True):
    report: Report
    last_words: str = ""


class HookMissing(Event, frozen=True):
    """The keeper does not know the hook that is in flight."""


class LaunchFailed(Event, frozen=True):
    problem: str


class Seen(Event, frozen=True):
    """The answer to `Look`."""

    is_empty: bool
    pids: list[int] = []
    usage: Usage = field(default_factory=Usage)
    shortage: str | None = None
    # The last two are about the job that a step belongs to.
    job_oom_kills: int | None = None
    job_is_suspended: bool = False


class FreezeTried(Event, frozen=True):
    is_frozen: bool
    processes: int = 0


class Thawed(Event, frozen=True):
    pass


class Removed(Event, frozen=True):
    pass


class GroupFailed(Event, frozen=True):
    """The answer to any effect on the cgroup that raised."""

    cause: str


class JobFrozen(Event, frozen=True):
    """For a step, which is frozen with its job."""

    suspension: Suspension
    reason: str


class JobThawed(Event, frozen=True):
    """For a step, which is thawed with its job."""


class TaskMoved(Event, frozen=True):
    """For an array, which counts its tasks by their states."""

    task: Record
    before: str  # As `arrays.standing` gave it.
    ended: Job | None = None  # The run that has just ended, if another follows.
