"""Notices a server that never uses the sockets that it was given. It only looks, and makes no connection."""

import contextlib
import logging
import os
import select
from collections.abc import Iterator

import trio

from instar.messages import ServiceEvent
from instard.model.service import Service, Slot
from instard.runner.groups import Groups
from instard.services import listeners
from instard.services.sockets import Sockets
from instard.store import Store, StoreError

log = logging.getLogger(__name__)

FIX = 'set proxy = "http" or "tcp", and have it listen on $PORT or {port}'
_STARTING_SECONDS = 0.25
_SETTLED_SECONDS = 2.0
_LOOKS_AT_OWN_PORTS = 5  # Once it has settled. Later, only waiting connections prompt a look.


class UnusedSockets:
    def __init__(self, store: Store, sockets: Sockets, groups: Groups) -> None:
        self._store = store
        self._sockets = sockets
        self._groups = groups
        self._cleared: dict[str, str] = {}  # For each service, a job that has been seen to accept.

    def suspects(self, service: Service) -> Iterator[str]:
        """All instances of a release are alike, so one stands for them."""
        for slot in service.slots:
            if slot.job and slot.job != self._cleared.get(service.name) and _is_suspect(slot):
                yield slot.job

    def _slot(self, name: str, job: str) -> Slot | None:
        service = self._store.services.peek(name)
        return (
            next((slot for slot in service.slots if slot.job == job and _is_suspect(slot)), None) if service else None
        )

    async def follow(self, name: str, job: str) -> None:
        looks, was_waited_for = 0, False
        while slot := self._slot(name, job):
            await trio.sleep(_SETTLED_SECONDS if slot.settled else _STARTING_SECONDS)
            await trio.lowlevel.checkpoint_if_cancelled()
            fds = [self._sockets.fds[address] for address in slot.listen if address in self._sockets.fds]
            is_waited_for = slot.settled and _have_callers(fds)
            looks += slot.settled
            if looks <= _LOOKS_AT_OWN_PORTS or is_waited_for or slot.warning:
                with contextlib.suppress(OSError, RuntimeError, StoreError):
                    if await self._look(name, job, slot, fds, is_stuck=is_waited_for and was_waited_for):
                        self._cleared[name] = job
                        return
            was_waited_for = is_waited_for

    async def _look(self, name: str, job: str, slot: Slot, fds: list[int], *, is_stuck: bool) -> bool:
        """Returns whether it is known to use them."""
        record = self._store.jobs.get(job)
        if record is None or record.suspension or record.is_ending:
            return False
        is_touched = not all(map(os.get_blocking, fds))  # As nearly every server that accepts on one makes it.
        ports = {int(address.rpartition(":")[2]) for address in slot.listen if not address.startswith("/")}
        given = {int((record.run.probe or "").rpartition(":")[2])} if (record.run.probe or "/")[0] != "/" else set()
        own: list[int] = []
        accepts = False
        if is_stuck or not is_touched:
            pids = self._groups.pids(record)
            own, accepts = await trio.to_thread.run_sync(
                _sockets_of, pids, ports | given, is_stuck, abandon_on_cancel=True, limiter=listeners.LIMITER
            )
            await trio.lowlevel.checkpoint_if_cancelled()
        warning = None
        if own and not accepts and (is_stuck or not is_touched):
            warning = f"it listens on port {own[0]} itself, and seems never to use {slot.listen[0]}; {FIX}"
        elif is_stuck and not accepts and not is_touched and ports:
            warning = f"connections wait on {slot.listen[0]}, and it accepts none; if it cannot take a socket, {FIX}"
        self._record(name, job, warning)
        return accepts

    def _record(self, name: str, job: str, warning: str | None) -> None:
        slot, table = self._slot(name, job), self._store.services
        if slot is None or slot.warning == warning or (service := table.get(name)) is None:
            return
        next(slot for slot in service.slots if slot.job == job).warning = warning
        with self._store.transaction():
            table.save(service)
            if warning:
                self._store.events.append(ServiceEvent(name, "warning", warning))
        if warning:
            log.warning("service %s: %s", name, warning)


def _is_suspect(slot: Slot) -> bool:
    return slot.index == 0 and bool(slot.listen) and not slot.port and slot.is_up and not slot.retiring


def _have_callers(fds: list[int]) -> bool:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(0))


def _sockets_of(pids: list[int], given: set[int], connected_too: bool) -> tuple[list[int], bool]:
    """The other ports that they listen on, and whether they have accepted a connection on a given one."""
    inodes = listeners.holdings(pids).inodes
    held = [each for each in listeners.tcp_sockets(connected_too=connected_too) if each.inode in inodes]
    own = sorted({each.port for each in held if each.listens} - given)
    return own, any(each.port in given and not each.listens for each in held)
