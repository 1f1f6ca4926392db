"""The manual's worker example, with real Celery and RQ workers on a real Redis."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import redis

from tests.support.harness import BIN, PATIENCE, ROOT, free_port, until
from tests.support.services import deploy, lines, service

pytestmark = pytest.mark.long

TASKS = """
import os, pathlib, time

def work():
    with open("began", "a") as file:
        print(os.getpid(), file=file)
    while not os.path.exists("finish"):
        time.sleep(0.02)
    pathlib.Path("done").touch()
"""
CELERY = """
import celery
app = celery.Celery()
app.conf.worker_concurrency = 1
task = app.task(work, name="work")
"""
ENQUEUE = {
    "celery": "import tasks; tasks.task.delay()",
    "rq": "import os, redis, rq; rq.Queue(connection=redis.from_url(os.environ['RQ_REDIS_URL'])).enqueue('tasks.work')",
}


def example(worker):
    block = re.search(r"(?ms)^```toml\n(.*?)^```", (ROOT / "docs/guides/services.md").read_text())[1]
    settings = tomllib.loads(block)["services"]["worker"]
    if worker == "rq":
        settings["command"] = json.loads(re.search(r"# or (\[.*\])", block)[1])
    return {key: value for key, value in settings.items() if key not in ("cwd", "after")}


@pytest.fixture
def broker(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path) as server, redis.Redis("127.0.0.1", port) as client:

        def answers():
            try:
                return client.ping()
            except redis.ConnectionError:
                return False

        try:
            until(answers)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.parametrize("worker", ENQUEUE)
def test_a_task_in_flight_survives_a_restart(broker, node, worker):
    env = {"CELERY_BROKER_URL": broker, "RQ_REDIS_URL": broker}
    node.write("tasks.py", TASKS + (CELERY if worker == "celery" else ""))
    (node.dir / "venv").symlink_to(BIN.parent)
    deploy(node, service("worker", **example(worker), env=env))
    enqueue = [sys.executable, "-c", ENQUEUE[worker]]
    subprocess.run(enqueue, cwd=node.dir, env={**node.env, **env}, check=True, timeout=PATIENCE)
    until(lambda: lines(node, "began"))
    restart = node.popen("restart", "worker")
    until(lambda: re.search(rb"(?i)warm shut ?down", node.output("worker")))
    node.kill_daemon()  # A second SIGTERM would make it a cold one.
    node.write("finish", "")
    assert restart.wait() == 0
    assert (node.dir / "done").exists() and len(lines(node, "began")) == 1
    subprocess.run(enqueue, cwd=node.dir, env={**node.env, **env}, check=True, timeout=PATIENCE)
    until(lambda: len(lines(node, "began")) == 2)
