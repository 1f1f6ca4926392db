"""The series that are read from the store at each scrape, and so survive a crash."""

import platform
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from instar import __version__
from instar.messages import ACTIVE_STATES, FINAL_STATES
from instard.metrics.registry import cumulative
from instard.scheduler.queue import Queue
from instard.store import Store
from instard.store.history import DURATION_BUCKETS, PAUSE_BUCKETS, RECONFIGURE_TRIGGERS

_BELOW_EVERY_PRIORITY = -(2**62)


def collect(store: Store, plugins: list[str]) -> Iterator[Metric]:
    tallies, history = store.tallies, store.history
    runs = [f"{result} {trigger}" for result in ("success", "rolled_back") for trigger in RECONFIGURE_TRIGGERS]
    handoffs = dict.fromkeys(runs, 0.0) | tallies.all("handoffs")
    yield _counter("instar_handoffs_total", "Reconfigures that reached a verdict.", ["result", "trigger"], handoffs)
    failures = tallies.all("handoff_failures")
    yield _counter("instar_handoff_failures_total", "Reconfigures that rolled back.", ["phase", "reason"], failures)
    for name, help, buckets in (
        ("handoff_duration", "From the start of a reconfigure to its verdict.", DURATION_BUCKETS),
        ("handoff_pause", "How long no generation served.", PAUSE_BUCKETS),
    ):
        counts = tallies.all(name)
        yield HistogramMetricFamily(f"instar_{name}_seconds", help, cumulative(counts, buckets), counts.get("sum", 0))
    succeeded, when = history.last_reload()
    yield GaugeMetricFamily("instar_config_last_reload_successful", "Whether the last load was applied.", succeeded)
    yield GaugeMetricFamily("instar_config_last_reload_success_timestamp_seconds", "When one last was.", when)
    yield GaugeMetricFamily("instar_generation", "The applied generation.", history.generation())
    restarts = tallies.get("starts", "restart")
    yield CounterMetricFamily("instar_daemon_restarts_total", "Daemons that crashed or were stuck.", restarts)
    build = {f"{__version__} {platform.python_version()}": 1}
    yield _gauge("instar_build_info", "The daemon's versions.", ["version", "python"], build)
    yield _gauge("instar_plugin_info", "The loaded plugins.", ["plugin"], dict.fromkeys(plugins, 1))
    jobs = tallies.all("jobs")
    yield _gauge("instar_jobs", "Unfinished jobs.", ["state"], {state: jobs.get(state, 0) for state in ACTIVE_STATES})
    finished = dict.fromkeys(FINAL_STATES, 0.0) | tallies.all("finished")
    yield _counter("instar_jobs_finished_total", "Jobs that have ended.", ["state"], finished)
    again = dict.fromkeys(("retry", "requeue", "preemption"), 0.0) | tallies.all("later runs")
    yield _counter("instar_jobs_requeued_total", "Runs after which a job went back to the queue.", ["cause"], again)
    slots = tallies.all("schedule slots")
    yield _counter("instar_schedule_slots_total", "Slots that have come.", ["schedule", "result"], slots)
    yield from _line(store)


def _line(store: Store) -> Iterator[Metric]:
    """What `instar_jobs` cannot tell, as it also counts instances, and jobs that are held or wait for others."""
    waiting = store.queue.count_above(_BELOW_EVERY_PRIORITY)
    yield GaugeMetricFamily("instar_queue_waiting", "Jobs and arrays that wait only for room.", waiting)
    started = store.bookings.started(instances_too=False)
    yield GaugeMetricFamily("instar_queue_started", "Jobs, tasks and steps that have room.", started)
    yield GaugeMetricFamily("instar_queue_too_big", "Whether a queued job no longer fits.", store.queue.any_parked())


def collect_queue(queue: Queue) -> Iterator[Metric]:
    yield GaugeMetricFamily("instar_drained", "Whether the node is drained.", bool(queue.drained()))
    for state, amounts in (("capacity", queue.total()), ("free", queue.free())):
        yield GaugeMetricFamily(f"instar_{state}_cpus", f"CPUs to book: {state}.", amounts["millicpus"] / 1000)
        yield GaugeMetricFamily(f"instar_{state}_memory_bytes", f"Memory to book: {state}.", amounts["memory"])
        yield GaugeMetricFamily(f"instar_{state}_gpus", f"GPUs to book: {state}.", amounts["gpus"])


def _counter(name: str, help: str, labels: list[str], values: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(name, help, labels=labels)
    for words, value in values.items():
        family.add_metric(words.split(), value)
    return family


def _gauge(name: str, help: str, labels: list[str], values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, help, labels=labels)
    for words, value in values.items():
        family.add_metric(words.split(), value)
    return family
