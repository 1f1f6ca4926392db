"""Real gunicorn under load, through good and bad releases."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import urllib.request

import pytest

from tests.support.harness import BIN, PATIENCE, Node, alive, free_port, until

pytestmark = pytest.mark.long

APP = """
def app(environ, start_response):
    start_response("200 OK", [])
    return [b"{}"]
"""
BAD = {"crashes": "raise ImportError('no module named sense')", "hangs": "import time; time.sleep(600)"}


class Site:
    def __init__(self, node):
        self.node, self.port = node, free_port()
        self.url = f"http://127.0.0.1:{self.port}/"

    def release(self, name, source=None):
        self.node.write(f"releases/{name}/app.py", source or APP.format(name))
        (link := self.node.dir / "link").symlink_to(f"releases/{name}")
        link.replace(self.node.dir / "current")

    def config(self, cwd="current", ready='{ http = "/" }', timeout=f"{PATIENCE}s", settle="0"):
        return f"""
            [services.web]
            command = ["{BIN}/gunicorn", "--no-control-socket", "app:app"]
            cwd = "{cwd}"
            listen = ["127.0.0.1:{self.port}"]
            ready = {ready}
            ready_timeout = "{timeout}"
            settle = "{settle}"
            grace = "3s"
        """

    def get(self):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url, timeout=PATIENCE) as answer:
            return answer.read().decode()

    def instance(self):
        (instance,) = self.node.client.list_services("web")[0].instances
        return instance

    @contextlib.contextmanager
    def under_load(self):
        if not shutil.which("wrk"):
            pytest.skip("needs wrk")
        command = ["wrk", "-t1", "-c4", "-d10m", f"--timeout={PATIENCE:.0f}s", "-H", "Connection: close", self.url]
        with subprocess.Popen(["nice", *command], stdout=subprocess.PIPE, text=True) as wrk:
            try:
                yield
            finally:
                wrk.send_signal(signal.SIGINT)
            report = wrk.stdout.read()
        assert int(re.search(r"(\d+) requests in", report)[1]) > 0
        assert "Socket errors" not in report and "Non-2xx" not in report, report


@pytest.fixture(scope="module")
def running_site(daemons):
    site = Site(node := Node())
    node.start()
    yield site
    node.close()


@pytest.fixture
def site(running_site):
    site = running_site
    site.release("first")
    site.node.configure(site.config())
    site.node.cli("reconfigure")
    site.node.cli("restart", "web")
    assert site.get() == "first"
    return site


def test_twenty_deploys_fail_no_request(site):
    node = site.node
    with site.under_load():
        for round in range(20):
            site.release(name := f"v{round}")
            if round < 10:
                node.configure(site.config(f"releases/{name}" if round < 9 else "current"))
            node.cli(*(["reconfigure"] if round < 10 else ["restart", "web"]))
            assert site.get() == name
    assert site.instance().restarts == 0


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_release_rolls_back_and_fails_no_request(site, fault):
    node, timeout = site.node, "2s" if fault == "hangs" else f"{PATIENCE}s"
    words = {"crashes": "no module named sense", "hangs": "was not ready within 2s"}[fault]
    node.configure(site.config(timeout=timeout))
    generation, before = node.client.reconfigure().generation, site.instance()
    with site.under_load():
        site.release(fault, BAD[fault])
        assert words in node.cli("restart", "web", status=1).stderr
        node.configure(site.config(f"releases/{fault}", timeout=timeout))
        assert words in node.cli("reconfigure", status=1).stderr
    assert (site.get(), site.instance(), node.status().generation) == ("first", before, generation)
    node.configure(site.config())
    node.client.reconfigure()
    os.killpg(before.pid, signal.SIGKILL)  # The link still points at the bad release.
    assert until(lambda: not alive(before.pid)) and site.get() == "first"


def test_settle_catches_workers_that_fail_after_gunicorn_said_it_was_ready(site):
    node = site.node
    node.configure(site.config(ready='"notify"'))
    node.cli("reconfigure")
    site.release("crashes", BAD["crashes"])
    node.configure(site.config("releases/crashes", ready='"notify"', settle=f"{PATIENCE}s"))
    assert "no module named sense" in node.cli("reconfigure", status=1).stderr and site.get() == "first"


def test_the_socket_outlives_the_keeper_and_the_daemon(site):
    node = site.node
    with site.under_load():
        keeper = node.status().keeper_pid
        os.kill(keeper, signal.SIGKILL)
        until(lambda: node.status().keeper_pid != keeper)
        node.cli("restart", "web")
        node.kill_daemon()
        site.release("second")
        node.cli("restart", "web")
    assert site.get() == "second"
    node.cli("stop", "web")
    until(lambda: subprocess.run(["bash", "-c", f"</dev/tcp/127.0.0.1/{site.port}"], capture_output=True).returncode)
