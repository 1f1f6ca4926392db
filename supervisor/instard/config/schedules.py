"""The keys of `[schedules.NAME]`."""

from typing import Annotated

from msgspec import Meta, Struct

from instar._units import MAX_RETRIES
from instard.config import types as t


class Schedule(Struct, frozen=True):
    """See docs/guides/schedules.md."""

    cron: Annotated[str, Meta(max_length=1024)]
    """Minute, hour, day, month and weekday, as in Debian's cron, or `@hourly`, `@daily`, `@weekly`, `@monthly` or
    `@yearly`. A sixth field, in front, is the second. `L` is the month's last day, and `MON#2` its second Monday."""
    command: t.Words
    """As for a service."""
    timezone: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    """A name such as `"Europe/Paris"`. By default, the node's."""
    overlap: bool = False
    """Whether a slot submits a job while the last is unfinished. If not, the slot is skipped, logged and counted, and
    `instar start` is refused."""
    catch_up: bool = True
    """Whether the slots that passed while instar was stopped, or the node down, give one job at the next start."""
    cwd: t.Path | None = None
    """As for a service, but each job follows a link anew."""
    user: str | None = None
    """As for a service."""
    env: t.Environment = {}  # The load adds the variables of the env files, as wire text.
    """As for a service."""
    env_files: list[t.Path] = []
    """As for a service. A start or a reconfigure reads them."""
    umask: t.Mode = 0o022
    """As for a service."""
    nice: Annotated[int, Meta(ge=-20, le=19)] = 0
    """As for a service."""
    memory: t.Memory | None = None
    """As `--memory` of a job, so it is booked."""
    swap: t.Size | None = None
    """As `--swap`."""
    cpus: t.Cpus | None = None
    """As `--cpus`, so they are booked."""
    cpuset: str | None = None
    """As `--cpuset`."""
    max_pids: t.Pids | None = None
    """As `--max-pids`."""
    gpus: Annotated[int, Meta(ge=0, le=4096)] = 0
    """As `--gpus`."""
    rlimits: t.Rlimits = {}
    """As for a service."""
    time: Annotated[float, Meta(ge=0.001, extra={"written": "duration"})] | None = None
    """As `--time`."""
    priority: Annotated[int, Meta(ge=-(10**6), le=10**6)] = 0
    """As `--priority`."""
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] = 0
    """As `--retries`."""
    retry_delay: t.Finite = 0.0
    """As `--retry-delay`."""
