"""What the settings of a schedule mean on this node: its slots, and its job."""

import hashlib
import os
import time

import msgspec
from msgspec import Struct

from instar._units import UNLIMITED
from instar.errors import CallError
from instar.messages import Job, Limits, LimitsRequest, Usage
from instard.config.load import Document
from instard.config.model import Config, Jobs
from instard.config.programs import completed
from instard.config.schedules import Schedule
from instard.config.sources import Sources
from instard.model.job import Spec
from instard.model.timetable import Slots
from instard.rpc.access import uid_to_run_as, user_name
from instard.runner import limits

MAX_SCHEDULES = 1000


class Planned(Struct):
    name: str
    settings: Schedule
    slots: Slots
    timezone: str
    loaded_at: float

    @property
    def rhythm(self) -> str:
        return f"{self.settings.cron} {self.timezone}"

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode([self.settings, self.timezone])).hexdigest()[:32]

    @property
    def bars_downgrade(self) -> bool:
        return bool(self.settings.retries or self.settings.rlimits)

    def job(self, config: Jobs) -> tuple[Job, Spec, str | None]:
        """It has no id yet. The last is why it must fail."""
        settings, uid, problem = self.settings, os.geteuid(), None
        wanted, seconds = Limits(), None
        try:
            uid = uid_to_run_as(settings.user)
            wanted, seconds = limits.amend(*limits.initial(config), _request(settings), config.maxima)
        except (ValueError, CallError) as error:
            problem = str(error)
        job = Job("", self.name, user_name(uid), uid, "queued", settings.command, {}, time.time(), wanted, Usage())
        job.cwd, job.time_seconds, job.gpus, job.rlimits = settings.cwd, seconds, settings.gpus, settings.rlimits
        job.retries, job.retry_delay_seconds = settings.retries, settings.retry_delay
        job.priority, job.schedule = settings.priority, self.name
        return job, Spec(settings.env | {"INSTAR_SCHEDULE": self.name}, settings.umask, settings.nice), problem


def _request(settings: Schedule) -> LimitsRequest:
    return LimitsRequest(
        time_seconds=None if settings.time == UNLIMITED else settings.time,
        unlimited_time=settings.time == UNLIMITED,
        memory_bytes=settings.memory,
        swap_bytes=settings.swap,
        cpus=settings.cpus,
        cpuset=settings.cpuset,
        max_pids=settings.max_pids,
    )


def load_schedules(config: Config, document: Document, sources: Sources) -> dict[str, Planned]:
    if len(config.schedules) > MAX_SCHEDULES:
        raise document.error(("schedules",), f"there can be at most {MAX_SCHEDULES}")
    return {name: _load(name, config, document, sources) for name in config.schedules}


def _load(name: str, config: Config, document: Document, sources: Sources) -> Planned:
    from instard.schedules.cron import Cron, zone_named  # Its libraries would cost every other daemon memory.

    path, now = ("schedules", name), time.time()
    if name in config.services:
        raise document.error(path, "a service has that name; choose another")
    settings, key = completed(path, config.schedules[name], document, sources), "timezone"
    try:
        zone = zone_named(settings.timezone)
        key = "cron"
        cron = Cron(settings.cron, zone, now)
        key = "cpuset"
        limits.parse_cpus(settings.cpuset or "0")
    except (ValueError, CallError) as error:
        raise document.error((*path, key), str(error)) from None
    planned = Planned(name, settings, cron, cron.timezone, now)
    problem = planned.job(config.jobs)[2]
    if problem and not sources.stored:  # A daemon that has crashed must come back, also if the user has gone since.
        raise document.error(path, problem)
    return planned
