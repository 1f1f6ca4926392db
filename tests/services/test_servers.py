"""Common servers, unchanged, behind the proxy and under wrk."""

import subprocess

import pytest

from tests.support.harness import PATIENCE, free_port, until
from tests.support.servers import SERVERS, Report, Server, under_wrk, wrk_command
from tests.support.services import deploy, look, service

pytestmark = pytest.mark.long


def config(server, **keys):
    usual = {"cwd": "current", "listen": [f"127.0.0.1:{server.port}"], "proxy": "http", "ready": {"http": "/"}}
    return service("web", command=server.command, **usual | keys)


@pytest.mark.parametrize("kind", SERVERS)
def test_no_request_fails_whatever_is_deployed(node, kind):
    server = Server(kind, node.dir, free_port())
    server.release("v1")
    deploy(node, config(server))
    with under_wrk(server.url, 8) as reports:
        server.release("v2")
        node.cli("restart", "web")
        assert server.get() == "v2"

        server.release("crashes")
        assert "the end of its output" in node.cli("restart", "web", status=1).stderr
        server.release("500")  # It answers all requests so, which wrk would count if it got one.
        restart = node.popen("restart", "web")
        until(lambda: "gave status 500" in str(look(node, "web").instances))
        assert {server.get() for _ in range(10)} == {"v2"}
        node.cli("abort", "web")
        assert restart.wait(PATIENCE) == 1
        assert "was not ready within 1s" in deploy(node, config(server, nice=1, ready_timeout="1s"), status=1)

        node.cli("rollback", "web")
        assert server.get() == "v1"

        server.release("v3")
        deploy(node, config(server, instances=2, env={"MODE": "new"}))
        assert server.get() == "v3"

        server.release("v4")
        restart = node.popen("restart", "web")
        until(lambda: look(node, "web").state == "deploying" or restart.poll() is not None)
        node.kill_daemon()
        assert restart.wait(PATIENCE) == 0 and server.get() == "v4"
    for report in reports:
        assert report.requests > 0 and report.failed == 0, report.text
    assert "still has open requests" not in node.log()  # wrk does not count one that is never answered.


def test_a_canary_keeps_a_bad_release_within_its_share_and_wrk_counts_those(node):
    server = Server("node", node.dir, free_port())
    server.release("v1")
    deploy(node, config(server, ready="up", canary={"share": 0.1, "time": "10m"}))
    server.release("500")
    restart = node.popen("restart", "web")
    until(lambda: "canary runs" in (look(node, "web").reason or ""))
    command = wrk_command(server.url, connections=8, keep_alive=True, seconds=2)
    report = Report(subprocess.check_output(command, text=True))
    assert 0 < report.failed <= 0.1 * report.requests + 1, report.text
    assert restart.wait(PATIENCE) == 1 and "its canary failed" in restart.stderr.read()
    assert server.get() == "v1"
