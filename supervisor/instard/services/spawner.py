"""Makes the job of an instance or a proxy, and starts it."""

import contextlib
import os
import time

from instar.messages import Job, Limits, Usage
from instar.text import to_wire
from instard.errors import LoadError, cause
from instard.jobs import salvage
from instard.jobs.changes import Jobs
from instard.model.amounts import describe
from instard.model.events import Refuse
from instard.model.job import Record, Spec
from instard.model.plan import limits_of
from instard.model.service import A_GPU, Proxy, Service, Slot, Target
from instard.model.slot_events import Lacks, Spawned
from instard.rpc.access import user_name
from instard.scheduler.loop import Scheduler
from instard.services.plan import uid_of
from instard.services.ports import Ports
from instard.services.proxy_files import ProxyFiles
from instard.services.sockets import AbsentAddress, Sockets
from instard.store import Store, StoreError


def spec_of(name: str, index: int, target: Target, port: int | None) -> Spec:
    settings = target.settings
    env = {**settings.env, "INSTAR_SERVICE": name, "INSTAR_SERVICE_INDEX": str(index)}
    spec = Spec(env, settings.umask, settings.nice, log_bytes=settings.log_size)
    spec.listen, spec.notify = [] if settings.proxy else settings.listen, settings.notifies
    if port:
        spec.env = {name: _fill(value, port) for name, value in env.items()} | {"PORT": str(port)}
    if settings.is_probed:
        spec.probe = "unix" if settings.listen[0].startswith("/") else "tcp"
    return spec


def _fill(text: str, port: int | None) -> str:
    return text.replace("{port}", str(port)) if port else text


def pin(command: list[str], target: Target, port: int | None) -> list[str]:
    """A program inside `cwd` comes from the deployed release too, wherever the link points by now."""
    command = [_fill(word, port) for word in command]
    link, program = f"{target.settings.cwd}/", command[0]
    return [f"{target.cwd}/{program.removeprefix(link)}", *command[1:]] if program.startswith(link) else command


class Spawner:
    def __init__(self, store: Store, jobs: Jobs, scheduler: Scheduler, sockets: Sockets, files: ProxyFiles) -> None:
        self._store = store
        self._jobs = jobs
        self._scheduler = scheduler
        self.reservations = scheduler.queue.reservations
        self._sockets = sockets
        self._files = files
        self._ports = Ports()

    def is_paused(self) -> bool:
        return self._scheduler.queue.paused is not None

    def awaits_salvage(self) -> bool:
        return bool(salvage.wanted(self._store))

    def spawn(self, service: Service, slot: Slot, target: Target) -> Spawned | Lacks:
        """Whatever keeps it from starting becomes the failure of its job.

        But where no verdict hangs on it, it waits for an address or a GPU, and gets no job yet.
        """
        settings = target.settings
        uid, problem, lacks, port = os.geteuid(), None, None, None
        try:
            uid = uid_of(settings)
            self._sockets.open(settings)
            if service.had_proxy and not settings.proxy and not service.has_processes:
                self._sockets.make_blocking(settings)
                service.had_proxy = False
            port = self._choose_port(service) if settings.proxy else None
        except AbsentAddress as error:
            lacks = str(error)
        except (ValueError, LoadError) as error:
            problem = str(error)
        except OSError as error:
            problem = f"cannot find it a port: {cause(error)}"
        gpus = self.reservations.available(service, slot)[: settings.gpus] if settings.gpus else []
        if len(gpus) < settings.gpus:
            service.waits_for = service.waits_for or A_GPU
            lacks = _too_few_gpus(service, slot, target, len(gpus))
        if lacks and not slot.deploy and not problem:
            return Lacks(lacks)
        record = Record(self._job(service.name, slot.index, target, uid, port))
        self._jobs.add(record, spec_of(service.name, slot.index, target, port))
        if problem := problem or lacks:
            self._jobs.apply(record, Refuse(problem))
        else:
            self._scheduler.start(record, gpus)
        return Spawned(record.job.id, port)

    def _choose_port(self, unsaved: Service) -> int:
        services = [unsaved, *self._store.services.peek_proxied()]
        return self._ports.choose({slot.port for service in services for slot in service.slots if slot.port})

    def spawn_proxy(self, service: Service, proxy: Proxy, target: Target) -> Spawned | Lacks:
        id, uid, command, problem = str(self._store.jobs.next_number()), os.geteuid(), ["haproxy"], None
        try:
            self._sockets.open(target.settings)
            command = self._files.prepare(proxy.shape, id)
        except AbsentAddress as error:
            return Lacks(str(error))
        except (ValueError, LoadError) as error:
            problem = str(error)
        except OSError as error:
            problem = f"cannot write its config to {self._files.folder}: {cause(error)}"
        name, command = f"{service.name}:proxy", list(map(to_wire, command))
        job = Job(id, name, user_name(uid), uid, "queued", command, {}, time.time(), Limits(), Usage())
        job.cwd, job.service = to_wire(self._files.folder), service.name
        record, service.had_proxy = Record(job), True
        self._jobs.add(record, Spec({}, 0o022, log_bytes=target.settings.log_size, listen=proxy.shape.listen))
        if problem:
            self._jobs.apply(record, Refuse(problem))
        else:
            self._scheduler.start(record, [])
        return Spawned(id)

    def tidy(self) -> None:
        """After a service that uses a proxy has been saved."""
        services = self._store.services.peek_proxied()
        self._store.bookings.note_proxies(are_used=bool(services))
        self._ports.keep_only([slot.port for each in services for slot in each.slots if slot.port and not slot.address])
        self._store.after_commit(self._drop_unused_files)

    def _drop_unused_files(self) -> None:
        with contextlib.suppress(StoreError):
            services = self._store.services.peek_proxied()
            self._files.keep_only({proxy.job for service in services for proxy in service.proxies if proxy.job})

    def _job(self, name: str, index: int, target: Target, uid: int, port: int | None) -> Job:
        settings = target.settings
        return Job(
            id=str(self._store.jobs.next_number()),
            name=f"{name}:{index}",
            user=user_name(uid),
            uid=uid,
            state="queued",
            command=pin(settings.command, target, port),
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
