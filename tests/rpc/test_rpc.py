"""The wire: Varlink as other clients expect it, its limits, and our own two clients."""

import base64
import contextlib
import shutil
import socket
import subprocess

import pytest
import trio
import varlink

from instar import _methods
from instar.aio import AsyncClient
from instar.client import Client
from instar.errors import CallError, ConnectionLost, NoDaemon
from tests.support.harness import ROOT, free_port, samples, until


def test_the_shipped_interface_matches_the_messages():
    assert (ROOT / "protocol/instar/io.instar.varlink").read_text() == _methods.description(), "run make interface"


def test_the_varlink_package_drives_the_daemon_from_introspection(node):
    with varlink.Client.new_with_address(f"unix:{node.socket}") as client, client.open("io.instar") as instar:
        with client.open("org.varlink.service") as service:
            assert "io.instar" in service.GetInfo()["interfaces"]
        id = instar.Submit(command=["sh", "-c", "echo $A; exit 4"], env={"A": "b"}, timeSeconds=60.0)["id"]
        assert instar.Wait(id)["job"]["exitCode"] == 4
        assert b"".join(base64.b64decode(chunk["data"]) for chunk in instar.Logs(id, _more=True)) == b"b\n"
        assert instar.Reconfigure()["generation"] == instar.Status()["generation"] == 2
        assert [job["id"] for job in instar.ListJobs(all=True)["jobs"]] == [id]
        with pytest.raises(varlink.VarlinkError) as caught:
            instar.GetJob("77")
        assert caught.value.error() == "io.instar.NoSuchJob"
        assert next(instar.Events(cursor=1, _more=True))["job"]["state"] == "queued"


@pytest.mark.parametrize(
    ("method", "parameters", "error", "details"),
    [
        ("no.such.Method", {}, "InterfaceNotFound", {"interface": "no.such"}),
        ("Nope", {}, "MethodNotFound", {"method": "io.instar.Nope"}),
        ("Submit", {}, "InvalidParameter", {"parameter": "command"}),
        ("Submit", {"command": [1]}, "InvalidParameter", {"parameter": "command"}),
        ("Submit", {"command": ["true"], "memory": 1}, "InvalidParameter", {"parameter": "memory"}),
        ("Events", {}, "ExpectedMore", {}),
    ],
)
def test_standard_errors_leave_the_connection_usable(shared, method, parameters, error, details):
    with shared.raw() as raw:
        raw.send(method, parameters)
        reply = raw.receive()
        assert set(reply) == {"error", "parameters"} and reply["error"] == f"org.varlink.service.{error}"
        assert details.items() <= reply["parameters"].items()
        assert raw.call("Status")


def test_oneway_gets_no_reply_and_still_runs(shared):
    with shared.raw() as raw:
        raw.send("Nope", oneway=True)
        raw.send("Status", more=True)
        assert set(raw.receive()) == {"parameters"}
        for name in ("one", "two"):
            raw.send("Submit", {"command": ["touch", f"{shared.dir}/{name}"]}, oneway=True)
    until(lambda: (shared.dir / "one").exists() and (shared.dir / "two").exists())


@pytest.mark.parametrize(
    "data",
    [b"hello\0", b"[]\0", b'{"method":"\xff"}\0', b'{"parameters":{"a":' + b"[" * 100_000 + b"\0", b" " * (3 << 20)],
    ids=["text", "list", "bytes", "deep", "huge"],
)
def test_garbage_is_refused_and_hung_up_on(shared, data):
    with shared.raw() as raw:
        with contextlib.suppress(ConnectionError):
            raw.sock.sendall(data)
        assert raw.receive()["error"] in ("io.instar.InvalidRequest", "io.instar.LimitExceeded")
        with pytest.raises((EOFError, ConnectionError)):
            raw.receive()


def test_a_client_that_never_reads_holds_up_nobody(shared):
    with shared.raw() as greedy:
        greedy.sock.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(1000):
                greedy.sock.sendall(b'{"method":"io.instar.Status"}\0' * 10_000)
        assert shared.finished("true").state == "succeeded"


def test_pages_cover_every_job_once(shared):
    ids = [shared.sh("true", labels={"paged": "yes"}) for _ in range(7)]
    found, after = [], None
    while True:
        page = shared.client.list_jobs(all=True, labels={"paged": "yes"}, limit=3, after=after)
        found += [job.id for job in page.jobs]
        if (after := page.next) is None:
            break
    assert found == ids


def test_a_cursor_from_another_store_has_expired(shared):
    with pytest.raises(CallError) as caught:
        next(shared.client.events(10**9))
    assert caught.value.name == "io.instar.CursorExpired"


def test_the_blocking_client_tells_no_daemon_from_a_lost_one(idle):
    with Client(dir=idle.dir, reconnect_seconds=0.2) as client:
        with pytest.raises(NoDaemon):
            client.status()
        idle.start()
        events = client.events()
        client.shutdown()
        with pytest.raises((ConnectionLost, NoDaemon)):
            next(events)


async def test_the_trio_client_resumes_across_a_crash(node):
    job, release = node.gated("echo after; exit 7")
    results = {}
    async with AsyncClient(dir=node.dir) as client, trio.open_nursery() as nursery:

        async def wait():
            results["exit"] = (await client.wait(job.id)).exit_code

        async def follow():
            results["logs"] = b"".join([chunk.data async for chunk in client.logs(job.id, follow=True)])

        async def watch():
            async with contextlib.aclosing(client.events(0)) as events:
                results["cursors"] = [(await anext(events)).cursor for _ in range(6)]

        for task in (wait, follow, watch):
            nursery.start_soon(task)
        await trio.to_thread.run_sync(until, lambda: node.metric("instar_connections") == 4)
        await trio.to_thread.run_sync(node.kill_daemon)
        release()
    assert results == {"exit": 7, "logs": b"after\n", "cursors": [1, 2, 3, 4, 5, 6]}


def test_both_clients_have_the_same_methods():
    blocking, awaited = ({name for name in vars(kind) if name[0] != "_"} for kind in (Client, AsyncClient))
    assert blocking ^ awaited == {"close", "aclose"}


def test_metrics_are_clean(node):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, from the prometheus package")
    node.finished("true")
    node.client.reconfigure()
    node.configure("broken")
    node.cli("reconfigure", status=1)
    text = node.cli("metrics").stdout
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    assert not {"job", "instance"} & {label for sample in samples(text) for label in sample.labels}


def test_the_metrics_port_bears_bad_and_silent_clients(idle):
    port = free_port()
    idle.configure(f'[metrics]\nlisten = "localhost:{port}"')
    idle.start()
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"GET /met")
        for request, status in (
            (b"GET /metrics HTTP/1.0\r\n\r\n", b"200"),
            (b"HEAD /metrics?x HTTP/1.0\r\n\r\n", b"200"),
            (b"GET / HTTP/1.0\r\n\r\n", b"404"),
            (b"POST /metrics HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n", b"405"),
            (b"\x16\x03\x01 hello\r\n\r\n", b"400"),
            (b"GET /" + b"a" * 20_000, b"431"),
        ):
            with socket.create_connection(("127.0.0.1", port)) as sock:
                sock.sendall(request)
                assert sock.makefile("rb").read().split()[1] == status
