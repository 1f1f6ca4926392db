"""Each access rule, with real users: two who may run jobs, an admin and a stranger."""

import json
import os
import stat

import pytest

from tests.support.harness import Node, hook, until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

ACCESS = '[access]\nusers = ["daemon", "@bin"]\nadmins = ["@sys"]\n'
HOLD_CONNECTIONS = """
import socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(50)]
for sock in held:
    sock.connect(sys.argv[1])
print(held[-1].recv(999).decode(), flush=True)
input()
"""


class Person:
    def __init__(self, node, user):
        self._env, self.user = {"INSTAR_DIR": str(node.dir), "PATH": "/usr/bin:/bin", "SECRET": "hunter2"}, user

    def __call__(self, *arguments, status=0):
        return self.user.run("instar", *arguments, env=self._env, status=status)

    def popen(self, *arguments):
        return self.user.popen("instar", *arguments, env=self._env)


def people(node, user_named):
    return [Person(node, user_named(name)) for name in ("daemon", "bin", "sys", "nobody")]


@pytest.fixture(scope="module")
def box(daemons, user_named):
    node = Node()
    node.configure(ACCESS)
    yield node.start(), *people(node, user_named)
    node.close()


def test_a_job_runs_as_its_submitter(box):
    node, alice, *_ = box
    script = "echo $(id -u) $(id -G) $USER $HOME >/dev/stdout"
    expected = [str(alice.user.uid), str(alice.user.gid), "daemon", alice.user.home]
    assert alice("run", "sh", "-c", script).stdout.split() == expected
    assert node.cli("run", "--user", "daemon", "--cwd", "/", "sh", "-c", script).stdout.split() == expected


def test_a_stranger_gets_nothing(box):
    assert "nobody may not use this daemon" in box[-1]("status", status=1).stderr


def test_only_the_owner_and_admins_control_or_read_a_job(box):
    node, alice, bob, admin, _ = box
    id = alice("submit", "sh", "-c", "echo private; exec sleep 600").stdout.strip()
    until(lambda: node.output(id))
    for command in (("logs",), ("pids",), ("signal", "CONT"), ("update", "--time", "1h"), ("cancel",)):
        assert "only its owner or an admin" in bob(*command, id, status=1).stderr
        if command != ("cancel",):
            alice(*command, id)
        admin(*command, id)
    assert node.client.wait(id).reason == "cancelled by sys"
    assert "hunter2" not in bob("show", "--json", id).stdout + bob("ps", "--all", "--json").stdout
    assert "daemon" not in bob("usage").stdout and "daemon" in admin("usage").stdout


def test_events_and_keys_are_per_user(box):
    node, alice, bob, *_ = box
    watcher = bob.popen("events", "--json", "--cursor", str(node.status().cursor))
    hers, his = (who("submit", "--key", "same", "true").stdout.strip() for who in (alice, bob))
    assert hers != his and json.loads(watcher.stdout.readline())["job"]["id"] == his
    watcher.kill()
    watcher.communicate()


@pytest.mark.parametrize(
    "command",
    [("reconfigure",), ("history",), ("submit", "--nice", "-1", "true"), ("submit", "--user", "bin", "true")],
    ids=" ".join,
)
def test_only_admins_may(box, command):
    _, alice, _, admin, _ = box
    assert "only an admin" in alice(*command, status=1).stderr
    admin(*command)


def test_users_cannot_stop_the_daemon_or_stall_a_cancel_and_admins_cannot_become_root(box):
    _, alice, _, admin, _ = box
    assert "only an admin" in alice("shutdown", status=1).stderr
    assert "jobs.max_grace" in alice("cancel", "--grace", "9d", alice("submit", "true").stdout.strip(), status=1).stderr
    assert "only root" in admin("submit", "--user", "root", "true", status=1).stderr


def test_paths_are_opened_with_the_users_rights(box):
    node, alice, *_ = box
    precious = node.write("precious", "kept")
    (node.dir / "link").symlink_to(precious)
    assert "Permission denied" in alice("run", "--output", node.dir / "link", "true", status=126).stderr
    assert "Permission denied" in alice("run", "--cwd", node.dir / "state", "true", status=126).stderr
    assert precious.read_text() == "kept" and stat.S_IMODE((node.dir / "state").stat().st_mode) == 0o700


def test_a_stream_ends_when_a_reconfigure_removes_its_user(idle, user_named):
    idle.configure(ACCESS)
    alice = people(idle.start(), user_named)[0]
    follower = alice.popen("logs", "-f", alice("submit", "sh", "-c", "echo up; exec sleep 600").stdout.strip())
    assert follower.stdout.readline() == "up\n"
    idle.configure()
    idle.client.reconfigure()
    assert "may not use this daemon" in follower.communicate()[1] and follower.returncode == 1


def test_one_user_cannot_use_up_connections_or_the_queue(idle, user_named):
    limits = "[rpc]\nmax_connections = 40\nmax_connections_per_user = 5\n[queue]\nmax_unfinished_per_user = 2\n"
    idle.configure(ACCESS + limits)
    alice, bob, *_ = people(idle.start(), user_named)
    for _ in range(2):
        alice("submit", "sleep", "600")
    assert "max_unfinished_per_user" in alice("submit", "true", status=1).stderr
    with alice.user.popen(HOLD_CONNECTIONS, idle.socket, env={}, stdin=-1) as hog:
        assert "LimitExceeded" in hog.stdout.readline()
        idle.client.reconfigure()
        assert "max_connections_per_user" in alice("status", status=1).stderr
        bob("run", "true")


@pytest.mark.parametrize("what", ["instar.toml", "conf.d", "conf.d/a.toml", "a.py", "target", "target/b.py", "site"])
@pytest.mark.parametrize("how", ["owner", "mode"])
def test_root_refuses_what_another_user_can_replace(idle, what, how):
    idle.write("conf.d/a.toml", '[plugins.a]\nuse = "../a.py"\n[plugins.b]\nuse = "../b.py"\n[plugins.c]\nuse = "c"')
    for name in ("a.py", "target/b.py", "site/c.py"):
        idle.write(name, "setup = id")
    (idle.dir / "b.py").symlink_to("target/b.py")
    idle.env["PYTHONPATH"] = str(idle.dir / "site")
    idle.configure('include = ["conf.d/*.toml"]')
    path = idle.dir / what
    os.chown(path, 1, 1) if how == "owner" else path.chmod(0o757)
    result = idle.instard("--check")
    assert result.returncode == 1 and result.stderr.strip().endswith(str(path)) and "refusing" in result.stderr


def test_an_admin_who_removes_themselves_still_hears_the_verdict(idle, user_named):
    idle.configure(ACCESS)
    admin = people(idle.start(), user_named)[2]
    idle.configure()
    assert "generation 2 is applied" in admin("reconfigure").stdout


def test_a_job_for_another_user_gets_none_of_the_admins_secrets(box):
    assert "hunter2" not in box[3]("run", "--user", "bin", "env").stdout


def test_only_an_admin_undoes_an_admins_suspend_or_raises_a_priority(box):
    node, alice, bob, admin, _ = box
    id = alice("submit", "--priority", "-1", "sleep", "600").stdout.strip()
    until(lambda: node.client.get_job(id).state == "running")
    for command in (("suspend", id), ("resume", id), ("submit", "--in", id, "true")):
        assert "only its owner or an admin" in bob(*command, status=1).stderr
    alice("suspend", id)
    alice("resume", id)
    alice("suspend", id)
    admin("suspend", id)
    for command in (("resume", id), ("resume", "--force", id), ("update", id, "--priority", "0"), ("drain",)):
        assert "only an admin" in alice(*command, status=1).stderr
    assert "only an admin" in alice("submit", "--priority", "1", "true", status=1).stderr
    admin("resume", id)
    alice("cancel", id)
    array = alice("submit", "--array", "0", "--preemptible", "sleep", "600").stdout.strip()
    node.in_run(f"{array}_0", 1)
    admin("update", f"{array}_0", "--priority", "-5")
    alice("update", array, "--priority", "0")
    assert node.client.get_job(f"{array}_0").priority == -5
    alice("cancel", array)


def test_a_user_is_held_to_their_cap_and_cannot_stop_their_clock_for_ever(idle, user_named):
    idle.configure(ACCESS + '[jobs]\nmax_suspend = "0.1s"\n[queue.per_user]\nrunning = 1')
    alice, bob, *_ = people(idle.start(), user_named)
    first, second = (alice("submit", "sleep", seconds).stdout.strip() for seconds in ("600", "0"))
    bob("run", "true")
    assert "queue.per_user.running" in idle.client.get_job(second).reason
    alice("suspend", first)
    alice("update", first, "--time", "1s")
    alice("wait", second, first, status=124)


def test_root_refuses_a_hook_that_another_user_can_replace(idle):
    idle.configure(hook(idle, "prolog", "true"))
    os.chown(idle.dir / "prolog", 1, 1)
    assert "belongs to uid 1" in idle.instard("--check").stderr


def test_a_service_runs_as_its_user_and_only_admins_change_it(idle, user_named):
    os.chown(idle.write("app.env", "TOKEN=hunter2"), 1, 1)
    keys = 'command = ["sh", "-c", "id -un; exec sleep 600"]\nuser = "daemon"\nenv_files = ["app.env"]'
    idle.configure(f"{ACCESS}[services.a]\n{keys}")
    alice, bob, admin, _ = people(idle.start(), user_named)
    until(lambda: alice("logs", "a").stdout == "daemon\n")
    for command in (("logs", "a"), ("logs", "a:0"), ("signal", "KILL", "a"), ("suspend", "a:0")):
        assert "only its owner or an admin" in bob(*command, status=1).stderr
    for command in (("stop", "a"), ("start", "a"), ("restart", "a"), ("scale", "a", "2")):
        assert "only an admin" in alice(*command, status=1).stderr
    assert "hunter2" not in bob("services", "--json").stdout + admin("history").stdout
    os.chown(idle.dir / "app.env", 2, 2)
    assert "belongs to uid 2" in admin("reconfigure", status=1).stderr
