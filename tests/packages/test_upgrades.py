"""apt and dpkg on a machine without systemd. tests/vm/package.py has the same under systemd."""

import pytest

from tests.support.debs import CAUSE, FAULT, SITE, Builds
from tests.support.harness import PATIENCE, until

pytestmark = pytest.mark.long

CONFIG = "etc/instar/instar.toml"
OURS = f'[reconfigure]\nprobation = "0"\ntimeout = "{PATIENCE}s"\n'


@pytest.fixture(scope="module")
def builds(debian, tmp_path_factory):
    return Builds(tmp_path_factory.mktemp("builds"), ["/usr/bin/python3"])


@pytest.fixture(scope="module")
def old(builds):
    return builds.make("1.0")


@pytest.fixture(scope="module")
def new(builds):
    return builds.make("2.0")


@pytest.fixture(scope="module")
def broken(builds):
    return builds.make("3.0", is_broken=True)


@pytest.fixture
def stopped(machine, old):
    """The shipped config requires cgroups, which the machine lacks. So each test has an edited conffile."""
    machine.install(old)
    (machine.root / CONFIG).write_text(OURS)
    return machine


@pytest.fixture
def serving(stopped):
    """Job 1 runs until `finish_the_job`."""
    stopped.run("instard --detach; mkfifo /tmp/gate; instar submit sh -c 'read _ </tmp/gate; echo through'")
    until(lambda: "running" in stopped.run("instar ps"))
    return stopped


def finish_the_job(machine):
    assert machine.run("echo >/tmp/gate; instar wait 1 >/dev/null; instar logs 1").endswith("through\n")


def versions(machine):
    """Of the command, and of the daemon."""
    return machine.run("instar --version").split()[1], machine.json("status")["version"]


def builds_on(machine):
    return sorted(path.name.rpartition(".")[0] for path in machine.root.glob("usr/lib/instar/builds/*"))


def kill_the_daemon(machine):
    machine.run(f"kill -9 {(pid := machine.json('status')['pid'])}")
    until(lambda: machine.json("status")["pid"] != pid)


def test_an_upgrade_is_a_reconfigure_and_keeps_an_edited_config(serving, builds):
    before = serving.json("status")
    said = serving.install(builds.make("2.1", appended={CONFIG: "# Something new.\n"}))
    assert "instar.version: 1.0 -> 2.1" in said and versions(serving) == ("2.1", "2.1")
    after = until(lambda: (now := serving.json("status"))["keeperVersion"] == now["frontVersion"] == "2.1" and now)
    assert (after["keeperPid"], after["frontPid"]) == (before["keeperPid"], before["frontPid"])
    assert (serving.root / CONFIG).read_text() == OURS
    assert sorted(serving.run("ls /etc/instar").split()) == ["conf.d", "instar.toml", "instar.toml.dpkg-dist"]
    kill_the_daemon(serving)
    assert versions(serving) == ("2.1", "2.1")
    finish_the_job(serving)


def test_after_a_broken_build_the_old_one_does_everything_until_a_good_one_comes(serving, old, broken, new):
    daemon = serving.json("status")["pid"]
    said = serving.install(broken, status=100)
    assert CAUSE in said and "1.0 stays in use" in said
    assert (serving.json("status")["pid"], builds_on(serving)) == (daemon, ["1.0"])
    assert serving.run("instar run echo hi") == "hi\n"
    serving.run("instar reconfigure")
    kill_the_daemon(serving)
    serving.run("instar shutdown; instard --detach")
    assert versions(serving) == ("1.0", "1.0")
    assert CAUSE in serving.run("dpkg --configure instar", status=1)

    serving.install(old)
    assert serving.run("dpkg --audit") == ""
    serving.install(broken, status=100)
    serving.install(new)
    assert versions(serving) == ("2.0", "2.0")
    finish_the_job(serving)


def test_until_the_verdict_the_command_and_a_restart_use_the_old_build(serving, builds):
    hang = "\nimport time\nopen('/tmp/loading', 'w').close()\ntime.sleep(600)\n"
    apt = serving.popen(serving.apt_command(builds.make("2.2", appended={f"{SITE}/instard/store/jobs.py": hang})))
    until((serving.root / "tmp/loading").exists)
    assert versions(serving) == ("1.0", "1.0")
    kill_the_daemon(serving)
    assert "1.0 stays in use" in apt.communicate(timeout=PATIENCE)[0] and apt.returncode == 100
    assert versions(serving) == ("1.0", "1.0")
    finish_the_job(serving)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [("instarctl/main.py", FAULT, CAUSE), ("instarslurm/sacct.py", "def broken(:", "SyntaxError")],
    ids=["command", "syntax"],
)
def test_a_fault_that_the_daemon_would_not_meet_fails_the_install_too(serving, builds, file, text, cause):
    assert cause in serving.install(builds.make("3.1", appended={f"{SITE}/{file}": text}), status=100)
    assert versions(serving) == ("1.0", "1.0")


def test_a_stopped_daemon_stays_stopped_and_gets_only_a_build_that_runs_a_job(stopped, builds, new):
    cannot_fork = builds.make("3.2", appended={f"{SITE}/instard/keeper/zygote.py": FAULT})
    assert "1.0 stays in use" in stopped.install(cannot_fork, status=100)
    stopped.install(new)
    stopped.run("instar status", status=3)
    assert builds_on(stopped) == ["2.0"] and not (stopped.root / "var/lib/instar").exists()
    until(lambda: "instar" not in stopped.run("cat /proc/[0-9]*/comm || true"), "the trial's processes to end")
    stopped.run("instard --detach")
    assert versions(stopped) == ("2.0", "2.0")


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_a_shipped_config_that_the_old_build_refuses_is_taken_back(machine, builds, is_running):
    def shipping(version, text):
        return builds.make(version, replaced=dict.fromkeys((CONFIG, "usr/lib/instar/unpacked/instar.toml"), text))

    machine.install(shipping("1.1", OURS))
    if is_running:
        machine.run("instard --detach")
    assert "nonsense" in machine.install(shipping("3.3", f"{OURS}nonsense = 1\n"), status=100)
    assert (machine.root / CONFIG).read_text() == OURS
    machine.run("instard --check")


def test_a_broken_first_install_fails_and_a_good_one_follows(machine, broken, old):
    assert CAUSE in machine.install(broken, status=100)
    machine.install(old)
    assert builds_on(machine) == ["1.0"]


def test_in_a_chroot_without_proc(machine, old, broken, new):
    machine.run("python3 -c 'import ctypes; ctypes.CDLL(None).umount(b\"/proc\")'; test ! -e /proc/self")
    machine.install(old)
    assert CAUSE in machine.install(broken, status=100)
    machine.install(new)
    assert builds_on(machine) == ["2.0"]


def test_policy_rc_d_keeps_the_daemon_on_its_old_build(serving, new):
    serving.run("printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d")
    assert "policy-rc.d forbids a reload" in serving.install(new)
    assert (versions(serving), builds_on(serving)) == (("2.0", "1.0"), ["1.0", "2.0"])
    serving.run("instar reconfigure")
    assert versions(serving) == ("2.0", "2.0")


def test_a_build_stays_whole_while_any_user_runs_from_it(stopped, new):
    late = "import instar, sys; open('/tmp/up', 'w'); open('/tmp/gate').read(); import instar.aio; print(instar.aio)"
    stopped.run("mkfifo -m 666 /tmp/gate; instar slurm link /tmp/slurm")
    program = stopped.popen(f'setpriv --reuid nobody python3 -c "{late}"')
    until((stopped.root / "tmp/up").exists)
    stopped.install(new)
    assert builds_on(stopped) == ["1.0", "2.0"]
    stopped.run("echo >/tmp/gate")
    assert "/builds/1.0." in program.communicate(timeout=PATIENCE)[0] and program.returncode == 0
    stopped.install(new)
    assert builds_on(stopped) == ["2.0"] and "instar 2.0" in stopped.run("/tmp/slurm/sbatch --version")


def test_a_daemon_that_was_installed_otherwise_is_left_alone(stopped, new):
    stopped.run("cp /usr/bin/instard /usr/local/bin/; instard --detach")
    assert "not from this package" in stopped.install(new)
    assert stopped.json("status")["generation"] == 1


def test_removing_and_purging_end_no_job_and_a_new_install_finds_it(serving, new):
    serving.run("python3 -c 'import instar'; instar shutdown")
    assert "jobs and services run on" in serving.run("apt-get -y remove instar")
    assert "/var/lib/instar is kept" in serving.run("apt-get -y purge instar")
    serving.install(new)
    (serving.root / CONFIG).write_text(OURS)
    serving.run("instard --detach")
    finish_the_job(serving)
    serving.run("instar shutdown; apt-get -y purge instar")
    assert serving.run("find / -xdev -name '*instar*' -not -path '/tmp/*'; ls /run | grep instar || true") == ""
