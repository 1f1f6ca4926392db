"""Prometheus takes any fall of a counter for a reset, and the whole value for new."""

import os
import signal

import pytest

from tests.support.harness import PATIENCE, samples, until
from tests.support.services import look, service
from tests.support.site import Site

pytestmark = pytest.mark.long

REQUESTS, CPU = "instar_service_requests_total", "instar_service_cpu_seconds_total"
STORED = (CPU, "instar_service_restarts_total", "instar_service_deploys_total", "instar_jobs_finished_total")
BUSY = "while :; do env true; sleep 0.02; done"
# While its file exists, a scrape has no time to measure an instance, as for most of several hundred.
HURRIED = """
import os
from instard.services import metrics
class Slice:
    def __init__(self, seconds): pass
    def is_over(self): return os.path.exists(os.path.dirname(__file__) + "/hurry")
def setup(context):
    metrics.Slice = Slice
"""


def counters(node, *names):
    found = samples(node.client.metrics())
    return {(each.name, *each.labels.values()): each.value for each in found if each.name in names}


def fallen(before, after):
    return {series: (before[series], value) for series, value in after.items() if value < before.get(series, 0)}


def test_counters_go_on_through_a_deploy_a_reconfigure_a_rollback_and_a_crash(idle):
    site = Site(idle)
    site.release("v1")
    idle.configure(site.config())
    node = idle.start()
    until(lambda: look(node, "web").state == "running")
    os.kill(look(node, "web").instances[0].pid, signal.SIGKILL)
    until(lambda: (web := look(node, "web")).instances[0].restarts and web.state == "running")
    before = {}
    steps = (lambda: node.cli("restart", "web"), node.client.reconfigure, node.roll_back, node.kill_daemon)
    for number, step in enumerate(steps, 1):
        assert site.get()["status"] == 200
        step()
        until(lambda number=number: node.metric(REQUESTS, code="2xx") == number and counters(node, CPU))
        after = counters(node, REQUESTS, *STORED)
        assert fallen(before, after) == {}
        before |= after
    assert all(node.metric(name) for name in STORED)


def test_after_a_rollback_the_old_daemon_does_not_repeat_what_it_read_before(idle):
    site = Site(idle)
    site.release("v1")
    idle.configure(site.config() + service("busy", BUSY) + idle.plugin("hurried", HURRIED))
    node = idle.start()
    until(lambda: look(node, "web").state == "running" and counters(node, REQUESTS))
    old, proxy = node.status().pid, site.proxy().pid
    until(lambda: node.metric(CPU, service="busy"))
    node.write("hurry", "")
    remembered = node.metric(CPU, service="busy")
    reconfigure = node.popen("reconfigure", "--probation", "10m")
    new = until(lambda: (pid := node.status().pid) != old and pid)
    (node.dir / "hurry").unlink()
    site.get()
    until(lambda: node.metric(REQUESTS, code="2xx") == 1 and node.metric(CPU, service="busy") > remembered)
    before = counters(node, REQUESTS, CPU)
    node.write("hurry", "")
    os.kill(proxy, signal.SIGSTOP)  # So that the scrape comes before the old daemon's next reading.
    try:
        os.kill(new, signal.SIGKILL)
        reconfigure.communicate(timeout=PATIENCE)
        assert node.status().pid == old
        assert fallen(before, counters(node, REQUESTS, CPU)) == {}
    finally:
        os.kill(proxy, signal.SIGCONT)
    (node.dir / "hurry").unlink()
    until(lambda: node.metric(REQUESTS, code="2xx") == 1 and node.metric(CPU, service="busy") > remembered)
