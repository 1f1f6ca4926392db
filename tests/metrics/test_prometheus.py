"""A real Prometheus scrapes a node that is first healthy and then in trouble. The rules and the dashboard ask it."""

import contextlib
import http.client
import itertools
import json
import math
import os
import re
import signal
import subprocess
import time
import types
import urllib.parse

import pytest
import yaml

from tests.support.harness import PATIENCE, ROOT, Node, free_port, until
from tests.support.programs import require
from tests.support.services import look, service
from tests.support.site import Site
from tests.support.standins import Drivers

DASHBOARD = json.loads((ROOT / "deploy/grafana.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
GROUPS = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
SCRAPE_SECONDS = 0.25
IS_SOUND = "test ! -e broken-$INSTAR_SERVICE_INDEX"
HAPROXY = '#!/bin/sh\ntest ! -e "${0%/*}/no-proxy" && PATH=$PATH:/usr/sbin exec haproxy "$@"\n'


class Prometheus:
    def __init__(self, folder, target):
        """With the guide's config, but for the port and the pace."""
        (text,) = re.findall(r"(?ms)^```yaml\n(.*?)^```", (ROOT / "docs/guides/monitoring.md").read_text())
        config = yaml.safe_load(
            text.replace("127.0.0.1:9741", target).replace("/etc/prometheus/instar-", f"{ROOT}/deploy/")
        )
        config["scrape_configs"][0]["scrape_interval"] = f"{SCRAPE_SECONDS * 1000:.0f}ms"
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._port = free_port()
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{self._port}",
        ]
        self._process = subprocess.Popen(["prometheus", "--log.level=warn", *flags], cwd=folder)

    def close(self):
        self._process.kill()
        self._process.wait()

    def _get(self, path):
        assert self._process.poll() is None
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()

    def is_ready(self):
        with contextlib.suppress(ConnectionError):
            return self._get("/-/ready")[0] == 200

    def ask(self, path, **parameters):
        status, body = self._get(f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    def at(self, when, query):
        return self.ask("query", query=query, time=when)["result"]

    def catch_up(self):
        """Returns the time of a scrape that began after this call."""
        return self.wait_for(f"timestamp(instar_generation) > {time.time()}")

    def wait_for(self, query):
        """Returns its value. Asking more often than Prometheus scrapes would only cost CPU."""
        found = until(lambda: time.sleep(SCRAPE_SECONDS) or self.at(time.time(), query), query)
        return float(found[0]["value"][1])


def fill(query, interval="1m", instance=".+", service=".+"):
    """As Grafana does it."""
    filled = {"__interval": interval, "__rate_interval": "20m", "instance": instance, "service": service}
    return re.sub(r"\$(\w+)", lambda match: filled[match[1]], query)


class Story:
    """It notes when each state of the node was scraped."""

    def __init__(self, node, folder):
        self.node, self.site, self.drivers = node, Site(node), Drivers(node)
        self.target = f"127.0.0.1:{free_port()}"
        self.prometheus = Prometheus(folder, self.target)
        self.moments = {}

    def note(self, moment):
        self.moments[moment] = self.prometheus.catch_up()

    def config(self, *more, cpus=2):
        haproxy = self.node.dir / "haproxy"
        return "".join(
            [
                f'[metrics]\nlisten = "{self.target}"\n[queue]\ncpus = {cpus}\nmemory = "1G"\n',
                f'[daemon]\nhaproxy = "{haproxy}"\n',
                self.site.config(watch="10m"),
                service("worker", ready={"command": ["test", "!", "-e", "not-yet"]}),
                service(
                    "pair", f"{IS_SOUND} && exec sleep 600", instances=2, ready={"command": ["sh", "-c", IS_SOUND]}
                ),
                service("once", "true", restart="on-failure", settle="10m"),
                service("stopped", autostart=False),
                *more,
            ]
        )

    def until_running(self, *names):
        until(lambda: all(look(self.node, name).state == "running" for name in names), f"{names} to run")

    def kill_instance(self, name, index=0):
        os.kill(look(self.node, name).instances[index].pid, signal.SIGKILL)

    def start(self):
        self.site.release("v1")
        self.node.write("haproxy", HAPROXY, 0o755)
        self.drivers.nvidia("3b", 0)
        self.drivers.nvidia("5e", 1)
        self.drivers.start(self.config())
        if not {"cpu", "memory"} <= set(self.node.status().cgroup.controllers):
            pytest.skip("booking needs the cpu and memory controllers")
        self.until_running("web", "worker", "pair")
        until(lambda: look(self.node, "once").state == "exited" and self.node.metric("instar_service_proxy_up"))
        until(self.prometheus.is_ready, "Prometheus")
        self.note("idle")

    def be_healthy(self):
        node = self.node
        assert self.site.get()["status"] == 200
        node.finished("false", retries=1, retry_delay_seconds=0)
        first = node.submit("--cpus", "2", "--memory", "64M", "--gpus", "1", "sleep", "600")
        node.submit("--cpus", "2", "--array", "1-9", "sleep", "600")
        node.submit("--hold", "true")
        self.note("busy")
        node.write("not-yet", "")
        restart = node.popen("restart", "worker")
        until(lambda: look(node, "worker").ready == 0)
        self.note("deploying")
        (node.dir / "not-yet").unlink()
        restart.communicate(timeout=PATIENCE)
        node.client.reconfigure()
        self.note("reconfigured")
        node.client.drain()
        node.cli("cancel", first)
        node.client.wait(first)
        self.note("drained")

    def get_into_trouble(self):
        node, site = self.node, self.site
        schedule = '[schedules.often]\ncron = "* * * * * *"\ncommand = ["true"]\n'
        node.configure(self.config(schedule, service("brittle", max_restarts=0), cpus=1))
        node.client.reconfigure()
        node.client.undrain()
        node.running()
        site.release("v2", "crashes")
        node.cli("restart", "web", status=1)
        site.release("v3")
        node.cli("restart", "web")
        self.kill_instance("web")
        until(lambda: (web := look(node, "web")).cwd.endswith("v1") and web.state == "running")
        site.mark("v1", "fails")
        until(lambda: site.get()["status"] == 500)
        assert {site.get()["status"] for _ in range(20)} == {500}
        until(lambda: node.metric("instar_service_requests_total", code="5xx") > 20)
        self.kill_instance("brittle")
        node.write("broken-1", "")
        self.kill_instance("pair", 1)
        until(lambda: node.metric("instar_service_restarts_total", service="pair") > 5)
        self.note("failing")
        node.write("no-proxy", "")
        os.kill(site.proxy().pid, signal.SIGKILL)
        node.kill_daemon()
        node.write("instar.toml", "broken")
        node.cli("reconfigure", status=1)
        until(lambda: node.metric("instar_schedule_slots_total") and look(node, "web").state != "running")
        slots = node.metric("instar_schedule_slots_total")
        self.note("broken")
        until(lambda: node.metric("instar_schedule_slots_total") > slots)
        self.note("end")
        node.cli("shutdown", "--kill")
        self.moments["gone"] = self.prometheus.wait_for("timestamp(up) and up == 0")

    def draw(self, query, **variables):
        """The finite samples at each moment of the running node. An interval goes back to the moment before."""
        times, found = [when for moment, when in self.moments.items() if moment != "gone"], []
        for before, when in itertools.pairwise(times):
            found += self.prometheus.at(when, fill(query, interval=f"{(when - before) * 1000:.0f}ms", **variables))
        return [each for each in found if math.isfinite(float(each["value"][1]))]

    def firing(self, moment):
        """The alerts that would fire if the moment lasted, each with its service. A pause depends on the machine."""
        rules = {name: rule for name, rule in RULES.items() if name != "InstarHandoffPauseLong"}
        found = {name: self.prometheus.at(self.moments[moment], rule["expr"]) for name, rule in rules.items()}
        return {(name, each["metric"].get("service")) for name, series in found.items() for each in series}


@pytest.fixture(scope="module")
def story(daemons, tmp_path_factory):
    require("prometheus", "haproxy")
    with contextlib.closing(Node("auto")) as node:
        story = Story(node, tmp_path_factory.mktemp("prometheus"))
        with contextlib.closing(story.prometheus):
            story.start()
            story.be_healthy()
            story.get_into_trouble()
            yield story


@pytest.mark.long
@pytest.mark.parametrize("moment", ["idle", "busy", "deploying", "reconfigured", "drained"])
def test_no_rule_matches_a_healthy_node(story, moment):
    assert story.firing(moment) == set()


@pytest.mark.long
@pytest.mark.parametrize(("moment", "alert"), [("deploying", "InstarServiceDown"), ("drained", "InstarQueueStalled")])
def test_only_its_exception_keeps_the_rule_quiet(story, moment, alert):
    assert story.prometheus.at(story.moments[moment], RULES[alert]["expr"].partition("unless")[0])


@pytest.mark.long
def test_the_queue_counts_neither_services_nor_held_jobs(story):
    found = story.prometheus.at(story.moments["busy"], '{__name__=~"instar_queue_.*"}')
    counts = {each["metric"]["__name__"]: each["value"][1] for each in found}
    assert counts == {"instar_queue_started": "1", "instar_queue_waiting": "1", "instar_queue_too_big": "0"}


@pytest.mark.long
def test_the_rules_match_real_trouble(story):
    assert story.firing("failing") | story.firing("broken") | story.firing("gone") == {
        ("InstarJobsTooBig", None),
        ("InstarDeployRolledBack", None),
        ("InstarReleaseTakenBack", "web"),
        ("InstarServiceErrors", "web"),
        ("InstarServiceProxyDown", "web"),
        ("InstarServiceDown", "brittle"),
        ("InstarServiceGaveUp", "brittle"),
        ("InstarServiceDegraded", "pair"),
        ("InstarServiceCrashLooping", "pair"),
        ("InstarDaemonRestarted", None),
        ("InstarHandoffRolledBack", None),
        ("InstarConfigNotApplied", None),
        ("InstarDown", None),
    }


@pytest.mark.long
def test_prometheus_loads_the_rules_as_the_guide_says(story):
    assert {rule["name"] for group in story.prometheus.ask("rules")["groups"] for rule in group["rules"]} == set(RULES)


@pytest.mark.long
@pytest.mark.parametrize("alert", RULES)
def test_what_a_rule_names_is_exported_before_anything_has_happened(story, alert):
    """A counter that begins at 1 has no increase, so its first event would be missed."""
    rule, when = RULES[alert], story.moments["busy"]
    selectors = re.findall(r"\b(?:instar_\w+|up\b)(?:\{.*?\})?", rule["expr"])
    assert selectors
    labels = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]) + re.findall(
        r"without \((.*?)\)", rule["expr"]
    )
    exported = set()
    for selector in selectors:
        found = story.prometheus.at(when, selector)
        assert found, selector
        exported.update(*(each["metric"] for each in found))
    assert set(", ".join(labels).split(", ")) <= exported


@pytest.mark.long
@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_each_query_of_a_panel_returns_data(story, panel):
    one = {"instance": re.escape(story.target).replace("\\", "\\\\"), "service": "(web|pair|brittle)"}
    for target in panel["targets"]:
        query = target["expr"]
        for variables in ({}, one):
            found = story.draw(query, **variables)
            assert found, query
            assert any(float(each["value"][1]) for each in found) or panel["title"] == "Problems", query
            assert all(set(re.findall(r"\{\{(\w+)", target["legendFormat"])) <= set(each["metric"]) for each in found)
        assert story.draw(query, instance="elsewhere") == [], query


@pytest.mark.long
def test_the_variables_and_annotations_return_data(story):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            offered[variable["name"]] = story.prometheus.ask(f"label/{label}/values", **{"match[]": fill(selector)})
    assert offered == {"instance": [story.target], "service": ["brittle", "once", "pair", "stopped", "web", "worker"]}
    (annotation,) = DASHBOARD["annotations"]["list"]
    assert story.draw(annotation["expr"])


def test_the_dashboard_names_no_data_source_but_its_variable():
    source, *variables = DASHBOARD["templating"]["list"]
    assert (source["name"], source["type"], source["query"]) == ("datasource", "datasource", "prometheus")
    targets = [target for panel in PANELS for target in panel["targets"]]
    for each in (*variables, *DASHBOARD["annotations"]["list"], *PANELS, *targets):
        assert each["datasource"] == {"type": "prometheus", "uid": "${datasource}"}
    assert not {"id", "__inputs"} & DASHBOARD.keys()  # Either would tie it to one way of installing it.


def test_the_panels_have_units_and_places_of_their_own():
    assert all(panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS)
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    boxes = [types.SimpleNamespace(**panel["gridPos"]) for panel in DASHBOARD["panels"]]
    cells = [(box.x + x, box.y + y) for box in boxes for x in range(box.w) for y in range(box.h)]
    assert len(set(cells)) == len(cells) and max(cells)[0] < 24
