"""Makes the job of an instance, and starts it."""

import os
import time

from instar.messages import Job, Usage
from instard.errors import LoadError
from instard.jobs import salvage
from instard.jobs.changes import Jobs
from instard.model.amounts import describe
from instard.model.events import Refuse
from instard.model.job import Record, Spec
from instard.model.plan import limits_of
from instard.model.service import A_GPU, Service, Slot, Target
from instard.model.slot_events import Lacks, Spawned
from instard.rpc.access import user_name
from instard.scheduler.loop import Scheduler
from instard.services.plan import uid_of
from instard.services.sockets import AbsentAddress, Sockets
from instard.store import Store


def spec_of(name: str, index: int, target: Target) -> Spec:
    settings = target.settings
    env = {**settings.env, "INSTAR_SERVICE": name, "INSTAR_SERVICE_INDEX": str(index)}
    spec = Spec(env, settings.umask, settings.nice, log_bytes=settings.log_size)
    spec.listen, spec.notify = settings.listen, settings.notifies
    if settings.is_probed:
        spec.probe = "unix" if settings.listen[0].startswith("/") else "tcp"
    return spec


def pin(command: list[str], target: Target) -> list[str]:
    """A program inside `cwd` comes from the deployed release too, wherever the link points by now."""
    link, program = f"{target.settings.cwd}/", command[0]
    return [f"{target.cwd}/{program.removeprefix(link)}", *command[1:]] if program.startswith(link) else command


class Spawner:
    def __init__(self, store: Store, jobs: Jobs, scheduler: Scheduler, sockets: Sockets) -> None:
        self._store = store
        self._jobs = jobs
        self._scheduler = scheduler
        self.reservations = scheduler.queue.reservations
        self._sockets = sockets

    def is_paused(self) -> bool:
        return self._scheduler.queue.paused is not None

    def awaits_salvage(self) -> bool:
        return bool(salvage.wanted(self._store))

    def spawn(self, service: Service, slot: Slot, target: Target) -> Spawned | Lacks:
        """Whatever keeps it from starting becomes the failure of its job.

        But where no verdict hangs on it, it waits for an address or a GPU, and gets no job yet.
        """
        settings = target.settings
        uid, problem, lacks = os.geteuid(), None, None
        try:
            uid = uid_of(settings)
            self._sockets.open(settings)
        except AbsentAddress as error:
            lacks = str(error)
        except (ValueError, LoadError) as error:
            problem = str(error)
        gpus = self.reservations.available(service, slot)[: settings.gpus] if settings.gpus else []
        if len(gpus) < settings.gpus:
            service.waits_for = service.waits_for or A_GPU
            lacks = _too_few_gpus(service, slot, target, len(gpus))
        if lacks and not slot.deploy and not problem:
            return Lacks(lacks)
        record = Record(self._job(service.name, slot.index, target, uid))
        self._jobs.add(record, spec_of(service.name, slot.index, target))
        if problem := problem or lacks:
            self._jobs.apply(record, Refuse(problem))
        else:
            self._scheduler.start(record, gpus)
        return Spawned(record.job.id)

    def _job(self, name: str, index: int, target: Target, uid: int) -> Job:
        settings = target.settings
        return Job(
            id=str(self._store.jobs.next_number()),
            name=f"{name}:{index}",
            user=user_name(uid),
            uid=uid,
            state="queued",
            command=pin(settings.command, target),
            labels={},
            submitted_at=time.time(),
            limits=limits_of(settings),
            usage=Usage(),
            cwd=target.cwd,
            error="/dev/stdout" if settings.redirect_stderr else None,
            rlimits=settings.rlimits,
            gpus=settings.gpus,
            service=name,
            service_index=index,
        )


def _too_few_gpus(service: Service, slot: Slot, target: Target, free: int) -> str:
    lacks = f"it needs {describe('gpus', target.settings.gpus)}, and {free} {'is' if free == 1 else 'are'} free"
    if target.settings.overlaps and any(other.job and other.release != slot.release for other in service.slots):
        lacks += "; to reuse the old instance's, set overlap = false"
    return lacks
