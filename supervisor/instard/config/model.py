"""Every config key, with its default."""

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
    users: list[str] = []
    admins: list[str] = []


class Daemon(Struct, frozen=True):
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    watchdog: Annotated[float, Meta(ge=1, le=MAX_SECONDS, extra={"written": "duration"})] = 60.0
    haproxy: Path | None = None


class Rpc(Struct, frozen=True):
    max_connections: Count = 8192
    max_connections_per_user: Count = 256
    max_buffered: Buffered = 256 << 20
    max_buffered_per_user: Buffered = 64 << 20


class Reconfigure(Struct, frozen=True):
    timeout: Timeout = 30.0
    probation: Finite = 1.0
    plugin_grace: Finite = 5.0


class Metrics(Struct, frozen=True):
    listen: Address | None = None


class Cgroup(Struct, frozen=True):
    backend: str = "auto"
    require: list[str] = []
    systemd_scope: bool = True
    wait: Finite = 10.0


class PerUser(Struct, frozen=True):
    running: Count | None = None
    cpus: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    memory: Size | None = None
    gpus: Annotated[int, Meta(ge=0)] | None = None


class Queue(Struct, frozen=True):
    max_running: Count = 4096
    max_unfinished: Count = 10_000_000
    max_unfinished_per_user: Count = 100_000
    max_steps_per_job: Count = 512
    cpus: Cpus | None = None
    memory: Size | None = None
    per_user: PerUser = field(default_factory=PerUser)
    backfill: bool = True
    order: Literal["fifo", "fair"] = "fifo"
    half_life: Annotated[float, Meta(ge=1, le=MAX_SECONDS, extra={"written": "duration"})] = 7 * 86400.0
    shares: Annotated[dict[str, float], Meta(extra={"written": "shares"})] = {}


class Retention(Struct, frozen=True):
    time: Annotated[float, Meta(ge=1, extra={"written": "duration"})] = 30 * 86400.0
    jobs: Count = 10_000
    usage_records: Count = 10_000_000
    rerun: Annotated[float, Meta(extra={"written": "duration"})] = 3 * 86400.0


class Store(Struct, frozen=True):
    sync: bool = False
    reserve: Size | None = None
    max_size: Size = 16 << 30
    max_size_per_user: Size = 1 << 30
    max_logs: Size | None = None
    max_logs_per_user: Size | None = None


class Gpus(Struct, frozen=True):
    devices: list[Path] | None = None
    enforce: bool = True


class Hook(Struct, frozen=True):
    event: Literal["prolog", "epilog", "postsuspend", "preresume"]
    command: Command
    timeout: Timeout = 30.0


class JobLimits(Struct, frozen=True):
    time: Annotated[float, Meta(ge=0.001, extra={"written": "duration"})] = UNLIMITED
    memory: Memory | None = None
    swap: Size | None = None
    cpus: Cpus | None = None
    max_pids: Pids | None = None


class Jobs(Struct, frozen=True):
    grace: Finite = 10.0
    max_grace: Finite = 600.0
    linger: Finite = 2.0
    max_suspend: Annotated[float, Meta(extra={"written": "duration"})] = 86400.0
    vote_ttl: Timeout = 60.0
    log_size: LogSize = 256 << 20
    wrapper: Command | None = None
    deny_devices: list[Path] = []
    rlimits: Rlimits = {}
    defaults: JobLimits = field(default_factory=JobLimits)
    maxima: JobLimits = field(default_factory=JobLimits)


class Plugin(Struct, frozen=True):
    use: Source
    options: dict[str, Any] = {}


class Config(Struct, frozen=True):
    include: list[str] = []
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
