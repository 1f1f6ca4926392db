"""The Debian package under real systemd. These run in order. tests/packages has all that needs no systemd."""

import concurrent.futures
import contextlib
import os
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from tests.support.debs import CAUSE
from tests.support.harness import PATIENCE, POLL_SECONDS, alive, until
from tests.support.system import CONFIG, client, run, shown

GATE = Path("/run/package-gate")
SERVER = """
import os, socket
listener = socket.socket(fileno=3)
while True:
    with listener.accept()[0] as connection:
        connection.sendall(b"%d" % os.getpid())
"""
SETTINGS = f"""
[reconfigure]
timeout = "{PATIENCE}s"
probation = "0"
[services.web]
command = ["python3", "-IS", "-c", '''{SERVER}''']
listen = ["127.0.0.1:8123"]
"""


def apt(arguments, status=0):
    options = "-y -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io"
    command = f"DEBIAN_FRONTEND=noninteractive apt-get {options} {arguments} 2>&1"
    result = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=PATIENCE * 4)
    assert result.returncode == status, result.stdout
    return result.stdout


def ask_the_service():
    with socket.create_connection(("127.0.0.1", 8123), PATIENCE) as connection:
        return int(connection.recv(16))


@contextlib.contextmanager
def load():
    """Every request must be answered, and by the same process."""
    server, done = ask_the_service(), threading.Event()

    def keep_asking():
        answers = []
        while not done.wait(POLL_SECONDS):
            answers.append(ask_the_service())
        return answers

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        asked = pool.submit(keep_asking)
        try:
            yield
        finally:
            done.set()
        assert set(asked.result()) == {server}


@pytest.fixture(scope="module")
def job():
    """Installs the package in the place of the earlier boots' instar, and starts a job."""
    run("rm -rf /etc/instar /var/lib/instar /etc/systemd/system/instar.service /usr/local/bin/instar*")
    run("rm /etc/apt/apt.conf.d/70debconf")  # It would search each package for questions, which takes seconds here.
    CONFIG.with_name("conf.d").mkdir(parents=True)
    CONFIG.with_name("conf.d").joinpath("web.toml").write_text(SETTINGS)
    os.mkfifo(GATE)
    apt("install /mnt/share/old.deb")
    id = client.submit(["sh", "-c", f"read _ <{GATE}; echo through >{GATE}.passed"], memory_bytes=64 << 20)
    return until(lambda: (job := client.get_job(id)).pid and job)


def test_the_first_install_enables_and_starts_the_unit(job):
    assert (shown("instar", "UnitFileState"), shown("instar", "ActiveState")) == ("enabled", "active")
    assert shown("instar", "FragmentPath") == "/usr/lib/systemd/system/instar.service"
    assert client.status().version == "1.0" and ".scope/" in job.cgroup


def test_a_job_and_a_loaded_service_run_through_an_upgrade(job):
    before = client.status()
    with load():
        assert "instar.version: 1.0 -> 2.0" in apt("install /mnt/share/new.deb")
    after = until(lambda: (status := client.status()).keeper_version == status.front_version == "2.0" and status)
    assert (after.version, after.keeper_pid, after.front_pid) == ("2.0", before.keeper_pid, before.front_pid)
    assert (client.get_job(job.id).state, client.get_job(job.id).pid) == ("running", job.pid)
    assert (shown("instar", "MainPID"), shown("instar", "NeedDaemonReload")) == (str(before.front_pid), "no")


def test_a_broken_build_fails_the_install_and_the_old_daemon_serves(job):
    before = client.status()
    with load():
        said = apt("install /mnt/share/broken.deb", status=100)
    assert CAUSE in said and "2.0 stays in use" in said
    assert (client.status().pid, client.get_job(job.id).state) == (before.pid, "running")
    assert run("instar run -n echo hi").stdout == "hi\n"


def test_a_purge_stops_the_daemon_and_ends_no_work(job):
    server, said = ask_the_service(), apt("purge instar")
    assert "/var/lib/instar is kept" in said and shown("instar", "ActiveState") == "inactive"
    assert not os.path.lexists("/etc/systemd/system/multi-user.target.wants/instar.service")
    GATE.write_text("\n")
    until(Path(f"{GATE}.passed").exists)
    assert ask_the_service() == server
    run(said.partition("to end them all, run: ")[2].splitlines()[0])
    assert not alive(server)
