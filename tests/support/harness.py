"""A real instance in a folder of its own, and ways to watch it."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import textwrap
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from instar._places import ShortAddress
from instar.client import Client
from instard import linux
from instard.cgroups import V1Backend, V2Backend
from instard.cgroups.site import instance_name, site_of

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PATIENCE = float(os.environ.get("INSTAR_TEST_PATIENCE", 60))
IN_GUEST = "INSTAR_TEST_GUEST" in os.environ
POLL_SECONDS = 0.25 if IN_GUEST else 0.01  # Under emulation, looking more often starves what is waited for.
ENV = {name: value for name, value in os.environ.items() if not name.startswith("INSTAR_")}
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each daemon would compile all of its code.

_SITE = site_of(os.getpid(), "probe", [os.getpid()])
USABLE = [name for name, backend in (("v2", V2Backend()), ("v1", V1Backend())) if not backend.probe(_SITE).problem]
USABLE.append("none")
DOOMED = "async def task():\n 1 / 0\ndef setup(context):\n context.add_task(task)"  # A plugin that fails its probation.


def until(condition, what=""):
    give_up = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what or condition}"
        time.sleep(POLL_SECONDS)
    return value


def alive(pid):
    stat = linux.process_stat(pid)
    return bool(stat) and stat[0] != b"Z"


def free_port():
    """From a range of this worker's own, below the ephemeral ports, so that nothing else takes it meanwhile."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        free_port.count = getattr(free_port, "count", os.getpid()) + 1
        port = 20000 + (worker % 5 + 5 * (os.geteuid() != 0)) * 1000 + free_port.count % 1000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def samples(text):
    families = text_string_to_metric_families(text)
    return [sample for family in families for sample in family.samples]


def total(text, name, **labels):
    return sum(each.value for each in samples(text) if each.name == name and labels.items() <= each.labels.items())


class Raw:
    """A Varlink connection that never retries."""

    def __init__(self, path, uid=None):
        """Root may give the `uid` that the daemon is to see."""
        self.sock = socket.socket(socket.AF_UNIX)
        with ShortAddress(str(path)) as address, contextlib.ExitStack() as stack:
            if uid is not None:
                stack.callback(os.seteuid, 0)
                os.seteuid(uid)
            self.sock.connect(address)
        self.sock.settimeout(PATIENCE)
        self._unread = b""

    def send(self, method, parameters=None, **flags):
        call = {"method": method if "." in method else f"io.instar.{method}", "parameters": parameters or {}, **flags}
        self.sock.sendall(json.dumps(call).encode() + b"\0")

    def receive(self):
        while b"\0" not in self._unread:
            if not (data := self.sock.recv(1 << 16)):
                raise EOFError("the connection was cut")
            self._unread += data
        frame, _, self._unread = self._unread.partition(b"\0")
        return json.loads(frame)

    def call(self, method, **parameters):
        self.send(method, parameters)
        reply = self.receive()
        assert "error" not in reply, reply
        return reply["parameters"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()


def hook(node, event, script, timeout="60s", name=None):
    """Returns the config that runs it. Its path is $0."""
    node.write(name or event, f"#!/bin/sh\n{script}\n", 0o755)
    return f'[[hooks]]\nevent = "{event}"\ncommand = ["./{name or event}"]\ntimeout = "{timeout}"\n'


def kill_keeper(node):
    os.kill(keeper := node.status().keeper_pid, signal.SIGKILL)
    until(lambda: node.status().keeper_pid not in (None, keeper))


class Terminal:
    """The command on a terminal of 24 by 80."""

    def __init__(self, node, *arguments, env=None):
        self._master, self._slave = os.openpty()
        self.resize(24, 80)
        self.seen, self._read_to = "", 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._slave)
        command = ["setsid", "--ctty", node.bin / "instar", *arguments]
        self._process = subprocess.Popen(command, env={**node.env, "TERM": "xterm", **(env or {})}, **streams)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def type(self, text):
        os.write(self._master, text.encode())

    def _read(self):
        while select.select([self._master], [], [], 0)[0]:
            self.seen += os.read(self._master, 1 << 16).decode(errors="replace")
        return self.seen

    def expect(self, text):
        until(lambda: text in self._read()[self._read_to :], repr(text))
        self._read_to = self.seen.index(text, self._read_to) + len(text)

    def status(self):
        until(lambda: self._read() is None or self._process.poll() is not None)
        self._read()
        return self._process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.seen)
        self._process.kill()
        self._process.wait()
        os.close(self._master)
        os.close(self._slave)


class Node:
    has_bad_records = False  # A test that makes some sets this.
    allowed = True  # conftest.py sets this for each test.

    def __init__(self, backend=USABLE[0], bin=BIN, subfolder=""):
        assert self.allowed, "a test or fixture that makes a Node must ask for the `daemons` fixture"
        self.top = Path(tempfile.mkdtemp(prefix="instar-test-"))
        self.top.chmod(0o755)
        self.dir = self.top / subfolder
        self.dir.mkdir(parents=True, exist_ok=True)
        self.backend, self.bin, self.env = backend, bin, {**ENV, "INSTAR_DIR": str(self.dir)}
        self.socket = self.dir / "instar.sock"
        self.client = Client(dir=self.dir)
        self.front = None
        self.configure()

    def write(self, name, text, mode=0o644):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        draft.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        draft.chmod(mode)
        return draft.replace(path)

    def configure(self, text="", *, probation="0", timeout=None, cgroup=""):
        """`text` comes first, so that its line numbers are those of the file."""
        timeout = timeout or f"{PATIENCE}s"
        base = f'[reconfigure]\nprobation = "{probation}"\ntimeout = "{timeout}"\nplugin_grace = "2s"\n'
        base += f'[cgroup]\nbackend = "{self.backend}"\n{cgroup}\n'
        self.write("instar.toml", textwrap.dedent(text).lstrip("\n") + "\n" + base)

    def plugin(self, name, source, options="{}"):
        """Returns the config that loads it."""
        self.write(f"{name}.py", source)
        return f'[plugins.{name}]\nuse = "./{name}.py"\noptions = {options}\n'

    def start(self, *prefix, **popen):
        with open(self.dir / "log", "a") as log:
            command = [*prefix, self.bin / "instard"]
            self.front = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stderr=log, **popen)

        def serves():
            assert self.front.poll() is None, self.log()
            with contextlib.suppress(OSError, EOFError), self.raw() as raw:
                return raw.call("Status")

        until(serves, "the daemon")
        return self

    def log(self):
        paths = (self.dir / "log", self.dir / "state/instard.log", self.dir / "state/keeper/keeper.log")
        return "".join(path.read_text() for path in paths if path.exists())

    def raw(self, uid=None):
        return Raw(self.socket, uid)

    @contextlib.contextmanager
    def sent_together(self, *calls):
        """A connection for each method and its parameters. The daemon reads them all in one turn, in this order."""
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(self.raw()) for _ in calls]
            for connection in connections:
                connection.call("Status")
            pid = self.status().pid  # This also empties epoll's list of what is ready.
            os.kill(pid, signal.SIGSTOP)
            until(lambda: linux.process_stat(pid)[0] == b"T")
            for connection, (method, parameters) in zip(connections, calls, strict=True):
                connection.send(method, parameters)
            os.kill(pid, signal.SIGCONT)
            yield connections

    def popen(self, *arguments, **options):
        options = {"env": self.env, "stdin": subprocess.DEVNULL, "text": True, "cwd": self.dir, **options}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([self.bin / "instar", *arguments], **{**pipes, **options})

    def cli(self, *arguments, status=0, input=None, **options):
        process = self.popen(*arguments, **({"stdin": subprocess.PIPE} if input is not None else {}), **options)
        out, err = process.communicate(input, timeout=PATIENCE * 2)
        assert process.returncode == status, (process.returncode, out, err)
        return subprocess.CompletedProcess(arguments, status, out, err)

    def json(self, command, *arguments, **options):
        return json.loads(self.cli(command, "--json", *arguments, **options).stdout)

    def instard(self, *arguments):
        command = [self.bin / "instard", *arguments]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=PATIENCE)

    def status(self):
        return self.client.status()

    def metric(self, name, **labels):
        return total(self.client.metrics(), name, **labels)

    def sh(self, script, **options):
        return self.client.submit(["sh", "-c", script], cwd=options.pop("cwd", self.dir), **options)

    def running(self, script="exec sleep 600", **options):
        id = self.sh(script, **options)
        return until(lambda: (job := self.client.get_job(id)).state == "running" and job, "the job to run")

    def gated(self, then="exit 7", before="", **options):
        """A running job, and a function that lets it go on to `then`."""
        gate = Path(tempfile.mktemp(dir=self.dir))
        os.mkfifo(gate)
        gate.chmod(0o666)
        return self.running(f"{before} read _ <{gate}; {then}", **options), lambda: gate.write_text("\n")

    def in_run(self, id, number):
        """The job, once that run has its process."""
        return until(lambda: (job := self.client.get_job(id)).run == number and job.state == "running" and job)

    def shake(self):
        """What every feature must survive."""
        self.client.reconfigure()
        self.roll_back()
        self.kill_daemon()

    def submit(self, *arguments, **options):
        return self.cli("submit", *arguments, **options).stdout.strip()

    def output(self, id, **options):
        return b"".join(chunk.data for chunk in self.client.logs(id, **options))

    def finished(self, script, **options):
        return self.client.wait(self.sh(script, **options))

    def kill_daemon(self):
        """Returns once the front has restarted it."""
        before = self.status().pid
        os.kill(before, signal.SIGKILL)
        until(lambda: not alive(before))
        assert self.status().pid != before

    def roll_back(self):
        """A reconfigure whose daemon serves, and then fails its probation."""
        good = (self.dir / "instar.toml").read_text()
        self.write("instar.toml", good + self.plugin("doomed", DOOMED))
        assert "ZeroDivisionError" in self.cli("reconfigure", "--probation", "30s", status=1).stderr
        self.write("instar.toml", good)

    def processes(self):
        """Front, daemons and keeper, by name. The zygote comes and goes, so it is left out."""
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                name = Path(f"/proc/{pid}/comm").read_text().strip()
                environ = Path(f"/proc/{pid}/environ").read_bytes() if name.startswith("instar") else b""
                if (
                    f"INSTAR_DIR={self.dir}".encode() in environ.split(b"\0")
                    and name not in ("instar", "instar-zygote")
                    and alive(pid)
                ):
                    found.append((name, pid))
        return sorted(found)

    def cgroups(self):
        name = instance_name(self.dir / "state")
        roots = {Path(base, name) for base in _SITE.cgroups.values()}
        return [root for root in (*roots, Path(f"/sys/fs/cgroup/system.slice/{name}.scope")) if root.exists()]

    def assert_healthy(self):
        """Answering is too weak a sign: run a job, let a deadline expire, and reconfigure."""
        assert self.output(self.sh("echo hello"), follow=True) == b"hello\n"
        assert self.finished("sleep 600", time_seconds=0.05).state == "timeout"
        self.configure()
        before = self.status().generation
        assert self.client.reconfigure().generation == before + 1
        names = ["instar-daemon", "instar-keeper", "instard"]
        until(lambda: [name for name, _ in self.processes()] == names, "one of each process")

    def close(self):
        try:
            if (self.dir / "state/instar.db").exists():
                self._shut_down()
        finally:
            print(self.log())
            for _, pid in self.processes():
                os.kill(pid, signal.SIGKILL)
            if self.front:
                self.front.kill()
                self.front.wait()
            self.client.close()
            shutil.rmtree(self.top)

    def _shut_down(self):
        until(lambda: self.socket.exists() or "instard" not in dict(self.processes()), "the front to finish exiting")
        if "instard" not in dict(self.processes()):
            if not self.processes() and not self.cgroups():
                return
            self.configure()
            self.start()
        assert self.client.shutdown(kill=True).jobs_left == 0
        until(lambda: not self.processes(), "our processes to go")
        until(lambda: not self.cgroups(), "our cgroups to go")
        assert "]: crashed:" not in self.log()
        assert self.has_bad_records or "is bad" not in self.log()
