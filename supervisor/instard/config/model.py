"""Every config key, with its default.

The string below a key, here and in services.py and schedules.py, is its entry in docs/reference/config.md, which
`make reference` writes.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from instar._units import MAX_SECONDS, UNLIMITED
from instard.config.schedules import Schedule
from instard.config.services import Service
from instard.config.types import (
    Address,
    Buffered,
    Command,
    Count,
    Cpus,
    Finite,
    LogSize,
    Memory,
    Path,
    Pids,
    Rlimits,
    Size,
    Source,
    Timeout,
)


class Access(Struct, frozen=True):
    """Who else may use a root daemon. See docs/guides/operations.md#many-users."""

    users: list[str] = []
    """Who may run jobs as themselves: names, `"@group"` or `"*"`."""
    admins: list[str] = []
    """Who may also reconfigure, and act on anyone's work."""


class Daemon(Struct, frozen=True):
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`"debug"` adds a line for each job."""
    watchdog: Annotated[float, Meta(ge=1, le=MAX_SECONDS, extra={"written": "duration"})] = 60.0
    """The front replaces a daemon that is stuck for this long."""
    haproxy: Path | None = None
    """The HAProxy for services with a `proxy`. By default, the one in `/usr/sbin` or on the daemon's `PATH`."""


class Rpc(Struct, frozen=True):
    """No cap for one user binds an admin. See docs/reference/limits.md#caps."""

    max_connections: Count = 8192
    """The most open connections."""
    max_connections_per_user: Count = 256
    """The same for one user."""
    max_buffered: Buffered = 256 << 20
    """The most memory for unfinished requests and unread replies."""
    max_buffered_per_user: Buffered = 64 << 20
    """The same for one user."""


class Reconfigure(Struct, frozen=True):
    """See docs/guides/reconfigure.md."""

    timeout: Timeout = 30.0
    """For each phase of a reconfigure. The running generation's value counts."""
    probation: Finite = 1.0
    """How long a new daemon must stay healthy. Until then it can be rolled back."""
    plugin_grace: Finite = 5.0
    """How long a handoff waits for plugins' open calls and connections."""


class Metrics(Struct, frozen=True):
    """See docs/reference/metrics.md."""

    listen: Address | None = None
    """Where to serve them over HTTP, such as `"127.0.0.1:9741"`. A start accepts an address that no interface has yet,
    and `doctor` names it. A reconfigure to one rolls back."""


class Cgroup(Struct, frozen=True):
    """See docs/reference/cgroups.md."""

    backend: str = "auto"
    """`"auto"`, `"v2"`, `"v1"`, `"none"`, or one that a plugin adds."""
    require: list[str] = []
    """Controllers without which a start or a reconfigure fails."""
    systemd_scope: bool = True
    """Under systemd, keep the work in a scope of its own."""
    wait: Finite = 10.0
    """How long to wait for controllers that are late while the host boots."""


class PerUser(Struct, frozen=True):
    """The most that one user's jobs hold at once. These bind admins too."""

    running: Count | None = None
    """Running jobs. By default, three quarters of `max_running`, and all of it for the daemon's own user."""
    cpus: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """Booked CPUs."""
    memory: Size | None = None
    """Booked memory."""
    gpus: Annotated[int, Meta(ge=0)] | None = None
    """Booked GPUs."""


class Queue(Struct, frozen=True):
    """See docs/guides/scheduling.md."""

    max_running: Count = 4096
    """The most jobs that run at once."""
    max_unfinished: Count = 10_000_000
    """The most unfinished jobs. An array's tasks count."""
    max_unfinished_per_user: Count = 100_000
    """The same for one user."""
    max_steps_per_job: Count = 512
    """The most unfinished steps of one job."""
    cpus: Cpus | None = None
    """The CPUs that jobs can book. By default, all that the node has."""
    memory: Size | None = None
    """The memory that jobs can book. By default, all that the node has."""
    per_user: PerUser = field(default_factory=PerUser)
    """Caps on what each user holds."""
    backfill: bool = True
    """Let a job pass the first in line, where that cannot delay it."""
    order: Literal["fifo", "fair"] = "fifo"
    """Among equal priorities, the oldest job goes first, or that of the user who has used the least."""
    half_life: Annotated[float, Meta(ge=1, le=MAX_SECONDS, extra={"written": "duration"})] = 7 * 86400.0
    """Past use counts half as much after this long."""
    shares: Annotated[dict[str, float], Meta(extra={"written": "shares"})] = {}
    """Users' weights in the fair order, such as `{ ann = 2 }`. Every other user has 1."""


class Retention(Struct, frozen=True):
    """See docs/guides/queue.md#pruning."""

    time: Annotated[float, Meta(ge=1, extra={"written": "duration"})] = 30 * 86400.0
    """How long a finished job and its logs are kept."""
    jobs: Count = 10_000
    """How many finished jobs are kept."""
    usage_records: Count = 10_000_000
    """How many records of runs are kept for `instar usage`, each for 400 days at most."""
    rerun: Annotated[float, Meta(extra={"written": "duration"})] = 3 * 86400.0
    """How long the environment of a job that did not succeed is kept for `instar rerun`."""


class Store(Struct, frozen=True):
    """See docs/reference/limits.md."""

    sync: bool = False
    """Make an acknowledged call survive a power cut. Each commit then waits for the disk."""
    reserve: Size | None = None
    """The free space to leave on the disk. By default 256M, or an eighth of a disk under 2G."""
    max_size: Size = 16 << 30
    """The most for the records of jobs, with their commands and environments."""
    max_size_per_user: Size = 1 << 30
    """The same for one user."""
    max_logs: Size | None = None
    """The most for all logs. By default, only `reserve` limits them."""
    max_logs_per_user: Size | None = None
    """The most for one user's logs. By default, half of their disk."""


class Gpus(Struct, frozen=True):
    """See docs/guides/gpus.md."""

    devices: list[Path] | None = None
    """The device nodes to book, such as `["/dev/nvidia0"]`. By default, all that the driver has."""
    enforce: bool = True
    """Keep each job from opening the GPUs that it has not booked."""


class Hook(Struct, frozen=True):
    """See docs/guides/hooks.md#hooks."""

    event: Literal["prolog", "epilog", "postsuspend", "preresume"]
    """When it runs."""
    command: Command
    """A program with a `/`, and any word that starts with `./` or `../`, is relative to the config file."""
    timeout: Timeout = 30.0
    """After this long, it and its descendants are killed."""


class JobLimits(Struct, frozen=True):
    time: Annotated[float, Meta(ge=0.001, extra={"written": "duration"})] = UNLIMITED
    """As `--time`."""
    memory: Memory | None = None
    """As `--memory`."""
    swap: Size | None = None
    """As `--swap`."""
    cpus: Cpus | None = None
    """As `--cpus`."""
    max_pids: Pids | None = None
    """As `--max-pids`."""


class Jobs(Struct, frozen=True):
    grace: Finite = 10.0
    """The time from SIGTERM to SIGKILL."""
    max_grace: Finite = 600.0
    """The longest grace that a user may ask for."""
    linger: Finite = 2.0
    """How long processes that outlive the main one have to end by themselves."""
    max_suspend: Annotated[float, Meta(extra={"written": "duration"})] = 86400.0
    """How long a user's own suspensions pause a job's time limit, in all."""
    vote_ttl: Timeout = 60.0
    """How long a vote of `VoteResume` holds."""
    log_size: LogSize = 256 << 20
    """The cap on each job's log."""
    wrapper: Command | None = None
    """Put before the command of every job and step. See docs/guides/hooks.md#the-wrapper."""
    deny_devices: list[Path] = []
    """Device nodes that no job may open."""
    rlimits: Rlimits = {}
    """For every job that does not choose its own, such as `{ memlock = "unlimited" }`. See
    docs/reference/inheritance.md#resource-limits."""
    defaults: JobLimits = field(default_factory=JobLimits)
    """The limits of a job that does not ask."""
    maxima: JobLimits = field(default_factory=JobLimits)
    """The most that a job may ask for. One with no request and no default gets the maximum."""


class Plugin(Struct, frozen=True):
    """See docs/guides/plugins.md, and docs/guides/notify.md for the plugin that sends notifications."""

    use: Source
    """A file such as `"./audit.py"`, a `"package.module"`, or an entry point in the group `instar.plugins`."""
    options: dict[str, Any] = {}
    """What the plugin gets as `context.options`."""


class Config(Struct, frozen=True):
    include: list[str] = []
    """More files to read: paths or globs, such as `"conf.d/*.toml"`."""
    access: Access = field(default_factory=Access)
    daemon: Daemon = field(default_factory=Daemon)
    rpc: Rpc = field(default_factory=Rpc)
    reconfigure: Reconfigure = field(default_factory=Reconfigure)
    metrics: Metrics = field(default_factory=Metrics)
    cgroup: Cgroup = field(default_factory=Cgroup)
    queue: Queue = field(default_factory=Queue)
    jobs: Jobs = field(default_factory=Jobs)
    retention: Retention = field(default_factory=Retention)
    store: Store = field(default_factory=Store)
    gpus: Gpus = field(default_factory=Gpus)
    hooks: list[Hook] = []
    plugins: dict[str, Plugin] = {}
    services: dict[str, Service] = {}
    schedules: dict[str, Schedule] = {}
