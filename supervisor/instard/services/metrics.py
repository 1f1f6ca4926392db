"""Services as scrapers see them."""

import contextlib
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from instar.messages import Usage
from instard.model.job import Record
from instard.model.service import Service
from instard.runner.groups import Groups
from instard.services.steering import Steering
from instard.services.view import ready_instances
from instard.store import Store
from instard.worker import Slice

_MEASURE_SECONDS = 0.05


class ServiceMetrics:
    def __init__(self, store: Store, groups: Groups, steering: Steering) -> None:
        self._store = store
        self._groups = groups
        self._steering = steering
        self._measured: dict[str, Usage] = {}  # By job, the stalest first.
        self._rollbacks = 0.0

    def collect(self) -> Iterator[Metric]:
        services = self._store.services.all()
        yield from _states(self._store, services)
        yield from _troubles(self._store, services)
        yield from self._usage(services)
        help = "Answers that the proxy has given."
        requests = CounterMetricFamily("instar_service_requests_total", help, labels=["service", "code"])
        for service in services:
            for code, count in self._steering.answers.get(service.name, {}).items() if service.proxies else ():
                requests.add_metric([service.name, code], count)
        yield requests

    def _usage(self, services: list[Service]) -> Iterator[Metric]:
        cpu = CounterMetricFamily("instar_service_cpu_seconds_total", "CPU time of all instances.", labels=["service"])
        memory = GaugeMetricFamily("instar_service_memory_bytes", "Memory of all instances.", labels=["service"])
        of_ended = self._store.tallies.all("service cpu")
        jobs = {service.name: self._unfinished(service) for service in services}
        measured = self._measure([id for ids in jobs.values() for id in ids])
        for name, ids in jobs.items():
            if all(id in measured for id in ids):  # Part of a sum would look like a counter's reset.
                cpu.add_metric([name], of_ended.get(name, 0) + sum(measured[id].cpu_seconds or 0 for id in ids))
                memory.add_metric([name], sum(measured[id].memory_bytes or 0 for id in ids))
        yield from (cpu, memory)

    def _unfinished(self, service: Service) -> list[str]:
        unfinished = set(self._store.jobs.member_ids(service.name))
        return [slot.job for slot in service.slots if slot.job and slot.job in unfinished]

    def _measure(self, ids: list[str]) -> dict[str, Usage]:
        """With hundreds of instances, each scrape measures as many as it has time for."""
        rollbacks = sum(self._store.tallies.all("handoff_failures").values())
        if rollbacks != self._rollbacks:  # A successor on probation may have reported more than we remember.
            self._rollbacks, self._measured = rollbacks, {}
        wanted, share = set(ids), Slice(_MEASURE_SECONDS)
        measured = {id: usage for id, usage in self._measured.items() if id in wanted}
        for id in [*wanted.difference(measured), *measured]:
            if share.is_over():
                break
            if record := self._store.jobs.get(id):
                measured[id] = self._usage_of(record, measured.pop(id, Usage()))
        self._measured = measured
        return measured

    def _usage_of(self, record: Record, before: Usage) -> Usage:
        usage = Usage(record.job.usage.cpu_seconds)
        if record.job.pid and not record.run.measured:
            with contextlib.suppress(OSError):
                usage = self._groups.of(record).usage()
        usage.cpu_seconds = max(usage.cpu_seconds or 0, before.cpu_seconds or 0)
        return usage


def _states(store: Store, services: list[Service]) -> Iterator[Metric]:
    wanted = GaugeMetricFamily("instar_service_instances_wanted", "Instances that should run.", labels=["service"])
    ready = GaugeMetricFamily("instar_service_instances_ready", "Instances that are ready.", labels=["service"])
    restarts = CounterMetricFamily("instar_service_restarts_total", "Instances started again.", labels=["service"])
    counts = store.tallies.all("service restarts")
    for service in services:
        wanted.add_metric([service.name], service.live.wanted if service.live else 0)
        ready.add_metric([service.name], ready_instances(service))
        restarts.add_metric([service.name], counts.get(service.name, 0))
    deploys = CounterMetricFamily("instar_service_deploys_total", "All-or-nothing changes.", labels=["result"])
    for result, verdict in (("success", "applied"), ("rolled_back", "rolled_back")):
        deploys.add_metric([result], store.tallies.get("deploys", verdict))
    yield from (wanted, ready, restarts, deploys)


def _troubles(store: Store, services: list[Service]) -> Iterator[Metric]:
    def gauge(name: str, help: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"instar_service_{name}", help, labels=["service"])

    missing = gauge("instances_missing", "Wanted instances that are neither ready nor have exited 0 for good.")
    failed = gauge("instances_failed", "Instances that have failed and are not started again.")
    deploying = gauge("deploying", "Whether a deploy awaits its verdict.")
    taken_back = gauge("taken_back", "Whether a watch has brought the live release back.")
    proxy_up = gauge("proxy_up", "Whether its proxy runs.")
    for service in services:
        labels, live = [service.name], service.live
        slots = [slot for slot in service.slots if not slot.retiring]
        fine = {slot.index for slot in slots if slot.is_ready or slot.status == 0}
        missing.add_metric(labels, len(set(range(live.wanted if live else 0)) - fine))
        failed.add_metric(labels, len({slot.index for slot in slots if slot.status}))
        deploying.add_metric(labels, service.deploy is not None)
        taken_back.add_metric(labels, _is_taken_back(store, service))
        if live and live.shape:
            proxy_up.add_metric(labels, service.has_proxy(live))
    yield from (missing, failed, deploying, taken_back, proxy_up)


def _is_taken_back(store: Store, service: Service) -> bool:
    live = service.live
    if live is None or not live.is_proven:  # This spares most services the reading of their history.
        return False
    return any(each.number == live.release and each.action == "watch" for each in store.releases.of(service.name))
