"""What would keep the job of a schedule from running, which may otherwise show only at three in the morning."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator

from instar.errors import CallError
from instar.messages import Finding, Job
from instard.backend import Support
from instard.config.model import Jobs
from instard.gpus.pool import GpuPool
from instard.keeper.child import DEFAULT_PATH
from instard.runner.limits import require_enforceable
from instard.runner.rlimits import require_settable
from instard.schedules.plan import Planned


def findings(
    schedules: Iterable[Planned], config: Jobs, support: Support, gpus: GpuPool, why_never: Callable[[Job], str | None]
) -> Iterator[Finding]:
    """A program that is missing is only a warning, as it may be installed before the slot."""
    for planned in schedules:
        job, spec, problem = planned.job(config)
        try:
            require_enforceable(job.limits, support)
            gpus.require_enforceable(job.gpus, support)
            require_settable(job.rlimits)
        except CallError as error:
            problem = str(error)
        if why := why_never(job):
            problem = f"it {why}"
        if job.cwd and not os.path.isdir(job.cwd):
            problem = f"its cwd, {job.cwd}, is not a directory"
        program = os.path.join(job.cwd or "/", job.command[0]) if "/" in job.command[0] else job.command[0]
        if problem:
            yield Finding("schedule", "error", f"schedule {planned.name}: {problem}")
        elif not shutil.which(program, path=spec.env.get("PATH", DEFAULT_PATH).replace("\0", "")):
            hint = "; give each word of the command as a string of its own" if " " in program else ""
            yield Finding("schedule", "warning", f"schedule {planned.name}: there is no program {program!r}{hint}")
