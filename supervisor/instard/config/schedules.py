"""The keys of `[schedules.NAME]`."""

from typing import Annotated

from msgspec import Meta, Struct

from instar._units import MAX_RETRIES
from instard.config import types as t


class Schedule(Struct, frozen=True):
    cron: Annotated[str, Meta(max_length=1024)]
    command: t.Words
    timezone: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    overlap: bool = False
    catch_up: bool = True
    cwd: t.Path | None = None
    user: str | None = None
    env: t.Environment = {}  # The load adds the variables of the env files, as wire text.
    env_files: list[t.Path] = []
    umask: t.Mode = 0o022
    nice: Annotated[int, Meta(ge=-20, le=19)] = 0
    memory: t.Memory | None = None
    swap: t.Size | None = None
    cpus: t.Cpus | None = None
    cpuset: str | None = None
    max_pids: t.Pids | None = None
    gpus: Annotated[int, Meta(ge=0, le=4096)] = 0
    rlimits: t.Rlimits = {}
    time: Annotated[float, Meta(ge=0.001, extra={"written": "duration"})] | None = None
    priority: Annotated[int, Meta(ge=-(10**6), le=10**6)] = 0
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] = 0
    retry_delay: t.Finite = 0.0
