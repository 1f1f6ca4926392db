"""Programs written for b434bb6 do the same with these clients, and these clients work with its daemon."""

import json
import os
import socketserver
import subprocess
import sys
import threading

import pytest

from instar import errors
from tests.support.harness import PATIENCE
from tests.support.installs import RELEASES, check_out

# Prints what each call sent, which the server gives back in an error, or else what the call raised.
PROGRAM = """
import inspect, json, os, pathlib, pickle, sys, trio
from instar.aio import AsyncClient
from instar.client import Client
from instar.errors import CallError
from instar.messages import Part, Terminal

async def finish(result):
    if inspect.isasyncgen(result):
        await anext(result)
    elif inspect.isgenerator(result):
        next(result)
    else:
        await result

for client in (pickle.loads(pickle.dumps(Client(sys.argv[1]))), AsyncClient(sys.argv[1])):
    for call in sys.argv[2:]:
        try:
            trio.run(finish, eval(f"client.{call}"))
        except CallError as error:
            outcome = pickle.loads(pickle.dumps(error)).parameters
            if outcome["parameters"].get("key", "").startswith("auto-"):
                outcome["parameters"]["key"] = "auto"
        except Exception as error:
            outcome = type(error).__name__
        print(json.dumps([call, outcome], sort_keys=True))
"""

CALLS = r"""
submit(["true"])
submit(command=(each for each in ["ls", b"caf\xe9", pathlib.Path("/")]), key="k", name=None)
submit(["true"], umask=0o022, nice=0, now=False, labels={}, after_ok=(), env={}, gpus=0, key=None)
submit(["true"], cwd=pathlib.Path("/"), output=b"\xff", error="\udcff", env={b"A": b"\xe9"}, base_env={"B": "\udce9"})
submit(["true"], part=Part("a,b"), terminal=Terminal(24, 80))
submit(["true"], part={"nodes": "a", "holdSeconds": 1}, terminal={"rows": 1, "columns": 2})
submit(["true"], timeSeconds=5, baseEnv={b"A": b"\xe9"}, escape_bytes=True)
submit(["true"], of_a_later_release=1, unset=None, unchecked=2, nested=Terminal(1, 2))
submit(["true"], time_seconds="1h", labels=["a"], after_ok="12", name="\udce9", env=[])
submit(["true"], time_seconds=float("inf"))
submit(["true"], env={"A": 1})
submit(["true"], cwd=1)
submit(["true"], name=b"bytes")
submit(["true"], after_ok={"1"})
submit(["true"], "name")
submit("true")
submit(None)
submit([1])
release("a", 0)
get_job(1)
get_job(None)
get_job("1", more=1)
list_jobs()
list_jobs(all=True, states=("failed",), after=None, limit=3, page_size=1)
wait(id="1")
wait("1", 5)
cancel("1")
cancel("1", grace_seconds=0)
signal("1", 15, all=True)
update("1", cpus=1.5, unlimited_time=True)
suspend("1")
resume("1", vote="v", force=False)
vote_resume("1")
input("1", bytearray(b"\xff"), offset=0, close=True)
input("1", b"")
input("1", "text", offset=0)
drain()
drain(reason="r", wait=True)
undrain()
list_services()
list_services("a", "b")
start_services("a", "b")
stop_services("a")
restart_services("a", key="k")
scale_service("a", 0)
list_processes("1")
get_usage(by="name")
doctor()
logs("1")
logs("1", stream="both", tail=0, since_at=1.5)
events()
events(0)
reconfigure()
reconfigure(to=1, dry_run=True)
history(limit=1)
metrics()
status()
shutdown()
shutdown(kill=True)
shutdown(kil=True)
call("org.example.Do", method=1, self=2, deadline=3, snake_case=None)
""".strip().splitlines()


class Mirror(socketserver.BaseRequestHandler):
    def handle(self):
        request = b""
        while not request.endswith(b"\0") and (data := self.request.recv(1 << 16)):
            request += data
        if request:
            self.request.sendall(b'{"error": "io.instar.InvalidRequest", "parameters": %s}\0' % request[:-1])


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A PYTHONPATH that has the release."""
    folder = check_out(RELEASES[1], tmp_path_factory.mktemp("released"))
    return f"{folder}/protocol:{folder}/supervisor"


def test_each_call_sends_and_raises_what_it_did_in_the_release(released, tmp_path):
    def outcomes(python_path):
        command = [sys.executable, "-c", PROGRAM, tmp_path / "sock", *CALLS]
        printed = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": python_path}, timeout=PATIENCE)
        return [json.loads(line) for line in printed.splitlines()]

    with socketserver.UnixStreamServer(str(tmp_path / "sock"), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            then, now = outcomes(released), outcomes("")
        finally:
            server.shutdown()
    assert then[0][1] == {"method": "io.instar.Submit", "parameters": {"command": ["true"], "key": "auto"}}
    assert now == then


def test_the_new_calls_work_with_the_released_daemon(released, idle):
    idle.env["PYTHONPATH"] = released
    client = idle.start().client
    job, release = idle.gated()
    with pytest.raises(errors.InvalidParameter, match="hangUp"):  # This shows that it is the release.
        client.cancel(job.id, hang_up=False)
    with pytest.raises(errors.TimedOut):
        client.wait(job.id, timeout=0.02)
    second = idle.sh("true", after_any=[job.id])
    assert [each.id for each in client.iter_jobs(page_size=1)] == [job.id, second]
    release()
    assert client.wait(second, timeout=PATIENCE).state == "succeeded"
    assert client.drain(wait=True, timeout=PATIENCE).jobs_left == 0
