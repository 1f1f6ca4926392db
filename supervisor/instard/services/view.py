"""A service as clients see it."""

import time

from instar import messages as m
from instar._units import format_duration
from instard.model.plan import differences
from instard.model.service import Service, Slot, Target
from instard.services.env_files import EnvFiles
from instard.store.jobs import JobTable

_WORST_FIRST = ("failed", "backoff", "suspended", "waiting", "starting", "stopping", "running", "exited")


def ready_instances(service: Service) -> int:
    return len({slot.index for slot in service.slots if slot.is_ready})


class View:
    def __init__(self, jobs: JobTable, env_files: EnvFiles) -> None:
        self._jobs = jobs
        self._env_files = env_files

    def describe(self, service: Service) -> m.Service:
        shown, live = _describe(service, self._jobs), service.live
        shown.warnings = sorted({slot.warning for slot in service.slots if slot.warning and not slot.retiring})
        for path in self._env_files.changed(service.name):
            shown.warnings.append(f"{path} has changed since the deploy; `instar reconfigure` applies it")
        if live and live.configured:
            keys = ", ".join(differences(live.settings, live.configured))
            shown.warnings.append(
                f"a rollback has set {keys} back; the next `restart` or edit applies the config again"
            )
        return shown


def _describe(service: Service, jobs: JobTable) -> m.Service:
    slots = sorted(service.slots, key=lambda slot: (slot.index, slot.release))
    instances, target = [_instance(service, slot, jobs) for slot in slots], service.live or service.next
    # One that is on its way out says nothing about the service while others stay.
    staying = [instance for slot, instance in zip(slots, instances, strict=True) if not slot.retiring]
    worst = min(staying or instances, key=lambda instance: _WORST_FIRST.index(instance.state), default=None)
    if worst:
        state, reason = worst.state, worst.reason
    else:
        state, reason = "waiting" if target and target.wanted else "stopped", None
    proxy = next((each for each in service.proxies if not each.retiring), None)
    if proxy and not proxy.is_up and state == "running":
        state, reason = "backoff" if proxy.problem else "starting", proxy.problem or "its proxy is starting"
    if service.deploy:
        state = "deploying"
        if service.trial and service.awaits_canary and service.next and service.next.settings.canary:
            left = max(service.trial.began + service.next.settings.canary.time - time.monotonic(), 0)
            reason = f"its canary runs for another {format_duration(left)}"
    elif target and not target.wanted:
        reason = f"stopped by {target.stopped_by}" if target.stopped_by else "scaled to 0"
    wanted, cwd, listen = (target.wanted, target.cwd, target.settings.listen) if target else (0, None, [])
    shown = m.Service(service.name, state, wanted, ready_instances(service), instances, listen, cwd, reason)
    shown.release = service.live.release if service.live else None
    shown.proxy, shown.proxy_id = target.settings.proxy if target else None, proxy.job if proxy else None
    if service.deploy and (next_target := service.next):
        ready = {slot.index for slot in slots if slot.release == next_target.release and slot.is_ready}
        shown.deploy = m.DeployProgress(next_target.release, min(len(ready), next_target.wanted), next_target.wanted)
    return shown


def _instance(service: Service, slot: Slot, jobs: JobTable) -> m.Instance:
    record, reason = jobs.get(slot.job) if slot.job else None, slot.problem
    if record and record.job.state == "suspended":
        state, reason = "suspended", record.job.reason
    elif record and record.is_ending:
        state, reason = "stopping", record.job.reason
    elif record and slot.retiring and slot.port:
        state, reason = "stopping", "finishes its open requests"
    elif record:
        state = "running" if slot.settled else "starting"
    elif slot.status is not None:
        state = "failed" if slot.status else "exited"
    elif slot.lacks:
        state, reason = "waiting", slot.lacks
    elif slot.last:
        state, reason = "backoff", f"{reason}; next try in {format_duration(max(slot.retry_at - time.monotonic(), 0))}"
    else:
        state, reason = "waiting", f"waits for {service.waits_for or 'the old instances to stop'}"
    pid, started_at = (record.job.pid, record.job.started_at) if record else (None, None)
    started, up = None, None
    if record and started_at and record.run.started is not None:
        started = record.run.started
        up = (record.run.exit.mono if record.run.exit else time.monotonic()) - started
    recent = _recent_restarts(slot, service.target_of(slot), up)
    id = slot.job or slot.last
    return m.Instance(slot.index, state, slot.restarts, id, pid, started_at, reason, started, recent, slot.port)


def _recent_restarts(slot: Slot, target: Target | None, up: float | None) -> int:
    """Those in a row, as `max_restarts` counts them."""
    if target and slot.settled and up is not None and up >= target.settings.restart_window:
        return 0
    return slot.failures if slot.job else max(slot.failures - 1, 0)
