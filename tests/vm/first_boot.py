"""Under real systemd. These run in order, and the last leaves the guest ready for its reboot."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from instard.backend import Site
from instard.cgroups import V2Backend, systemd
from instard.cgroups.files import Folder
from tests.support.harness import PATIENCE, ROOT, alive, until
from tests.support.system import CONFIG, SAVED, client, keepers, run, scopes, shown, the_scope

SOCKET = "/run/instar/instar.sock"
PATIENT = f'[reconfigure]\ntimeout = "{PATIENCE}s"\n'  # The default is for a machine that is not emulated.


def test_withheld_controllers_are_named_and_picked_up_later(make_node):
    dropin = Path("/run/systemd/system/system.slice.d/withhold.conf")
    dropin.parent.mkdir()
    dropin.write_text("[Slice]\nDisableControllers=cpu cpuset\n")
    run("systemctl daemon-reload")
    try:
        run("systemd-run --wait true")  # systemd may keep a controller until the slice's next unit starts.
        handed_down = Path("/sys/fs/cgroup/system.slice/cgroup.subtree_control")
        until(lambda: "cpuset" not in handed_down.read_text(), "systemd to withdraw cpuset")
        node = make_node("auto")
        node.configure(cgroup='wait = "1s"')
        assert node.start().finished("true").state == "succeeded"
        place = "/sys/fs/cgroup/system.slice withholds cpuset"
        assert place in node.cli("submit", "--cpuset", "0", "true", status=1).stderr
        (line,) = [line for line in node.cli("doctor").stdout.splitlines() if place in line]
        assert "DisableControllers=" in line and "systemctl cat -- system.slice" in line
    finally:
        dropin.unlink()
        run("systemctl daemon-reload")
    assert "instar.cgroup" in node.cli("reconfigure", "--if-changed").stdout
    assert node.finished("true", cpuset="0").state == "succeeded"


@pytest.mark.parametrize("writes_before", [0, 1], ids=["base", "root"])
def test_a_controller_withdrawn_while_it_is_handed_down_is_reported_missing(monkeypatch, writes_before):
    unit = f"withdraws-{writes_before}.service"
    run(f"systemd-run --unit={unit} -p Type=exec -p Delegate=yes -p DelegateSubgroup=main sleep 600")
    outer = Path("/sys/fs/cgroup/system.slice", unit)
    base, write, seen = outer / "base", Folder.write, []

    def withdraw_then_write(folder, file, value):
        if value == "+cpuset":
            if len(seen) == writes_before:
                run(f"for each in {base} {outer}; do echo -cpuset >$each/cgroup.subtree_control; done")
            seen.append(folder)
        write(folder, file, value)

    try:
        run(f"echo +cpuset +pids >{outer}/cgroup.subtree_control && mkdir -p {base}/root")
        site, handle = Site("root", {"v2": str(base)}, []), os.open(base / "root", os.O_DIRECTORY)
        monkeypatch.setattr(Folder, "write", withdraw_then_write)
        V2Backend().prepare(site, {"v2": handle})
        os.close(handle)
        assert (base / "root/cgroup.subtree_control").read_text().split() == ["pids"]
        assert f"{outer} withholds cpuset" in V2Backend().probe(site).missing["cpuset"]
    finally:
        run(f"systemctl stop {unit}")


def test_as_pid_1_of_a_container_with_a_cgroup_of_its_own(make_node):
    inside = 'mount -t tmpfs none /run; umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec "$0"'
    container = ["systemd-run", "--scope", "--quiet", "--unit=box", "--property=Delegate=yes", "sh", "-c"]
    # unshare itself waits outside the container's cgroup, as a container runtime does.
    enter = 'echo 0 >/sys/fs/cgroup/system.slice/box.scope/in/cgroup.procs; exec unshare --cgroup sh -c "$0" "$1"'
    prepare = "cd /sys/fs/cgroup/system.slice/box.scope; mkdir in out; echo 0 >out/cgroup.procs; cd /;"
    prepare += 'echo +memory +pids >/sys/fs/cgroup/system.slice/box.scope/cgroup.subtree_control; exec "$@"'
    node = make_node("auto").start(
        *container, prepare, "-", "unshare", "-pf", "--mount-proc", "sh", "-c", enter, inside
    )
    assert node.status().front_pid == 1
    node.client.reconfigure()
    assert node.finished("dd if=/dev/urandom of=/dev/null bs=64M count=1", memory_bytes=32 << 20).state == "oom"
    assert "host withholds cpuset from this container" in node.cli("doctor").stdout


@pytest.fixture(scope="module")
def service():
    run(f"install -m 644 {ROOT}/deploy/instar.service /etc/systemd/system/")
    run(f"install -D -m 644 {ROOT}/deploy/instar.toml {CONFIG}")
    CONFIG.with_name("conf.d").mkdir()
    CONFIG.with_name("conf.d").joinpath("patient.toml").write_text(PATIENT)
    run("systemctl enable --now instar")


def test_the_units_verify(service):
    verified = run("systemd-analyze verify /etc/systemd/system/instar.service")
    assert verified.stdout + verified.stderr == ""
    assert (shown("instar", "RestartUSec"), shown("instar", "LimitMEMLOCK")) == ("5s", "infinity")


def test_work_may_pin_memory_and_root_may_exceed_the_units_limits(service):
    def said(script, **options):
        id = client.submit(["sh", "-c", script], **options)
        return b"".join(chunk.data for chunk in client.logs(id, follow=True)).split()

    assert said("ulimit -Sl; ulimit -Hl") == [b"unlimited"] * 2
    assert shown("instar", "LimitNOFILE") == "524288"
    assert said("ulimit -Sn", rlimits={"nofile": "1000000"}) == [b"1000000"]


def test_a_job_keeps_its_pid_limits_and_status_through_everything(service):
    os.mkfifo("/run/gate")
    id = client.submit(["sh", "-c", "read _ </run/gate; exit 7"], memory_bytes=64 << 20)
    job = until(lambda: (job := client.get_job(id)).pid and job)
    keeper, good = client.status().keeper_pid, CONFIG.read_text()
    for command in (
        "systemctl reload instar",
        "systemctl restart instar",
        "systemctl stop instar && systemctl start instar",
        "systemctl daemon-reload",
        "systemctl daemon-reexec",
        "kill -9 {daemon}",
        "kill -9 {front}",
    ):
        before = client.status()
        run(command.format(daemon=before.pid, front=before.front_pid))
        if "kill" in command:
            until(lambda: not alive(before.pid))  # noqa: B023
        assert (client.get_job(id).state, client.get_job(id).pid, alive(job.pid)) == ("running", job.pid, True), command
        assert Path(job.cgroup, "memory.max").read_text() == f"{64 << 20}\n", command
        assert (keepers(), len(scopes())) == ([str(keeper)], 1), command
    until(lambda: run("systemctl is-active instar || true").stdout == "active\n")

    CONFIG.write_text("broken")
    run("systemctl reload instar", status=1)
    assert run("systemctl is-active instar").stdout == "active\n"
    CONFIG.write_text(good)
    Path("/run/gate").write_text("\n")
    assert client.wait(id).exit_code == 7


@pytest.mark.parametrize("busy", [True, False])
def test_a_new_keeper_has_the_one_scope(service, busy):
    id = client.submit(["sleep", "600" if busy else "0"])
    pid = until(lambda: client.get_job(id).pid) if busy else client.wait(id).pid
    keeper = client.status().keeper_pid
    os.kill(keeper, signal.SIGKILL)
    successor = until(lambda: (pid := client.status().keeper_pid) != keeper and pid)
    assert len(scopes()) == 1 and scopes()[0].split()[0] in Path(f"/proc/{successor}/cgroup").read_text()
    assert client.wait(client.submit(["true"], memory_bytes=64 << 20)).state == "succeeded" and alive(pid) == busy
    client.cancel(id)
    client.wait(id)


def test_an_oom_while_the_service_is_stopped_is_still_reported(service):
    script = "read _ </run/gate; dd if=/dev/urandom of=/dev/null bs=64M count=1; exit 0"
    id = client.submit(["sh", "-c", script], memory_bytes=32 << 20)
    pid = until(lambda: client.get_job(id).pid)
    run("systemctl stop instar; echo >/run/gate")
    until(lambda: not alive(pid))
    run("systemctl start instar")
    assert client.wait(id).state == "oom"


def test_varlinkctl_works_with_nothing_on_stderr(service):
    id = client.submit(["echo", "hi"])
    for arguments, words in (
        (f"info {SOCKET}", "io.instar"),
        (f"introspect {SOCKET} io.instar", "method Submit"),
        (f"introspect {SOCKET} org.varlink.service", "method GetInfo"),
        (f"call {SOCKET} io.instar.Status {{}}", '"generation"'),
        (f"""call --more {SOCKET} io.instar.Logs '{{"id":"{id}","follow":true}}'""", "aGkK"),
    ):
        result = run(f"varlinkctl {arguments}")
        assert words in result.stdout and result.stderr == ""


def test_a_service_is_ready_by_systemd_notify_and_logs_to_the_journal(service):
    script = "echo hello journal; systemd-notify --ready; exec sleep 9000"
    config = (
        f'[services.greeter]\ncommand = ["sh", "-c", "{script}"]\nready = "notify"\nlog = "journal"\nuser = "nobody"'
    )
    config += '\nrlimits = { nofile = "1000000" }\ngrace = "5m"'  # For the next two tests, which save a reload.
    CONFIG.with_name("conf.d").joinpath("greeter.toml").write_text(config)
    run("systemctl reload instar")
    until(lambda: "hello journal" in run("journalctl -t greeter").stdout)


def test_a_service_of_another_user_may_pin_memory_and_exceed_the_units_limits(service):
    limits = Path(f"/proc/{client.get_job('greeter:0').pid}/limits").read_text()
    assert re.search(r"Max open files +1000000 ", limits) and re.search(r"locked memory +unlimited ", limits)


def test_the_scope_follows_a_longer_grace_and_stops_before_the_network(service):
    until(lambda: shown(the_scope(), "TimeoutStopUSec") == "5min 10s")
    assert {"basic.target", "network.target", "remote-fs.target"} <= set(shown(the_scope(), "After").split())


def test_the_first_releases_scope_is_refitted():
    run("systemd-run --quiet --scope --unit=first sh -c 'sleep 600 >/dev/null 2>&1 &'")
    address = systemd.bus_address()
    assert systemd.refit_scope(address, "first") and not systemd.refit_scope(address, "first")
    assert "remote-fs.target" in shown("first.scope", "After").split()
    run("systemctl stop first.scope")
    until(lambda: not list(Path("/run/systemd/transient").glob("first.scope*")), "the drop-in to go")


def test_a_user_of_the_system_daemon_has_their_groups(service):
    run("useradd --create-home --groups users,audio ada")
    assert set(run("cd /; runuser -u ada -- instar run id -Gn").stdout.split()) == {"ada", "users", "audio"}


def test_rootless_under_the_user_manager():
    run("useradd --create-home bea && loginctl enable-linger bea")
    uid = int(run("id -u bea").stdout)
    until(Path(f"/run/user/{uid}/bus").exists)

    def as_bea(command, status=0):
        return run(f"cd /; runuser -u bea -- env XDG_RUNTIME_DIR=/run/user/{uid} sh -c '{command}'", status)

    as_bea("mkdir -p ~/.local/bin ~/.config/systemd/user && ln -s /opt/instar/bin/instar* ~/.local/bin/")
    as_bea("mkdir ~/.config/instar && install -m 644 /dev/null ~/.config/instar/instar.toml")
    Path("/home/bea/.config/instar/instar.toml").write_text(PATIENT)
    as_bea(f"cp {ROOT}/deploy/user/instar.service ~/.config/systemd/user/")
    verified = as_bea("systemd-analyze --user verify ~/.config/systemd/user/instar.service")
    assert verified.stdout + verified.stderr == ""
    as_bea("systemctl --user start instar")
    id = as_bea("instar submit --memory 64M sleep 600").stdout.strip()
    job = until(lambda: (job := json.loads(as_bea(f"instar show --json {id}").stdout))["pid"] and job)
    assert f"user@{uid}.service" in job["cgroup"]
    as_bea("systemctl --user reload instar && systemctl --user restart instar")
    os.kill(json.loads(as_bea("instar status --json").stdout)["keeperPid"], signal.SIGKILL)
    assert "oom" in as_bea("instar run --memory 32M dd if=/dev/urandom of=/dev/null bs=64M count=1", 137).stderr
    assert alive(job["pid"]) and "user@.service.d/delegate.conf" in as_bea("instar doctor").stdout
    as_bea("instar shutdown --kill")
    until(lambda: not Path(job["cgroup"]).parent.parent.exists(), "the scope to go")


def test_leave_work_for_the_reboot(service):
    SAVED.mkdir()
    # As a network file system would, this goes away as soon as the order of the shutdown allows.
    remote = "-p Before=remote-fs.target -p Wants=remote-fs.target -p RemainAfterExit=yes -p DefaultDependencies=no"
    remote += " -p Conflicts=shutdown.target -p Before=shutdown.target -p 'ExecStop=/bin/rm /run/remote'"
    run(f"systemd-run --unit=remote {remote} touch /run/remote")
    for name in ("saver", "frozen", "frozen-child"):
        save = f"sleep 3; test -e /run/remote && echo saved >{SAVED}/{name}; exit 0"
        script = f"trap '{save}' TERM; sh -c 'echo up; exec sleep 9000' & wait"
        command = ["sh", "-c", '( eval "$0" ) & wait', script] if name == "frozen-child" else ["sh", "-c", script]
        id = client.submit(command, name=name)
        assert next(iter(client.logs(id, follow=True))).data == b"up\n"
        if name != "saver":
            client.suspend(id)
    CONFIG.with_name("conf.d").joinpath("one.toml").write_text("[queue]\nmax_running = 4")
    client.reconfigure()
    running, queued = (
        client.submit(["sleep", str(PATIENCE * 9)], name="running"),
        client.submit(["true"], name="queued"),
    )
    until(lambda: client.get_job(running).pid)
    assert client.get_job(queued).state == "queued"
    run("systemctl stop instar")  # A shutdown does so first in any case, so this is the harder case.
