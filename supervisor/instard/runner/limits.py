"""A limit is enforced, or the job is refused."""

import re

import msgspec

from instar._units import UNLIMITED, format_duration, format_size
from instar.errors import CallError
from instar.messages import Limits, LimitsRequest
from instard.backend import CONTROLLER_OF, Support
from instard.cgroups.devices import identify
from instard.config.model import JobLimits, Jobs
from instard.errors import refusal
from instard.runner.rlimits import require_settable

# A field of `Limits`, its key in the config, and how to show it.
_CONFIGURED = (
    ("memory_bytes", "memory", format_size),
    ("swap_bytes", "swap", format_size),
    ("cpus", "cpus", "{:g}".format),
    ("max_pids", "max_pids", str),
)
_MAX_CPU = 1 << 16


def initial(config: Jobs) -> tuple[Limits, float | None]:
    """What a job gets if it asks for nothing. A maximum binds it too, or it would be no maximum."""
    limits = Limits(denied_devices=config.deny_devices or None)
    for field, key, _ in _CONFIGURED:
        default = getattr(config.defaults, key)
        setattr(limits, field, getattr(config.maxima, key) if default is None and key != "swap" else default)
    seconds = min(config.defaults.time, config.maxima.time)
    return limits, None if seconds == UNLIMITED else seconds


def amend(
    limits: Limits, seconds: float | None, request: LimitsRequest, maxima: JobLimits
) -> tuple[Limits, float | None]:
    given = {field: getattr(request, field, None) for field in CONTROLLER_OF}
    asked = {field: value for field, value in given.items() if value is not None}
    limits = msgspec.structs.replace(limits, **asked)
    for field, key, show in _CONFIGURED:
        most = getattr(maxima, key)
        if field in asked and most is not None and asked[field] > most:
            raise refusal("LimitExceeded", f"{key} {show(asked[field])} is more than jobs.maxima.{key}, {show(most)}")
    if limits.memory_bytes == 0 or request.time_seconds == 0:
        raise refusal("InvalidRequest", "a limit of 0 would end the job at once; leave it out for no limit")
    if limits.memory_bytes is None and request.swap_bytes is not None:
        raise refusal("InvalidRequest", "swap comes on top of a memory limit, so give --memory too")
    limits.swap_bytes = None if limits.memory_bytes is None else limits.swap_bytes or 0
    if request.unlimited_time or request.time_seconds is not None:
        seconds = request.time_seconds
        if (seconds or UNLIMITED) > maxima.time:
            shown = format_duration(seconds or UNLIMITED), format_duration(maxima.time)
            raise refusal("LimitExceeded", "time {} is more than jobs.maxima.time, {}".format(*shown))
    return limits, seconds


def require_enforceable(limits: Limits, support: Support) -> None:
    for field, controller in CONTROLLER_OF.items():
        if getattr(limits, field) is not None and controller not in support.controllers:
            raise refusal("NotEnforceable", f"cannot enforce a {controller} limit: {support.missing[controller]}")
    # v2 would accept CPUs that its parent lacks, and then ignore the limit.
    if limits.cpuset and not parse_cpus(limits.cpuset) <= parse_cpus(support.cpuset or limits.cpuset):
        raise refusal("NotEnforceable", f"cpuset {limits.cpuset}: jobs can use only the CPUs {support.cpuset}")
    try:
        identify(limits.denied_devices or ())
    except OSError as error:
        raise refusal("NotEnforceable", f"cannot deny access to a device: {error.strerror}") from None


def why_no_job_can_run(config: Jobs, support: Support) -> str | None:
    limits, seconds = initial(config)
    try:
        require_enforceable(amend(limits, seconds, LimitsRequest(), config.maxima)[0], support)
        require_settable(config.rlimits)
    except CallError as error:
        return f"no job could run with the defaults, maxima, rlimits and devices in [jobs]: {error}"
    return None


def parse_cpus(text: str) -> set[int]:
    cpus: set[int] = set()
    for span in text.split(","):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", span)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CPU:
            raise refusal("InvalidRequest", f"{text!r} is not a list of CPUs: write 0-3 or 0,2,4-7")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return cpus
