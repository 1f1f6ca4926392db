"""Failed requests in deploys against supervisord, and the rate through the proxy against a hand-configured HAProxy."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import rig
from status import supervisord

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.harness import free_port
from tests.support.servers import SERVERS, Report, Server, under_wrk, wrk_command

CONNECTIONS, ROUNDS, SECONDS = 16, 21, 1
STEPS = ("good", "crashes", "500", "rollback", "reconfigure", "kill -9")
BY_HAND = """
defaults
    mode http
    timeout connect 5s
    timeout client 30s
    timeout server 30s
    option forwardfor
frontend in
    bind 127.0.0.1:{port}
    default_backend app
backend app
    server one 127.0.0.1:{backend}
"""


def answers(server, name):
    with contextlib.suppress(OSError):
        return server.get() == name


@contextlib.contextmanager
def served(kind, keys='ready = { http = "/" }\nready_timeout = "4s"'):
    with rig.instance() as (folder, client):
        server = Server(kind, folder, free_port())
        server.release("v1")
        with (folder / "instar.toml").open("a") as config:
            config.write(f'[services.web]\ncommand = {json.dumps(server.command)}\ncwd = "current"\nproxy = "http"\n')
            config.write(f'listen = ["127.0.0.1:{server.port}"]\n{keys}\n')
        client.reconfigure()
        yield server, client


def instar(server, *words, status=0):
    result = subprocess.run([rig.BIN / "instar", "--dir", server.folder, *words], capture_output=True)
    assert result.returncode == status, result


def our_steps(kind):
    """Each `yield` ends a step."""
    with served(kind) as (server, client):
        yield server
        for name in ("v2", "crashes", "500"):
            server.release(name)
            instar(server, "restart", "web", status=int(name != "v2"))
            yield "v2"
        instar(server, "rollback", "web")
        yield "v1"
        instar(server, "reconfigure")
        yield "v1"
        os.kill(before := client.status().pid, signal.SIGKILL)
        rig.until(lambda: client.status().pid != before)
        yield "v1"


def their_steps(kind):
    """Its operator notices a bad release as soon as `restart` returns, and goes back."""
    with rig.instance() as (folder, _):
        server = Server(kind, folder, free_port())
        server.release("v1")
        program = f"[program:web]\ncommand = {server.on_its_own_port()}\ndirectory = {folder}/current\n"
        with supervisord(folder, program) as (pid, status):
            control = status[:-1]

            def restart(*names):
                for name in names:
                    server.release(name)
                    subprocess.run([*control, "restart", "web"], capture_output=True)

            rig.until(lambda: answers(server, "v1"))
            yield server
            for names in (["v2"], ["crashes", "v2"], ["500", "v2"], ["v1"]):
                restart(*names)
                yield names[-1]
            rig.quietly([*control, "update"])  # A SIGHUP would restart the server.
            yield "v1"
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            os.kill(pid, signal.SIGKILL)
            try:
                time.sleep(1)  # Nothing starts another, which would only start a second server.
                yield "v1"
            finally:
                for child in children:
                    os.killpg(int(child), signal.SIGKILL)


def count_failures(who, kind, steps):
    with contextlib.closing(steps):
        server, failed, requests = next(steps), [], 0
        for step in STEPS:
            with under_wrk(server.url, CONNECTIONS) as reports:
                time.sleep(0.3)
                release = next(steps)
                if step != "kill -9" or who == "instar":  # Without supervisord, a server that logs has a broken pipe.
                    rig.until(lambda release=release: answers(server, release))
                time.sleep(0.3)
            failed.append([report.failed for report in reports])
            requests += sum(report.requests for report in reports)
    kept, closed = map(sum, zip(*failed, strict=True))
    each = ", ".join(f"{step} {one}/{other}" for step, (one, other) in zip(STEPS, failed, strict=True))
    print(
        f"{kind} under {who}: {kept} failed with keep-alive, {closed} without; {requests} answers ({each})", flush=True
    )


def canary():
    with served("node", "canary = { share = 0.1 }") as (server, _), under_wrk(server.url, CONNECTIONS) as reports:
        server.release("500")
        seconds = rig.timed(lambda: instar(server, "restart", "web", status=1))
    failed, requests = sum(each.failed for each in reports), sum(each.requests for each in reports)
    print(f"a release that only its canary stops: {failed} of {requests} requests failed in its {seconds:.1f} s deploy")


def rate(port, keep_alive):
    command = wrk_command(f"http://127.0.0.1:{port}/", connections=CONNECTIONS, keep_alive=keep_alive, seconds=SECONDS)
    report = Report(subprocess.check_output(command, text=True))
    assert not report.failed, report.text
    return report.rate


def rates(kind):
    """Both proxies have the same instance behind them."""
    with served(kind) as (server, client):
        port, backend = free_port(), client.list_services("web")[0].instances[0].port
        (config := server.folder / "by-hand.cfg").write_text(BY_HAND.format(port=port, backend=backend))
        # In a session of its own, like ours, as the kernel shares the CPUs out by session.
        with subprocess.Popen(["haproxy", "-f", config], start_new_session=True) as peer:
            try:
                rig.until(lambda: answers(Server(kind, server.folder, port), "v1"))
                for keep_alive in (True, False):
                    rounds = [[rate(each, keep_alive) for each in (server.port, port)] for _ in range(ROUNDS)]
                    what = f"{kind} through the proxy, {'with' if keep_alive else 'without'} keep-alive"
                    medians = map(statistics.median, zip(*rounds, strict=True))
                    rig.report(what, *medians, "requests a second", "at least 0.9")
            finally:
                peer.terminate()


def main(*parts):
    if not parts or "counts" in parts:
        for kind in SERVERS:
            count_failures("instar", kind, our_steps(kind))
            count_failures("supervisord", kind, their_steps(kind))
        canary()
    if not parts or "rates" in parts:
        for kind in ("nginx", "node", "http.server"):
            rates(kind)
