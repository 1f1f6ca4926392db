"""The table that moves one slot of a service: its instance starts, settles, ends, and backs off or is done."""

import math
from enum import StrEnum

import msgspec

from instar._outcome import exit_status
from instar._units import format_duration
from instar.messages import Job
from instard.config.services import Probe
from instard.config.services import Service as Settings
from instard.model.clock import soonest
from instard.model.effects import Effect, Say, Tell
from instard.model.events import AskStop
from instard.model.job import Record
from instard.model.plan import limits_of
from instard.model.service import Service, Slot, Target
from instard.model.slot_events import (
    CountRestart,
    Ended,
    Lacks,
    LimitRefused,
    Probed,
    QuoteOutput,
    Relimit,
    Runs,
    Spawned,
    Surroundings,
    Unwanted,
)
from instard.model.stopping import would_hasten
from instard.model.table import Cell, Row, Table


class Review:
    """One look at a service, with the effects that it has come to."""

    def __init__(self, service: Service, now: float, surroundings: Surroundings) -> None:
        self.service = service
        self.now = now
        self.surroundings = surroundings
        self.effects: list[Effect] = []
        self.wake: float | None = None

    def has_time_to_drain(self, withdrawn: float | None, drain: float) -> bool:
        if withdrawn is None:
            return True
        halt_grace = self.surroundings.halt_grace
        deadline = withdrawn + min(drain, math.inf if halt_grace is None else halt_grace)
        if self.now < deadline:
            self.wake_by(deadline)
        return self.now < deadline

    def wake_by(self, when: float) -> None:
        self.wake = soonest((self.wake, when))

    def fire(self, slot: Slot, target: Target | None, event: object) -> bool:
        transition = SlotTransition(self, slot, target)
        return TABLE.fire(transition, event, transition)


class SlotTransition:
    def __init__(self, review: Review, slot: Slot, target: Target | None) -> None:
        self.review = review
        self.service = review.service
        self.slot = slot
        self.target = target
        self.is_gone = False

    @property
    def settings(self) -> Settings:
        assert self.target
        return self.target.settings

    @property
    def decides_deploy(self) -> bool:
        return self.slot.deploy is not None and self.slot.deploy == self.service.deploy

    def do(self, effect: Effect) -> None:
        self.review.effects.append(effect)


class Phase(StrEnum):
    WAITING = "waiting"  # It waits for its turn, an address or a GPU.
    STARTING = "starting"
    SETTLED = "settled"
    BACKOFF = "backoff"
    DONE = "done"  # It has ended for good.
    RETIRING = "retiring"
    GONE = "gone"


def phase_of(transition: SlotTransition) -> Phase:
    slot = transition.slot
    if transition.is_gone:
        return Phase.GONE
    if slot.retiring:
        return Phase.RETIRING
    if slot.job:
        return Phase.SETTLED if slot.settled else Phase.STARTING
    if slot.status is not None:
        return Phase.DONE
    return Phase.BACKOFF if slot.last else Phase.WAITING


def ready_deadline(record: Record, settings: Settings) -> float:
    return (record.run.started or 0) + record.job.suspended_seconds + settings.ready_timeout


def probe_for(slot: Slot, target: Target | None) -> Probe | None:
    if target is None or not slot.is_up or slot.retiring:
        return None
    return target.settings.health_probe if slot.settled else target.settings.ready_probe


def _way_to_stop(settings: Settings) -> tuple[int, float, bool]:
    return settings.stop_signal, settings.grace, settings.stop_children


def _spawned(transition: SlotTransition, event: Spawned) -> None:
    slot, settings = transition.slot, transition.settings
    slot.job, slot.lacks = event.job, None
    if slot.last:
        slot.restarts += 1
        transition.do(CountRestart())
    slot.listen, slot.stop, slot.port = settings.listen, _way_to_stop(settings), event.port
    slot.settled, slot.problem, slot.probe_said = False, None, ""


def _lacks(transition: SlotTransition, event: Lacks) -> None:
    slot = transition.slot
    if slot.lacks != event.what:
        transition.do(Say("warning", f"instance {transition.service.name}:{slot.index} waits: {event.what}", "waiting"))
    slot.lacks = event.what
    transition.review.wake_by(transition.review.now + 1)  # Nothing announces a new address.


def _retire(transition: SlotTransition, event: Unwanted) -> None:
    service, slot = transition.service, transition.slot
    if event.record is None or event.record.is_finished:
        service.slots.remove(slot)
        transition.is_gone = True
        return
    slot.retiring = True
    if _is_draining(transition, event.record):
        return
    halt_grace = transition.review.surroundings.halt_grace
    if halt_grace is not None:
        _stop(transition, event.record, "cancelled", "stopped by a shutdown", halt_grace)
    else:
        _stop(transition, event.record, "cancelled", _why_unwanted(service, slot))


def _is_draining(transition: SlotTransition, record: Record) -> bool:
    """Its time counts from when the proxies have withdrawn it, so an absent daemon cannot use that up."""
    slot, review = transition.slot, transition.review
    proxies = [review.surroundings.jobs.get(proxy.job) for proxy in transition.service.proxies if proxy.job]
    is_reachable = slot.address and any(proxy and not proxy.is_finished for proxy in proxies)
    if not is_reachable or slot.is_drained or record.is_ending or record.suspension:
        return False
    if review.has_time_to_drain(slot.withdrawn, slot.drain):
        return True
    message = f"instance {record.job.name} still has open requests after its drain of {format_duration(slot.drain)}"
    transition.do(Say("warning", message, "drain_expired"))
    return False


def _why_unwanted(service: Service, slot: Slot) -> str:
    if service.live and service.live.stopped_by and service.live.release == slot.release:
        return f"stopped by {service.live.stopped_by}"
    if slot.deploy:
        return "stopped by a rollback"
    if service.newest is None:
        return "removed from the config"
    return "scaled down" if service.newest.release == slot.release else "replaced"


def _stop(transition: SlotTransition, record: Record, state: str, reason: str, most_grace: float = math.inf) -> None:
    signum, grace, children_too = transition.slot.stop
    if would_hasten(record, most_grace):
        transition.do(Tell(record.job.id, AskStop(state, reason, min(grace, most_grace), signum, children_too)))


def _follow(transition: SlotTransition, record: Record) -> bool:
    """Bring the slot up to date with its job. Returns whether the job can be judged now."""
    slot = transition.slot
    assert transition.target
    slot.is_up = record.job.state in ("running", "suspended") and not record.run.exit
    slot.stop = _way_to_stop(transition.settings)
    if slot.port:
        slot.drain, slot.is_suspended = transition.settings.drain_seconds, record.suspension is not None
    if record.is_ending or not record.run.launched:
        return False
    limits = msgspec.structs.replace(limits_of(transition.settings), denied_devices=record.job.limits.denied_devices)
    if slot.is_up and limits != record.job.limits:
        transition.do(Relimit(slot, transition.target, limits))
    return record.suspension is None


def _await_ready(transition: SlotTransition, event: Runs) -> None:
    slot, settings, review, record = transition.slot, transition.settings, transition.review, event.record
    if not _follow(transition, record):
        return
    is_probed = slot.is_up and settings.ready_probe is not None
    if slot.is_up and not is_probed:
        slot.ready_since = None
        if settings.ready == "up":
            slot.ready_since = record.run.started
        elif settings.ready == "notify":
            slot.ready_since = review.surroundings.notified.get(record.job.id)
        if slot.ready_since is not None:
            settled_at = slot.ready_since + settings.settle + record.job.suspended_seconds
            slot.settled = review.now >= settled_at
            if not slot.settled:
                review.wake_by(settled_at)
            return
    if slot.is_late or (not is_probed and review.now >= ready_deadline(record, settings)):
        sign = slot.problem or ("it never sent READY=1" if settings.notifies else f"it is still {record.job.state}")
        _give_up(transition, record, f"was not ready within {format_duration(settings.ready_timeout)}: {sign}")
    elif not is_probed:
        review.wake_by(ready_deadline(record, settings))


def _check_health(transition: SlotTransition, event: Runs) -> None:
    slot, health = transition.slot, transition.settings.health_probe
    if _follow(transition, event.record) and health and slot.strikes >= health.failures:
        _give_up(transition, event.record, f"failed {slot.strikes} health checks: {slot.problem}")


def _give_up(transition: SlotTransition, record: Record, why: str) -> None:
    slot = transition.slot
    if transition.decides_deploy:  # The first line may leave the node in a notification, so it quotes no output.
        _fail_deploy(transition, record.job, f"{why}\n{slot.probe_said.lstrip()}".rstrip())
    _relapse(transition, transition.review.now, f"instance {record.job.name} (job {record.job.id}) {why}")
    transition.do(Say("warning", f"instance {record.job.name} {why}{slot.probe_said}", "unhealthy"))
    slot.is_up = False
    _stop(transition, record, "failed", why)


def _relapse(transition: SlotTransition, when: float, why: str) -> None:
    live = transition.service.live
    if live is None or live.release != transition.slot.release or transition.decides_deploy:
        return
    if live.watched_until is not None and when < live.watched_until:
        live.relapse = live.relapse or why


def _fail_deploy(transition: SlotTransition, job: Job, why: str) -> None:
    if transition.service.failure is None:
        transition.service.failure = f"instance {job.name} (job {job.id}) {why}"
        transition.do(QuoteOutput(job.id))


def _limit_refused(transition: SlotTransition, event: LimitRefused) -> None:
    service, slot = transition.service, transition.slot
    name = f"{service.name}:{slot.index}"
    if transition.target is service.next:
        service.failure = service.failure or f"instance {name}: {event.problem}"
    elif slot.problem != event.problem:
        transition.do(Say("error", f"instance {name} keeps its old limits: {event.problem}"))
    slot.problem = event.problem


def _note_probe(slot: Slot, problem: str | None) -> None:
    summary, _, said = (problem or "").partition("\n")
    slot.problem = summary or None
    slot.probe_said = f" ({said})" if said else ""


def _probed_for_ready(transition: SlotTransition, event: Probed) -> None:
    slot, now = transition.slot, transition.review.now
    _note_probe(slot, event.problem)
    slot.address = event.address
    if event.problem:
        slot.ready_since, slot.is_late = None, now >= ready_deadline(event.record, transition.settings)
    else:
        slot.ready_since = slot.ready_since or now
        slot.settled = now >= slot.ready_since + transition.settings.settle


def _probed_for_health(transition: SlotTransition, event: Probed) -> None:
    slot = transition.slot
    _note_probe(slot, event.problem)
    slot.is_displaced = event.is_displaced
    slot.address = event.address or slot.address
    slot.strikes = slot.strikes + 1 if event.problem else 0


def _ended(transition: SlotTransition, event: Ended) -> None:
    slot, settings = transition.slot, transition.settings
    slot.last, slot.job = slot.job, None
    slot.is_up, slot.ready_since, slot.is_late, slot.strikes = False, None, False, 0
    slot.port = slot.address = slot.warning = None
    slot.is_suspended = slot.is_displaced = False
    if event.record is None:
        return
    job, run = event.record.job, event.record.run
    ran = run.exit.mono - run.started if run.exit and run.started and not run.failure else None
    if settings.ready == "exit":
        slot.settled |= job.state == "succeeded"
    elif settings.ready == "up" and not settings.proxy:
        slot.settled |= ran is not None and ran >= settings.settle
    has_lasted = slot.settled and ran is not None and ran >= settings.restart_window
    slot.failures = 1 if has_lasted else slot.failures + 1
    slot.problem = f"job {job.id} {job.state}: {job.reason}"
    if job.state in ("failed", "oom"):
        _relapse(
            transition, run.exit.mono if run.exit else transition.review.now, f"instance {job.name}: {slot.problem}"
        )
    was_revived, slot.revived = slot.revived, False
    is_done = job.state == "succeeded" and slot.settled and settings.restart_policy != "always"
    if transition.decides_deploy and not is_done:
        _fail_deploy(transition, job, _how_it_ended(transition, job, has_run=ran is not None))
        slot.retry_at = transition.review.now + settings.max_backoff
        slot.status = _final_status(transition, job) if was_revived else None
    else:
        _back_off_or_rest(transition, job, was_revived=was_revived)


def _how_it_ended(transition: SlotTransition, job: Job, *, has_run: bool) -> str:
    if not has_run:
        return f"could not start: {job.reason}"
    if transition.settings.ready == "exit":
        return f"ended: {job.reason}"
    return f"ended {'after' if transition.slot.settled else 'before'} it had settled: {job.reason}"


def _back_off_or_rest(transition: SlotTransition, job: Job, *, was_revived: bool) -> None:
    slot, settings = transition.slot, transition.settings
    has_tries = settings.max_restarts is None or slot.failures <= settings.max_restarts
    if was_revived and not slot.settled:
        has_tries = False
    policy = settings.restart_policy
    if has_tries and (policy == "always" or (policy == "on-failure" and job.state != "succeeded")):
        delay = min(settings.backoff * 2 ** min(slot.failures - 1, 40), settings.max_backoff)
        slot.retry_at = transition.review.now + delay
        message = f"instance {job.name}: {slot.problem}; starting it again in {format_duration(delay)}"
        transition.do(Say("warning", message, "restarting"))
    else:
        slot.status = _final_status(transition, job)
        message = f"instance {job.name}: {slot.problem}; it is not started again"
        transition.do(Say("warning", message, "gave_up") if slot.status else Say("info", message, "ended"))


def _final_status(transition: SlotTransition, job: Job) -> int:
    """One that should always run has failed, also if it exited 0."""
    return exit_status(job.state, job.exit_code, job.signal) or int(transition.settings.restart_policy == "always")


_WITHOUT_A_JOB: Row = {
    Spawned: Cell(_spawned, Phase.STARTING),
    Lacks: Cell(_lacks),
    Unwanted: Cell(_retire, Phase.GONE),
}
_WITH_A_JOB: Row = {
    Ended: Cell(_ended, Phase.BACKOFF, Phase.DONE),
    LimitRefused: Cell(_limit_refused),
    Unwanted: Cell(_retire, Phase.RETIRING, Phase.GONE),
}

TABLE = Table(
    phase_of,
    {
        Phase.WAITING: _WITHOUT_A_JOB,
        Phase.STARTING: {
            **_WITH_A_JOB,
            Runs: Cell(_await_ready, Phase.SETTLED),
            Probed: Cell(_probed_for_ready, Phase.SETTLED),
        },
        Phase.SETTLED: {**_WITH_A_JOB, Runs: Cell(_check_health), Probed: Cell(_probed_for_health)},
        Phase.BACKOFF: _WITHOUT_A_JOB,
        Phase.DONE: {Unwanted: Cell(_retire, Phase.GONE)},
        Phase.RETIRING: {Unwanted: Cell(_retire, Phase.GONE)},
        Phase.GONE: {},
    },
)
