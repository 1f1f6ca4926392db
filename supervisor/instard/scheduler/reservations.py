"""The GPUs that services reserve, also while no instance runs on them.

How many follows from a service's targets, so there is nothing to release and nothing that a crash can leak.
The store remembers only which ones it had, so that an instance comes back to the same.
"""

import msgspec
from msgspec import Struct

from instard.gpus.pool import GpuPool
from instard.model.plan import Plan
from instard.model.service import Service, Slot, Target
from instard.store import Store

_NO_INDEX = -1


class Reservation(Struct):
    service: Service
    count: int  # More than `devices` while jobs run on the rest.
    devices: list[str]


def _indices(service: Service, target: Target | None) -> set[int]:
    """Those that run, or will."""
    if target is None or not target.settings.gpus:
        return set()
    ended = {slot.index for slot in service.slots if slot.release == target.release and slot.status is not None}
    return set(range(target.wanted)) - ended


def _needed(service: Service, target: Target | None) -> int:
    return len(_indices(service, target)) * target.settings.gpus if target else 0


def _count(service: Service) -> int:
    """Until a verdict, it needs enough for either outcome."""
    live, next = service.live, service.next
    counts = _needed(service, live), _needed(service, next)
    if live and next and live.release != next.release and next.settings.overlaps:
        return sum(counts)
    return max(counts)


def _had(service: Service, booked: dict[str, str], pool: list[str]) -> list[str]:
    """Its devices, with those first that it can least spare."""
    slots = {slot.job: slot for slot in service.slots if slot.job}
    running = {device: slots[booked[device]] for device in pool if booked.get(device) in slots}
    indices = _indices(service, service.live) | _indices(service, service.next)
    idle = [device for device in service.reserved_gpus if device in pool and device not in booked]
    return [
        *(device for device, slot in running.items() if not slot.retiring),
        *sorted(idle, key=lambda device: service.reserved_gpus[device] not in indices),
        *(device for device, slot in running.items() if slot.retiring),
    ]


def allot(services: list[Service], booked: dict[str, str], pool: list[str]) -> dict[str, Reservation]:
    """Each keeps what it had, and then gets what it lacks. `booked` gives the job on each device."""
    reservations, taken = dict[str, Reservation](), set[str]()
    for service in services:
        if count := _count(service):
            devices = [device for device in _had(service, booked, pool) if device not in taken][:count]
            reservations[service.name] = Reservation(service, count, devices)
            taken.update(devices)
    free = [device for device in pool if device not in booked and device not in taken]
    room = len(pool) - len(taken)
    for reservation in reservations.values():
        most = len(reservation.devices) + room
        if reservation.count > most:  # An instance that can never fit keeps nothing from jobs.
            targets = (reservation.service.live, reservation.service.next)
            each = min(target.settings.gpus for target in targets if target and target.settings.gpus)
            reservation.count = max(most - most % each, len(reservation.devices))
        lacking = reservation.count - len(reservation.devices)
        reservation.devices += free[:lacking]
        free, room = free[lacking:], room - lacking
    return reservations


class Reservations:
    def __init__(self, store: Store, pool: GpuPool) -> None:
        self._store = store
        self.pool = pool
        self.plan: Plan | None = None  # A reconfigure's, until its deploy has begun.

    def _devices(self) -> list[str]:
        return self.pool.free(set())

    def _reservations(self, unsaved: Service | None = None) -> dict[str, Reservation]:
        if not self.pool:
            return {}
        services = {service.name: service for service in self._store.services.peek_gpu_users()}
        if unsaved:
            services[unsaved.name] = unsaved
        if self.plan:
            for name in self.plan.names:
                service = services.get(name) or self._store.services.peek(name) or Service(name, "")
                if not service.deploy:
                    services[name] = msgspec.structs.replace(service, next=self.plan.target(name, service.live, 0))
        return allot([services[name] for name in sorted(services)], self._store.bookings.gpu_users(), self._devices())

    def counts(self) -> dict[str, int]:
        return {name: reservation.count for name, reservation in self._reservations().items() if reservation.count}

    def holders(self) -> dict[str, str]:
        """The service that has reserved each device."""
        return {device: name for name, reservation in self._reservations().items() for device in reservation.devices}

    def free_for_jobs(self) -> list[str]:
        return self.pool.free(set(self.holders()) | set(self._store.bookings.gpu_users()))

    def available(self, service: Service, slot: Slot) -> list[str]:
        """The devices that the slot may start on, the best first."""
        reservations, booked = self._reservations(service), self._store.bookings.gpu_users()
        reserved = {device for reservation in reservations.values() for device in reservation.devices}
        own = reservations.pop(service.name).devices if service.name in reservations else []
        siblings = {
            other.index
            for other in service.slots
            if other is not slot and other.release == slot.release and not other.job and other.status is None
        }
        own = [device for device in own if service.reserved_gpus.get(device) not in siblings]
        own.sort(key=lambda device: service.reserved_gpus.get(device) != slot.index)
        devices = own + self.pool.free(reserved)
        for reservation in reservations.values():
            # One deploy may move a GPU between services: a rollback stops the taker, and so returns it.
            other = reservation.service
            if slot.deploy and other.deploy == slot.deploy and other.next and not other.next.settings.overlaps:
                devices += reservation.devices[_needed(other, other.next) :]
        return [device for device in devices if device not in booked]

    def remember(self, service: Service) -> None:
        reservation = self._reservations(service).get(service.name) if _count(service) else None
        if reservation is None:
            service.reserved_gpus = {}
            return
        users, indices = self._store.bookings.gpu_users(), {slot.job: slot.index for slot in service.slots if slot.job}
        service.reserved_gpus = {
            device: indices[users[device]] if device in users else service.reserved_gpus.get(device, _NO_INDEX)
            for device in reservation.devices
        }
