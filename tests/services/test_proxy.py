"""A real HAProxy before a server that binds its own port and never drains."""

import contextlib
import os
import re
import signal
import socket
import stat
import sys
from pathlib import Path

import pytest
from websockets.sync.client import connect as websocket

from tests.support.harness import PATIENCE, alive, free_port, hook, kill_keeper, until
from tests.support.services import deploy, look, pids, service
from tests.support.site import Site, answer_on

WEBSOCKETS = """
import os
from websockets.sync.server import serve
def echo(peer):
    for message in peer:
        peer.send(f"{message} {os.getpid()}")
serve(echo, "localhost", int(os.environ["PORT"])).serve_forever()
"""
STREAM = """
import os, socket, time
peer, _ = socket.create_server(("127.0.0.1", int(os.environ["PORT"]))).accept()
peer.recv(9999)
peer.sendall(b"HTTP/1.1 200 OK\\r\\nTransfer-Encoding: chunked\\r\\n\\r\\n5\\r\\nfirst\\r\\n")
time.sleep(600)
"""
PAUSES = """
import http.server, os, time
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        self.wfile.write(b'HTTP/1.1 200 OK\\r\\nContent-Length: 14\\r\\n\\r\\n{"peer":%5d}' % self.client_address[1])
        self.close_connection = self.server.pauses = self.path == "/pause"
while True:
    with http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler) as server:
        while not getattr(server, "pauses", False):
            server.handle_request()
    open("paused", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
"""


@pytest.fixture
def site(idle):
    site = Site(idle)
    site.release("v1")
    return site


def start(site, *others, **keys):
    site.node.configure("".join((site.config(**keys), *others)))
    site.node.start()
    web = until(lambda: (web := look(site.node, "web")).state == "running" and web)
    if web.proxy:  # It is steered to an instance just after that has been recorded as ready.
        until(lambda: len(re.findall(r"(?m)^app,s\d+,.*,UP,", statistics(site.proxy()))) == web.ready)
    return site.node


def values(answer, header):
    return [value for name, value in answer["headers"] if name.replace("_", "-") == header]


def test_a_request_reaches_an_instance_on_its_own_port_and_says_who_sent_it(site):
    prolog = hook(site.node, "prolog", "cat >>${0%/*}/prologs")
    env = {"PORT": "1", "URL": "http://localhost:{port}/"}
    health = {"command": ["sh", "-c", "test $PORT = {port} && touch checked"]}
    node = start(site, prolog, instances=2, env=env, health=health, ready={"http": "/healthz", "host": "example.org"})
    with site.connect() as connection:
        answers = [site.get(over=connection) for _ in range(4)]
    assert {int(each["env"]["PORT"]) for each in answers} == {each.port for each in look(node, "web").instances}
    assert len({each["pid"] for each in answers}) == 2
    assert all(each["env"]["URL"] == f"http://localhost:{each['env']['PORT']}/" for each in answers)
    assert "LISTEN_FDS" not in answers[0]["env"]
    until((node.dir / "current/checked").exists)
    assert "web:proxy" not in (node.dir / "prologs").read_text()

    names = ("X-Forwarded-For", "X_Forwarded_For", "X-Forwarded-Proto", "X-Forwarded-Host", "Forwarded", "X_Real-IP")
    forged = site.get(headers=dict.fromkeys(names, "6.6.6.6"))
    assert "6.6.6.6" not in str(forged["headers"])
    assert (values(forged, "x-forwarded-for"), values(forged, "x-forwarded-proto")) == (["127.0.0.1"], ["http"])
    assert site.get(body=b"x" * (20 << 20))["size"] == 20 << 20

    until(lambda: node.metric("instar_service_requests_total", service="web", code="2xx") == 6)
    assert node.metric("instar_service_memory_bytes", service="web") > 0 or node.backend == "v2"
    before = node.metric("instar_service_cpu_seconds_total", service="web")
    node.cli("restart", "web")
    assert node.metric("instar_service_cpu_seconds_total", service="web") > before > 0

    proxy = site.proxy()
    assert node.client.get_job("web:proxy").id == proxy.id and node.output("web:proxy", stream="both") == b""
    assert stat.S_IMODE(os.stat(f"{proxy.cwd}/{proxy.id}.sock").st_mode) == 0o600
    assert "Uid:\t0" not in Path(f"/proc/{proxy.pid}/status").read_text()
    assert b"[WARNING]" not in node.output("web", stream="both")
    assert "wrong" not in deploy(node, site.config(ready={"http": "/healthz"}))
    wrong = site.config(ready={"http": "/healthz", "host": "wrong"}, ready_timeout="1s", nice=1)
    assert "GET /healthz gave status 500" in deploy(node, wrong, status=1)


@pytest.mark.long
def test_an_old_instance_finishes_its_requests_and_a_bad_release_gets_none(site):
    node = start(site)
    (old,) = pids(node, "web")
    with site.under_load() as seen, site.connect() as slow:
        slow.request("GET", "/slow")
        until(lambda: "/slow" in site.requests_to("v1"))
        site.release("v2")
        restart = node.popen("restart", "web")
        until(lambda: "finishes its open requests" in [each.reason for each in look(node, "web").instances])
        node.kill_daemon()
        until(lambda: seen()["v2 200"])
        assert alive(old)
        site.mark("v1", "go")
        assert answer_on(slow)["pid"] == old
        assert restart.wait(PATIENCE) == 0
        until(lambda: not alive(old))

        site.release("v3", "crashes")
        assert "no module named sense" in node.cli("restart", "web", status=1).stderr
        site.release("v4", "sick")
        assert "gave status 500" in deploy(node, site.config(nice=1, ready_timeout="1s"), status=1)
        site.release("v5")  # It is good, but the service that is deployed with it is not.
        deploy(node, site.config(nice=1), service("worker", "exit 3", after=["web"], settle="9s"), status=1)
    assert set(seen()) == {"v1 200", "v2 200"}
    assert site.requests_to("v4") == site.requests_to("v5") == []


@pytest.mark.long
def test_the_proxy_outlives_the_daemon_and_is_back_if_it_is_killed(site):
    node = start(site)
    proxy = site.proxy()
    with site.under_load() as seen, site.connect() as kept:
        site.get(over=kept)
        first = kept.sock
        node.cli("reconfigure")
        node.roll_back()
        node.kill_daemon()
        kill_keeper(node)
        assert site.get(over=kept)["status"] == 200 and kept.sock is first
    assert (set(seen()), site.proxy().pid) == ({"v1 200"}, proxy.pid)

    instance = site.get()["pid"]
    for _ in range(2):
        os.kill(pid := site.proxy().pid, signal.SIGKILL)
        until(lambda pid=pid: not alive(pid))
        assert site.get()["pid"] == instance
    os.kill(instance, signal.SIGKILL)
    until(lambda: instance not in pids(node, "web"))
    assert site.get()["status"] == 200  # It is held until the next instance is ready.
    assert sorted(os.listdir(proxy.cwd)) == [f"{site.proxy().id}.{kind}" for kind in ("cfg", "hold", "sock")]

    pid = site.proxy().pid
    node.cli("stop", "web")
    assert not alive(pid) and os.listdir(proxy.cwd) == []
    until(lambda: socket.socket().connect_ex(("127.0.0.1", site.port)))


@pytest.mark.long
def test_an_unhealthy_or_suspended_instance_gets_no_request(site):
    health = {"command": ["sh", "-c", "test ! -e sick-$INSTAR_PID"], "interval": "50ms", "failures": 1}
    command = ["sh", "-c", f"trap '' TERM; exec {sys.executable} -S server.py"]
    node = start(site, instances=2, health=health, command=command, grace="10m")
    first, second = pids(node, "web")

    def only(pid):
        until(lambda: {site.get()["pid"] for _ in range(4)} == {pid})
        assert {site.get()["pid"] for _ in range(20)} == {pid}

    node.cli("suspend", "web:0")
    until(lambda: "MAINT" in statistics(site.proxy()).split("app,BACKEND")[0])
    only(second)
    node.cli("resume", "web:0")
    site.mark("v1", f"sick-{second}")
    only(first)
    assert alive(second)


def statistics(proxy):
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(f"{proxy.cwd}/{proxy.id}.sock")
        control.sendall(b"show stat\n")
        return control.makefile().read()


@pytest.mark.long
def test_a_listener_that_is_not_the_instances_is_not_trusted(site):
    node = start(site)
    node.configure(site.config(command=["sleep", "600"], ready=None))
    reconfigure = node.popen("reconfigure")
    port = until(lambda: [each.port for each in look(node, "web").instances if each.state == "starting"])[0]
    with socket.create_server(("127.0.0.1", port)) as stranger:
        until(lambda: "is not one of its own processes" in str(look(node, "web").instances))
        assert site.get()["release"] == "v1"
        node.cli("abort", "web")
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
    assert reconfigure.wait(PATIENCE) == 1 and "has aborted the deploy" in reconfigure.stderr.read()

    fixed = ["sh", "-c", f"PORT={(other := free_port())} exec {sys.executable} -S server.py"]
    said = deploy(node, site.config(command=fixed, ready=None, ready_timeout="2s"), status=1)
    assert f"but on {other}; have it use $PORT or {{port}}" in said


@pytest.mark.long
def test_websockets_streams_and_tcp_pass_and_a_drain_has_an_end(site):
    node, ports = site.node, [free_port(), free_port()]
    node.write("echo.py", WEBSOCKETS), node.write("stream.py", STREAM)
    stream = service("stream", command=[sys.executable, "stream.py"], listen=[f"127.0.0.1:{ports[0]}"], proxy="http")
    tcp = site.config("tcp", listen=[f"127.0.0.1:{ports[1]}"], proxy="tcp", drain="0.2s")
    start(site, stream, tcp, command=[sys.executable, "echo.py"], cwd=".", ready=None)
    with site.connect(ports[0]) as connection:
        connection.request("GET", "/")
        assert connection.getresponse().read(5) == b"first"

    with websocket(f"ws://127.0.0.1:{site.port}/", proxy=None) as peer:
        (old,) = pids(node, "web")
        restart = node.popen("restart", "web")
        until(lambda: "stopping" in [each.state for each in look(node, "web").instances])
        peer.send("hello")
        assert peer.recv(PATIENCE) == f"hello {old}"
    assert restart.wait(PATIENCE) == 0
    until(lambda: not alive(old))

    with site.connect(ports[1]) as kept:
        answer = site.get(over=kept, headers={"X-Forwarded-For": "as sent"})
        assert ["X-Forwarded-For", "as sent"] in answer["headers"]
        node.cli("restart", "tcp")
        until(lambda: not alive(answer["pid"]))
    assert "still has open requests after its drain of 200ms" in node.log()
    node.cli("cancel", look(node, "stream").instances[0].id)


@pytest.mark.long
def test_another_address_or_trust_gets_another_proxy_and_fails_no_request(site):
    node = start(site)
    first, listen = site.proxy(), [f"127.0.0.1:{site.port}", str(node.dir / "odd #$ name.sock")]
    with site.under_load() as seen:
        node.configure(site.config(listen=listen) + service("bad", "exit 1", after=["web"], settle="9s"))
        node.cli("reconfigure", status=1)
        assert site.proxy().pid == first.pid
        deploy(node, site.config(listen=listen, trusted_proxies=["127.0.0.0/8", "unix"]))
        until(lambda: not alive(first.pid))
    assert set(seen()) == {"v1 200"}
    headers = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"}
    answer = site.get(headers=headers)
    assert (values(answer, "x-forwarded-for"), values(answer, "x-forwarded-proto")) == (
        ["192.0.2.1", "127.0.0.1"],
        ["https"],
    )
    with site.connect() as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(listen[1])
        assert values(site.get(over=connection, headers=headers), "x-forwarded-for") == ["192.0.2.1"]


@pytest.mark.long
def test_a_proxy_that_hangs_is_replaced_and_a_deploy_then_goes_on(site):
    node = start(site)
    os.kill(pid := site.proxy().pid, signal.SIGSTOP)
    site.release("v2")
    node.cli("restart", "web")
    until(lambda: not alive(pid))
    assert site.get()["release"] == "v2"
    assert "it cannot be steered: it does not answer" in node.log()


@pytest.mark.long
def test_a_gap_holds_requests_and_a_fresh_daemon_finds_the_proxy(site):
    node = start(site, overlap=False)
    pid = site.proxy().pid
    with site.under_load() as seen:
        site.release("v2")
        node.cli("restart", "web")
        node.cli("shutdown")
        node.front.wait()
        node.start()
        site.release("v3", "crashes")
        node.cli("restart", "web", status=1)
        until(lambda: look(node, "web").state == "running")
    assert (set(seen()), site.proxy().pid) == ({"v1 200", "v2 200"}, pid)


@pytest.mark.long
def test_requests_are_held_while_all_instances_refuse_and_no_daemon_steers(site):
    node = start(site, instances=2)
    daemon, instances, proxy = node.status().pid, pids(node, "web"), site.proxy()
    os.kill(daemon, signal.SIGSTOP)
    with site.connect() as connection:
        try:
            for pid in instances:
                os.kill(pid, signal.SIGKILL)
            until(lambda: not any(map(alive, instances)))
            connection.request("GET", "/")
            until(lambda: statistics(proxy).count("DOWN") >= 2)
        finally:
            os.kill(daemon, signal.SIGCONT)
        assert answer_on(connection)["status"] == 200
    until(lambda: len({site.get()["pid"] for _ in range(4)}) == 2)


@pytest.mark.long
def test_a_stranger_that_takes_the_port_of_a_settled_instance_gets_nothing(site):
    node = start(site, health={"http": "/healthz", "interval": "50ms", "failures": 10_000})
    port = look(node, "web").instances[0].port
    with site.connect() as first, site.connect() as second:
        first.request("GET", "/deaf")
        until(lambda: "does not listen" in str(look(node, "web").instances))
        # It may listen again long before its next probe, so that alone does not withdraw it.
        assert "MAINT" not in statistics(site.proxy()).split("app,BACKEND")[0]
        with socket.create_server(("127.0.0.1", port)) as stranger:
            until(lambda: "MAINT" in statistics(site.proxy()).split("app,BACKEND")[0])
            second.request("GET", "/")
            until(lambda: re.search(r"(?m)^app,hold(,[^,]*){5},[1-9]", statistics(site.proxy())))  # It has been tried.
            stranger.setblocking(False)
            with pytest.raises(BlockingIOError):
                while True:
                    with stranger.accept()[0] as check, contextlib.suppress(ConnectionResetError):
                        assert check.recv(1) == b""  # The proxy's own checks send nothing.
        node.cli("signal", "KILL", "web")
        assert answer_on(second)["status"] == 200


@pytest.mark.long
def test_an_old_proxy_sees_its_clients_off_and_waits_for_no_instance_that_has_ended(site):
    node = start(site, instances=2, restart="never")
    os.kill(pids(node, "web")[0], signal.SIGKILL)
    until(lambda: look(node, "web").ready == 1)
    first = site.proxy()
    with socket.create_connection(("127.0.0.1", site.port)) as slow:
        slow.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n")
        site.get()  # So the first proxy has accepted that one too.
        deploy(node, site.config(instances=2, restart="never", trusted_proxies=["10.0.0.0/8"]))
        slow.sendall(b"\r\n")
        assert slow.recv(12) == b"HTTP/1.1 200"
    until(lambda: not alive(first.pid))

    with site.under_load() as seen:  # A fresh start replaces the instances at once, and the proxy beside them.
        node.cli("shutdown")
        node.front.wait()
        site.release("v2")
        start(site, nice=1, settle="0.5s")
        until(lambda: seen()["v2 200"])
    assert set(seen()) == {"v1 200", "v2 200"}


@pytest.mark.long
def test_a_server_that_needs_a_blocking_socket_gets_one_after_the_proxy(site):
    takes = "import socket; s = socket.socket(fileno=3)\nwhile True: s.accept()[0].send(b'hi')"
    node = start(site, command=[sys.executable, "-c", takes], proxy=None, ready=None)
    deploy(node, site.config(), service("worker", "exit 3", after=["web"], settle="9s"), status=1)
    node.cli("signal", "KILL", "web")
    until(lambda: look(node, "web").instances[0].restarts)
    for _ in range(3):
        with socket.create_connection(("127.0.0.1", site.port), PATIENCE) as peer:
            assert peer.recv(2) == b"hi"
    assert look(node, "web").instances[0].restarts == 1


@pytest.mark.long
def test_without_a_usable_haproxy_the_config_is_refused(site):
    node = site.node
    node.write("old", "#!/bin/sh\necho HA-Proxy version 2.2.9\n", 0o755)
    node.write("broken", "#!/bin/sh\n[ $1 = -v ] && echo HAProxy version 3.0 || { echo no ssl; exit 1; }\n", 0o755)
    node.start()
    for program, problem in (("absent", "was not found"), ("old", "2.6 or newer")):
        said = deploy(node, f'[daemon]\nhaproxy = "{program}"\n', site.config(), status=1)
        assert problem in said and "apt install haproxy" in said and "services.web.proxy" in said
    said = deploy(node, '[daemon]\nhaproxy = "broken"\n', site.config(), status=1)
    assert "its proxy" in said and "no ssl" in said
    with contextlib.suppress(FileNotFoundError):
        until(lambda: not os.listdir(node.dir / "state/proxies"))
    assert until(lambda: not node.client.list_services())


@pytest.mark.long
def test_an_instance_that_refused_for_a_moment_is_used_again_over_kept_connections(site):
    node = site.node
    node.write("pauses.py", PAUSES)
    start(site, command=[sys.executable, "pauses.py"], cwd=".", ready=None)
    proxy = site.proxy()
    with site.connect() as connection:
        first = site.get(over=connection)["peer"]
        assert any(site.get(over=connection)["peer"] == first for _ in range(3))
        site.get("/pause", over=connection)
        until((node.dir / "paused").exists)
        connection.request("GET", "/")
        until(lambda: re.search(r"(?m)^app,s0,.*,DOWN,", statistics(proxy)))
        node.write("go", "")
        assert answer_on(connection)["status"] == 200
    assert look(node, "web").instances[0].restarts == 0
