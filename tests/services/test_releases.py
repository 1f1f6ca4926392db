"""Canaries, watches, rollbacks, and what a service says about itself."""

import contextlib
import os
import signal
import sys

import pytest

from instar.errors import CallError
from tests.support.harness import PATIENCE, alive, free_port, until
from tests.support.services import deploy, lines, look, pids, service
from tests.support.site import Site


@pytest.fixture
def site(node):
    site = Site(node)
    site.release("v1")
    return site


def history(node, name="web"):
    releases = node.client.list_releases(name)
    return [(each.action, os.path.basename(each.cwd), "live" if each.is_live else each.verdict) for each in releases]


def events(node, name="web"):
    found, last = [], node.status().cursor
    for event in node.client.events(cursor=0):
        if event.type == "service" and event.service.name == name:
            found.append(event.service.what)
        if event.cursor >= last:
            return found


def runs_in(node, name="web"):
    return os.path.basename(look(node, name).cwd)


@pytest.mark.long
def test_a_canary_stops_a_release_that_passes_its_probe_and_fails_requests(site):
    node = site.node
    deploy(node, site.config(canary={"share": 0.1, "time": "10m"}, instances=2))
    site.release("v2", "fails")
    with site.under_load() as seen:
        said = node.cli("restart", "web", status=1).stderr
    assert "its canary failed" in said and "max_errors is 0.01" in said
    assert set(seen()) == {"v1 200", "v2 500"}

    site.release("v3")
    restart = node.popen("restart", "web")
    until(lambda: site.get()["release"] == "v3")
    assert "`instar abort web` goes back" in node.cli("rollback", "web", status=1).stderr
    node.kill_daemon()
    with site.connect() as connection:
        answers = [site.get(over=connection)["release"] for _ in range(600)]
    assert 50 <= answers.count("v3") <= 62
    os.kill(pid := site.proxy().pid, signal.SIGKILL)
    until(lambda: not alive(pid))
    site.mark("v3", "fails")
    until(lambda: site.get() and restart.poll() is not None)
    assert restart.returncode == 1

    deploy(node, site.config(canary={"share": 0.5, "time": "0.5s"}, instances=2))
    site.release("v4")
    with site.under_load() as seen:
        deploy(node, site.config(canary={"share": 0.5, "time": "0.5s"}, instances=2, nice=1))
    assert set(seen()) == {"v1 200", "v4 200"}
    assert "its canary failed 0 of" in node.client.list_releases("web")[-1].message
    assert events(node)[-3:] == ["deploying", "canary", "applied"]


@pytest.mark.long
def test_a_canary_counts_requests_that_are_dropped_or_hang(site):
    node = site.node
    deploy(node, site.config(canary={"share": 0.5, "time": "10m"}))
    site.release("v2", "drops")
    restart = node.popen("restart", "web")
    with site.connect() as connection:  # HAProxy has no count of those that it cuts on a kept connection.
        while restart.poll() is None:
            try:
                site.get(over=connection)
            except ConnectionError:
                connection.close()
    assert restart.returncode == 1 and "its canary failed" in restart.stderr.read()

    deploy(node, site.config(canary={"share": 0.5, "time": "3s"}, drain="0.1s"))
    site.release("v3")
    site.mark("v1", "go")
    restart = node.popen("restart", "web")
    with contextlib.ExitStack() as stack:
        until(lambda: stack.enter_context(site.connect()).request("GET", "/slow") or site.requests_to("v3"))
        assert restart.wait(PATIENCE) == 1 and "its canary failed" in restart.stderr.read()
    assert "got no request, so that proves nothing" in node.cli("restart", "web").stderr


@pytest.mark.long
def test_only_a_restart_follows_the_link_to_a_release_that_was_rolled_back(site):
    node = site.node

    def web(**keys):
        return service("web", cwd="current", env_files=["current/.env"], **keys)

    def release(name, env):
        node.write(f"releases/{name}/.env", env)
        site.release(name)

    node.write("releases/v1/.env", "A=1")
    deploy(node, web())
    release("v2", "A=bad")
    node.cli("restart", "web")
    node.cli("rollback", "web")
    assert f"point {node.dir}/current at {node.dir}/releases/v1" in deploy(node, web(), status=1)
    before = pids(node, "web")
    node.cli("shutdown")
    node.front.wait()
    assert pids(node.start(), "web") == before

    node.write("releases/v2/.env", "A=1")
    deploy(node, web(nice=1))
    node.cli("stop", "web")
    node.cli("start", "web")
    assert runs_in(node) == "v1"
    release("v3", "A=3")
    deploy(node, web(nice=1))
    deploy(node, web(nice=1, grace="1s"))
    node.cli("rollback", "web")  # That undoes only the edit.
    assert history(node)[-3:] == [
        ("reconfigure", "v3", "applied"),
        ("reconfigure", "v3", "taken_back"),
        ("rollback", "v3", "live"),
    ]

    node.cli("stop", "web")
    deploy(node, service("console", cwd="current", autostart=False))
    release("v4", "A=4")
    assert node.cli("run", "--as", "console", "--", "pwd", "-P").stdout.endswith("v4\n")
    deploy(node, web())
    assert history(node) == [("reconfigure", "v4", "live")]


@pytest.mark.long
def test_a_release_that_goes_bad_during_the_next_deploy_is_not_gone_back_to(site):
    node = site.node
    deploy(
        node, service("web", cwd="current", watch="10m", overlap=True, ready={"command": ["test", "!", "-e", "late"]})
    )
    site.release("v2")
    node.cli("restart", "web")
    (pid,) = pids(node, "web")
    site.release("v3", "late")
    restart = node.popen("restart", "web")
    until(lambda: look(node, "web").state == "deploying")
    os.kill(pid, signal.SIGKILL)
    until(lambda: "restarting" in events(node))
    (node.dir / "current/late").unlink()
    assert restart.wait(PATIENCE) == 0
    node.cli("rollback", "web")
    assert runs_in(node) == "v1"


@pytest.mark.long
def test_rollbacks_walk_back_through_good_releases_wherever_the_link_points(site):
    node = site.node

    def web(**keys):
        return service("web", "echo $MODE >>../../modes; exec sleep 600", cwd="current", **keys)

    deploy(node, web(env={"MODE": "one"}))
    assert "no earlier good release" in node.cli("rollback", "web", status=1).stderr
    site.release("v2")
    node.cli("restart", "web")
    node.cli("restart", "web")
    site.release("v3")
    deploy(node, web(env={"MODE": "secret"}))
    node.cli("scale", "web", "2")
    node.cli("rollback", "web")
    assert (runs_in(node), len(pids(node, "web"))) == ("v2", 2)
    until(lambda: lines(node, "modes")[-2:] == ["one", "one"])

    before = pids(node, "web")
    deploy(node, web(env={"MODE": "secret"}), service("other"))
    node.roll_back()
    node.kill_daemon()
    node.cli("shutdown")
    node.front.wait()
    node.start()
    assert pids(node, "web") == before
    assert "a rollback has set env back" in node.cli("services").stderr

    node.client.rollback_services("web")
    assert history(node) == [
        ("reconfigure", "v1", "applied"),
        ("restart", "v2", "applied"),
        ("restart", "v2", "applied"),
        ("reconfigure", "v3", "taken_back"),
        ("scale", "v3", "taken_back"),
        ("rollback", "v2", "taken_back"),
        ("rollback", "v1", "live"),
    ]
    shown, releases = node.cli("releases", "web").stdout, node.client.list_releases("web")
    assert releases[3].changes == ["cwd", "env"] and "secret" not in shown and "taken back: by " in shown
    assert "no earlier good release" in node.cli("rollback", "web", status=1).stderr
    assert "has no release 999" in node.cli("rollback", "web", "--to", "999", status=1).stderr
    os.rename(node.dir / "releases/v2", node.dir / "releases/away")
    assert "releases/v2 is gone" in node.cli("rollback", "web", "--to", str(releases[1].number), status=1).stderr
    node.cli("rollback", "web", "--to", str(releases[3].number))
    assert (runs_in(node), look(node, "web").warnings) == ("v3", [])
    assert "is not being deployed" in node.cli("abort", "web", status=1).stderr


@pytest.mark.long
def test_a_watched_release_that_goes_bad_is_taken_back_with_its_whole_deploy(site):
    node = site.node
    health = {"command": ["test", "!", "-e", "sick"], "interval": "50ms", "failures": 1}
    deploy(
        node,
        service("migrate", "basename $(pwd -P) >>../../migrated", cwd="current", ready="exit"),
        service("web", cwd="current", watch="10m", health=health, after=["migrate"]),
        service("worker", cwd="current", watch="0.01s", after=["migrate"]),
        service("idle", autostart=False),
    )
    os.kill(pids(node, "web")[0], signal.SIGKILL)
    until(lambda: "restarting" in events(node) and look(node, "web").state == "running")

    def is_back():
        return [(runs_in(node, name), look(node, name).state) for name in ("web", "worker")] == [("v1", "running")] * 2

    site.release("v2")
    node.cli("restart", "--all")
    node.cli("reconfigure")
    node.kill_daemon()
    os.kill(pids(node, "worker")[0], signal.SIGKILL)  # Its watch is over.
    until(lambda: "restarting" in events(node, "worker"))
    node.cli("cancel", look(node, "web").instances[0].id)  # That is no fault of the release's.
    until(lambda: look(node, "web").instances[0].restarts and look(node, "web").state == "running")
    assert runs_in(node) == "v2"
    os.kill(pids(node, "web")[0], signal.SIGKILL)
    until(is_back)

    site.release("v3")
    node.client.restart_services(all=True)
    site.mark("v3", "sick")
    until(is_back)
    assert history(node)[-2:] == [("restart", "v3", "taken_back"), ("watch", "v1", "live")]
    assert "failed 1 health checks" in node.client.list_releases("web")[-2].message
    assert (lines(node, "migrated"), look(node, "idle").state) == (["v1", "v2", "v3"], "stopped")
    assert "either the names" in node.cli("restart", status=2).stderr


def test_run_as_has_the_live_release_and_an_edited_env_file_is_told(site, ordinary_user):
    node = site.node
    node.write("app.env", "TOKEN=one\n")
    deploy(node, service("web", cwd="current", env_files=["app.env"], user=ordinary_user.name, umask="027"))
    site.release("v2")
    node.write("app.env", "# The same.\nTOKEN='one'\n")
    assert node.cli("services").stderr == ""
    node.write("app.env", "TOKEN=two\n")
    script = "echo $(id -un) $(basename $(pwd -P)) $TOKEN $(umask) $EXTRA ${MINE-unset}; exit 4"
    options = {"status": 4, "env": node.env | {"MINE": "1"}}
    said = node.cli("run", "--as", "web", "--env", "EXTRA=x", "--", "sh", "-c", script, **options).stdout
    assert said.split() == [ordinary_user.name, "v1", "one", "0027", "x", "unset"]
    assert "no service db" in node.cli("run", "--as", "db", "true", status=125).stderr
    with pytest.raises(CallError, match="neither --user"):
        node.client.submit(["true"], as_service="web", user="root")

    warning = f"{node.dir}/app.env has changed since the deploy; `instar reconfigure` applies it"
    assert warning in node.cli("restart", "web").stderr
    node.kill_daemon()
    assert f"web: {warning}" in [finding.message for finding in node.client.doctor()]
    node.cli("reconfigure")
    assert look(node, "web").warnings == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_releases_are_for_admins(site):
    node = site.node
    deploy(node, '[access]\nusers = ["nobody"]\n', service("web"))
    calls = {
        "Submit": {"command": ["env"], "asService": "web"},
        "ListReleases": {"name": "web"},
        "RollbackServices": {"names": ["web"]},
        "AbortDeploy": {"name": "web"},
    }
    with node.raw(uid=65534) as raw:
        assert raw.call("ListServices")["services"]
        for method, parameters in calls.items():
            raw.send(method, parameters)
            assert raw.receive()["error"] == "io.instar.PermissionDenied"


@pytest.mark.long
def test_a_server_that_ignores_its_socket_is_told_about_the_proxy(site):
    node, other = site.node, free_port()
    own = {"proxy": None, "ready": None}
    said = deploy(node, site.config(env={"PORT": site.port}, settle=f"{PATIENCE}s", **own), status=1)
    assert "not to use the socket that it was given" in said and 'set proxy = "http"' in said

    takes = "import socket; s = socket.socket(fileno=3)\nwhile True: s.accept()"
    good = service("good", command=[sys.executable, "-c", takes], listen=[f"127.0.0.1:{free_port()}"])
    deploy(node, site.config(env={"PORT": other}, **own), good)
    (warning,) = until(lambda: look(node, "web").warnings)
    assert f"listens on port {other} itself, and seems never to use 127.0.0.1:{site.port}; set proxy" in warning
    assert warning in node.cli("show", "web").stderr and "warning" in events(node)
    assert look(node, "good").warnings == []
    deploy(node, site.config())
    assert (site.get()["release"], look(node, "web").warnings) == ("v1", [])
