"""apt and dpkg on a machine without systemd. tests/vm/package.py has the same under systemd."""

import shutil

import pytest

from tests.support.debs import CAUSE, FAULT, SITE, Builds
from tests.support.harness import PATIENCE, until

pytestmark = pytest.mark.long

CONFIG = "etc/instar/instar.toml"
OURS = f'[reconfigure]\nprobation = "0"\ntimeout = "{PATIENCE}s"\n'
# At the end of probation it waits for /tmp/go. With /tmp/die, it dies once its verdict is in.
HOLD = """
async def _commit(self, commit=Incoming._commit):
    open("/tmp/held", "w").close()
    while not os.path.exists("/tmp/go"):
        await trio.sleep(0.02)
    await commit(self)

async def _retire(self, retire=Incoming._retire):
    if os.path.exists("/tmp/die"):
        os._exit(1)
    await retire(self)

Incoming._commit, Incoming._retire = _commit, _retire
"""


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


@pytest.fixture(scope="module")
def held(builds):
    return builds.make("2.3", appended={f"{SITE}/instard/handoff/incoming.py": HOLD})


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


def start_dpkg(machine, package):
    """As `dpkg -i | tee` on a terminal. Returns once it is held up, with its process group in /tmp/group."""
    shutil.copy(package, machine.root / "tmp/next.deb")
    dpkg = machine.popen("setsid --wait sh -c 'echo $$ >/tmp/group; dpkg --force-confold -i /tmp/next.deb 2>&1 | cat'")
    until((machine.root / "tmp/held").exists)
    return dpkg


def kill(machine, words):
    """The one process whose command line has them."""
    (pid,) = machine.run(f"grep -alsP '{words}' /proc/[0-9]*/cmdline | cut -d/ -f3").split()
    machine.run(f"kill -9 {pid}")


def assert_settled(machine, version):
    assert versions(machine) == (version, version) and machine.run("dpkg --audit") == ""
    assert not (machine.root / "run/instar/next-python").is_symlink()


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


def test_ctrl_c_in_probation_leaves_the_build_to_its_verdict(serving, held):
    dpkg = start_dpkg(serving, held)
    serving.run("kill -INT -$(cat /tmp/group); touch /tmp/go")
    dpkg.communicate(timeout=PATIENCE)
    until(lambda: serving.popen("grep -qsx dpkg /proc/[0-9]*/comm").wait(), "dpkg to end")
    assert versions(serving) == ("2.3", "2.3")
    finish_the_job(serving)


def test_after_a_kill_of_the_whole_install_dpkg_settles_it(serving, held):
    dpkg = start_dpkg(serving, held)
    serving.run("kill -9 -$(cat /tmp/group); touch /tmp/go")
    dpkg.communicate(timeout=PATIENCE)
    until(lambda: serving.json("status")["generation"] == 2)
    serving.run("dpkg --configure instar")
    assert_settled(serving, "2.3")
    finish_the_job(serving)


def test_a_second_install_waits_for_the_script_of_a_killed_dpkg(serving, held):
    dpkg = start_dpkg(serving, held)
    kill(serving, r"^dpkg\x00")
    second = serving.popen("dpkg --configure instar")
    assert any("waiting for an earlier" in line for line in second.stdout)
    assert builds_on(serving) == ["1.0", "2.3"]
    serving.run("touch /tmp/go")
    assert second.wait(PATIENCE) == 0, second.stdout.read()
    dpkg.communicate(timeout=PATIENCE)
    assert_settled(serving, "2.3")


def test_an_installer_that_misses_the_verdict_follows_the_daemon(serving, held):
    dpkg = start_dpkg(serving, held)
    kill(serving, r"instar\x00reconfigure")
    serving.run("touch /tmp/go")
    assert "stays in use" not in dpkg.communicate(timeout=PATIENCE)[0]
    assert_settled(serving, "2.3")


def test_a_daemon_that_dies_just_after_its_verdict_fails_the_install(serving, held):
    serving.run("touch /tmp/go /tmp/die")
    assert "1.0 stays in use" in serving.install(held, status=100)
    assert versions(serving) == ("1.0", "1.0")
    serving.run("rm /tmp/die; dpkg --configure instar")
    assert_settled(serving, "2.3")
    finish_the_job(serving)


def test_a_sighup_that_applies_the_build_after_a_rollback_counts(serving, held):
    dpkg = start_dpkg(serving, held)
    status = serving.json("status")
    serving.run(f"kill -HUP {status['frontPid']}; rm /tmp/held; kill -9 {status['pid']}")
    until(lambda: (serving.root / "tmp/held").exists() or dpkg.poll() is not None)
    serving.run("touch /tmp/go")
    dpkg.communicate(timeout=PATIENCE)
    until(lambda: all(each["verdict"] != "pending" for each in serving.json("history")["attempts"]))
    assert len(set(versions(serving))) == 1  # Either will do, as the SIGHUP races the end of the link.


def test_the_trial_ends_with_an_interrupted_install_and_needs_no_tmpdir(stopped, builds):
    hold = "\nimport os, sys, time\nwhile 'run' in sys.argv and not os.path.exists('/tmp/go'):\n"
    hold += "    open('/tmp/held', 'w').close()\n    time.sleep(0.02)\n"
    dpkg = start_dpkg(stopped, builds.make("2.4", appended={f"{SITE}/instarctl/main.py": hold}))
    stopped.run("kill -INT -$(cat /tmp/group); touch /tmp/go")
    dpkg.communicate(timeout=PATIENCE)
    until(lambda: not {"dpkg", "instard"} & set(stopped.run("cat /proc/[0-9]*/comm || true").split()))
    stopped.run("TMPDIR=/absent dpkg --configure instar; test ! -e /var/lib/instar")


def test_its_folders_may_be_links_to_another_disk(machine, old):
    machine.run("mkdir /srv/code /srv/state; ln -s /srv/code /usr/lib/instar; ln -s /srv/state /var/lib/instar")
    assert "failed" not in machine.install(old)
    (machine.root / CONFIG).write_text(OURS)
    machine.run("instard --detach; instar submit sleep 600")
    until(lambda: "running" in machine.run("instar ps"))
    assert "/var/lib/instar is kept" in machine.run("instar shutdown; apt-get -y purge instar")


def test_a_purge_for_another_root_leaves_this_one_alone(stopped):
    stopped.run("mkdir /var/lib/instar; ! DPKG_ROOT=/mnt /var/lib/dpkg/info/instar.postrm purge; ls /var/lib/instar")


def test_a_move_from_pip_keeps_the_config_and_finds_the_job(machine, old):
    """The package's own files, on a path, stand for the environment."""
    shutil.copy(old, machine.root / "tmp")
    machine.run(f"dpkg-deb -x /tmp/{old.name} /opt/pip; mkdir /etc/instar; mkfifo /tmp/gate")
    (machine.root / CONFIG).write_text(OURS)
    pip = f"PYTHONPATH=/opt/pip/{SITE} python3 -m"
    machine.run(f"{pip} instard --detach; {pip} instarctl submit sh -c 'read _ </tmp/gate; echo through'")
    until(lambda: "running" in machine.run(f"{pip} instarctl ps"))
    machine.run(f"{pip} instarctl shutdown; rm -r /opt/pip")
    machine.install(old)
    assert (machine.root / CONFIG).read_text() == OURS
    machine.run("instard --detach")
    finish_the_job(machine)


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
