"""The processes of a run, through whichever backend it started in."""

import contextlib
import os
import signal
import time

from instar._units import format_size
from instar.messages import Limits, Usage
from instard import linux
from instard.backend import Group
from instard.cgroups import capacity
from instard.cgroups.files import signal_all
from instard.cgroups.site import V2, site_of
from instard.cgroups.trees import Trees
from instard.errors import refusal
from instard.model import ids, outcome
from instard.model.events import Seen
from instard.model.job import Record
from instard.runner import clock
from instard.runner.limits import require_enforceable
from instard.store import Store

_ABANDON_LOOKS = 20


class Groups:
    def __init__(self, trees: Trees, store: Store) -> None:
        self.trees = trees
        self._store = store

    def of(self, record: Record) -> Group:
        leader = record.leader if record.run.boot == clock.boot() else None
        return self.trees.group(record.run.tree or "", ids.cgroup_of(record), leader)

    def _with_steps(self, record: Record) -> list[Group]:
        """Without cgroups, a job's group does not contain its steps'."""
        steps = [] if record.job.cgroup else self._store.jobs.steps(record)
        return [self.of(each) for each in (record, *steps)]

    def pids(self, record: Record) -> list[int]:
        return sorted({pid for group in self._with_steps(record) for pid in group.pids()})

    def look(self, record: Record) -> Seen:
        group = self.of(record)
        job = self._store.jobs.get(record.job.parent or "") if record.kind == "step" else None
        if not group.is_empty():
            return Seen(False, group.pids(), job_is_suspended=bool(job and job.suspension))
        if not record.run.output_is_stored:
            return Seen(True)
        usage = group.usage()
        job_oom_kills = self.of(job).usage().oom_kills if job else None
        shortage = _shortage(record, usage) if usage.oom_kills or job_oom_kills else None
        return Seen(True, [], usage, shortage, job_oom_kills)

    def freeze(self, record: Record) -> bool:
        are_frozen = [group.freeze() for group in self._with_steps(record)]  # Each is asked, also after a "no".
        return all(are_frozen)

    def thaw(self, record: Record) -> None:
        for group in self._with_steps(record):
            group.thaw()

    def signal(self, record: Record, signum: int, *, everyone: bool = False) -> None:
        if everyone:
            signal_all((pid for pid in self.pids(record) if pid != record.job.pid), signum)
        if record.leader and record.run.boot == clock.boot():
            linux.signal_process(record.leader.pid, record.run.ticks, signum)

    def signal_quietly(self, record: Record, signum: int) -> None:
        with contextlib.suppress(PermissionError):  # It has changed to another user.
            self.signal(record, signum)

    def warn(self, record: Record, signum: int) -> None:
        targets = self._store.jobs.steps(record) if record.job.warn_to == "steps" else [record]
        for target in targets:
            with contextlib.suppress(OSError):  # It has changed to another user, or its cgroup has just gone.
                self.signal(target, signum, everyone=record.job.warn_to != "main")

    def terminate(self, record: Record) -> None:
        """Its steps are left out. They are stopped by themselves, and must not get SIGTERM twice."""
        stop = record.stop
        assert stop
        of_steps = {pid for step in self._store.jobs.steps(record) for pid in self.of(step).pids()}
        others = [pid for pid in self.of(record).pids() if pid not in of_steps and pid != record.job.pid]
        hang_up = [signal.SIGHUP] if stop.hangs_up else []
        for signum in (stop.signal, *hang_up, signal.SIGCONT):
            self.signal_quietly(record, signum)  # The main process is first, or it might replace the workers we end.
            if stop.children_too or signum == signal.SIGCONT:
                signal_all(others, signum)
        self.of(record).thaw()

    def kill(self, record: Record) -> None:
        if record.run.exit is None:  # The main process may have left its group.
            self.signal_quietly(record, signal.SIGKILL)
        self.of(record).kill()

    def abandon(self, record: Record) -> None:
        """For a job whose record was given up. Its cgroup stays if it does not fall empty at once."""
        with contextlib.suppress(Exception):  # A plugin's backend may raise anything.
            group = self.of(record)
            group.kill()
            for _ in range(_ABANDON_LOOKS):
                if group.is_empty():
                    break
                time.sleep(0.005)
            group.remove()

    def limit(self, record: Record, wanted: Limits) -> None:
        """The kernel may refuse, so this comes before the commit. It is undone if the transaction fails."""
        require_enforceable(wanted, self.trees.support_of(record.run.tree or ""))
        group, id, before = self.of(record), record.job.id, record.job.limits

        def restore() -> None:
            with contextlib.suppress(OSError):
                group.update(before)

        self._store.on_rollback(restore)
        try:
            used = 0 if wanted.memory_bytes is None else group.usage().memory_bytes or 0
            if used > (wanted.memory_bytes or 0):
                raise refusal("WrongState", f"job {id} uses {format_size(used)}, so that limit would kill it", id=id)
            group.update(wanted)
        except OSError as error:
            raise refusal("NotEnforceable", f"cannot update job {id}: {error.strerror}") from None


def _shortage(record: Record, usage: Usage) -> str:
    """The kernel counts a kill in the victim's cgroup, whichever limit was the cause."""
    job = record.job
    limit, peak = job.limits.memory_bytes, outcome.final_usage(usage, record).peak_memory_bytes
    if limit and (peak is None or capacity.has_reached(peak, limit)):
        return f"at its limit of {format_size(limit)}"
    if job.cgroup and (record.run.tree or "").startswith(f"{V2}:"):
        around = {V2: job.cgroup.rpartition("/job-")[0]}
    else:  # A job's v1 path is the freezer's, which says nothing about memory.
        around = site_of(os.getpid(), "", []).cgroups
    enclosing = capacity.exhausted_memory_limit(around)
    if record.kind == "step":  # Its record does not tell whether its job has a limit.
        return "when its job, or the cgroup that instar runs in, ran short" if enclosing else "when its job ran short"
    if enclosing:
        return f"when the cgroup that instar runs in reached its limit of {format_size(enclosing)}"
    return "when the host ran short"
