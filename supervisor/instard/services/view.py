"""A service as clients and scrapers see it."""

import time
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from instar import messages as m
from instar._units import format_duration
from instard.model.service import Service, Slot, Target
from instard.store import Store
from instard.store.jobs import JobTable

_WORST_FIRST = ("failed", "backoff", "suspended", "waiting", "starting", "stopping", "running", "exited")


def ready_instances(service: Service) -> int:
    return len({slot.index for slot in service.slots if slot.is_ready})


def describe(service: Service, jobs: JobTable) -> m.Service:
    slots = sorted(service.slots, key=lambda slot: (slot.index, slot.release))
    instances, target = [_instance(service, slot, jobs) for slot in slots], service.live or service.next
    # One that is on its way out says nothing about the service while others stay.
    staying = [instance for slot, instance in zip(slots, instances, strict=True) if not slot.retiring]
    worst = min(staying or instances, key=lambda instance: _WORST_FIRST.index(instance.state), default=None)
    if worst:
        state, reason = worst.state, worst.reason
    else:
        state, reason = "waiting" if target and target.wanted else "stopped", None
    if service.deploy:
        state = "deploying"
    elif target and not target.wanted:
        reason = f"stopped by {target.stopped_by}" if target.stopped_by else "scaled to 0"
    wanted, cwd, listen = (target.wanted, target.cwd, target.settings.listen) if target else (0, None, [])
    return m.Service(service.name, state, wanted, ready_instances(service), instances, listen, cwd, reason)


def _instance(service: Service, slot: Slot, jobs: JobTable) -> m.Instance:
    record, reason = jobs.get(slot.job) if slot.job else None, slot.problem
    if record and record.job.state == "suspended":
        state, reason = "suspended", record.job.reason
    elif record and record.is_ending:
        state, reason = "stopping", record.job.reason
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
    return m.Instance(slot.index, state, slot.restarts, id, pid, started_at, reason, started, recent)


def _recent_restarts(slot: Slot, target: Target | None, up: float | None) -> int:
    """Those in a row, as `max_restarts` counts them."""
    if target and slot.settled and up is not None and up >= target.settings.restart_window:
        return 0
    return slot.failures if slot.job else max(slot.failures - 1, 0)


def collect(store: Store) -> Iterator[Metric]:
    wanted = GaugeMetricFamily("instar_service_instances_wanted", "Instances that should run.", labels=["service"])
    ready = GaugeMetricFamily("instar_service_instances_ready", "Instances that are ready.", labels=["service"])
    restarts = CounterMetricFamily("instar_service_restarts_total", "Instances started again.", labels=["service"])
    counts = store.tallies.all("service restarts")
    for service in store.services.all():
        wanted.add_metric([service.name], service.live.wanted if service.live else 0)
        ready.add_metric([service.name], ready_instances(service))
        restarts.add_metric([service.name], counts.get(service.name, 0))
    deploys = CounterMetricFamily("instar_service_deploys_total", "All-or-nothing changes.", labels=["result"])
    for result, verdict in (("success", "applied"), ("rolled_back", "rolled_back")):
        deploys.add_metric([result], store.tallies.get("deploys", verdict))
    yield from (wanted, ready, restarts, deploys)
