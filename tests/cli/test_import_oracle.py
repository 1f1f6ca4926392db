"""The same small programs run under the real supervisord, and under what `instar import` makes of its config."""

import contextlib
import json
import resource
import subprocess
import sys
import xmlrpc.client
from pathlib import Path

import pytest
from supervisor.xmlrpc import SupervisorTransport

from tests.support.harness import BIN, PATIENCE, Node, until

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("supervisord")]  # So that one worker starts the two.

# Each program writes into the folder $OUT, which differs between the two runs.
SCRIPTS = {
    "describe": f"""\
#!{sys.executable} -IS
import json, os, resource, signal
env = {{name: value for name, value in os.environ.items() if name.startswith(("SUPERVISOR_", "MY_"))}}
env.pop("SUPERVISOR_SERVER_URL", None)
seen = dict(env=env, cwd=os.getcwd(), umask=os.umask(0), uid=os.getuid())
seen["files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
with open(os.environ["OUT"] + "/" + os.environ["MY_NAME"], "w") as file:
    print(json.dumps(seen), file=file)
signal.pause()
""",
    "alternate": '#!/bin/sh\nfor n in $(seq 200); do echo "out $n"; echo "err $n" >&2; done; exec sleep 600\n',
    "count": """\
#!/bin/sh
name=$1 status=$2 starts_until_it_stays=$3 seconds=$4
echo >>"$OUT/$name"
[ "$(wc -l <"$OUT/$name")" -ge $starts_until_it_stays ] && exec sleep 600
sleep $seconds
exit $status
""",
    # The parent says which signal it got, and then the child does.
    "family": f"""\
#!{sys.executable} -IS
import os, signal, sys
stops = {{signal.SIGTERM, signal.SIGUSR1}}
signal.pthread_sigmask(signal.SIG_BLOCK, stops)
path, (reader, writer) = os.environ["OUT"] + "/" + sys.argv[1], os.pipe()
if child := os.fork():
    open(path, "w").close()
    got = signal.Signals(signal.sigwait(stops)).name
    open(path, "a").write(f"parent {{got}}\\n")
    os.write(writer, b"x")
    os.waitpid(child, 0)
else:
    os.read(reader, 1)
    got = signal.sigtimedwait(stops, PATIENCE if sys.argv[1] == "group" else 0.2)
    open(path, "a").write(f"child {{got and signal.Signals(got.si_signo).name}}\\n")
""".replace("PATIENCE", str(PATIENCE)),
}
CONFIG = """\
[supervisord]
environment=OUT="%(ENV_OUT)s",MY_COUNT=2,MY_SHARED="a, b"
directory=%(here)s/home
umask=027
minfds=1500
logfile=%(ENV_OUT)s/supervisord.log
pidfile=%(ENV_OUT)s/pid
childlogdir=%(ENV_OUT)s

[unix_http_server]
file=%(ENV_OUT)s/sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface

[group:team]
programs=plain

[program:plain]
command=%(here)s/describe
environment=MY_NAME=plain

[program:shard]
command=%(here)s/describe
environment=MY_NAME=shard%(process_num)d,MY_SHARED=own
process_name=s%(process_num)02d
numprocs=%(ENV_MY_COUNT)s
directory=%(here)s
umask=002
"""
BEHAVIOURS = """
[program:alternate]
command=%(here)s/alternate
redirect_stderr=true
stdout_logfile=%(ENV_OUT)s/alternate

[program:hopeless]
command=%(here)s/count hopeless 1 99 0
startsecs=100
startretries=2

[program:crashy]
command=%(here)s/count crashy 1 3 1.2
startretries=1

[program:clean]
command=%(here)s/count clean 0 99 0
startsecs=0

[program:always]
command=%(here)s/count always 0 3 0
startsecs=0
startretries=1
autorestart=true

[program:never]
command=%(here)s/count never 1 99 0
startsecs=0
autorestart=false

[program:alone]
command=%(here)s/family alone

[program:group]
command=../family group
stopsignal=USR1
stopasgroup=true
"""
DESCRIBED = ("plain", "shard0", "shard1")


def lines(path):
    return path.read_text().count("\n") if path.exists() else 0


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


class Both:
    def __init__(self, node):
        self.node, self.theirs, self.ours = node, node.dir / "theirs", node.dir / "ours"
        transport = SupervisorTransport(serverurl=f"unix://{self.theirs}/sock")
        self.supervisord = xmlrpc.client.ServerProxy("http://localhost", transport).supervisor

    def described(self, name):
        until(lambda: lines(self.theirs / name) and lines(self.ours / name), name)
        return [json.loads((folder / name).read_text()) for folder in (self.theirs, self.ours)]


@contextlib.contextmanager
def running(config):
    with contextlib.closing(Node()) as node:
        for name, text in SCRIPTS.items():
            node.write(name, text.encode(), 0o755)
        for name in ("theirs", "ours", "home"):
            (node.dir / name).mkdir()
        path, both = node.write("supervisord.conf", config), Both(node)
        node.configure(node.cli("import", "supervisord", path, env={**node.env, "OUT": str(both.ours)}).stdout)
        checked = node.instard("--check")
        assert checked.returncode == 0, checked
        process = subprocess.Popen(
            [BIN / "supervisord", "-c", path],
            env={**node.env, "OUT": str(both.theirs)},
            cwd=Path.home(),
            umask=0o022,
            preexec_fn=few_files,
        )
        try:
            node.start()
            until(lambda: lines(both.theirs / "pid"), "supervisord")
            yield both
        finally:
            if (both.theirs / "pid").exists():
                both.supervisord.shutdown()
                until(lambda: not (both.theirs / "pid").exists(), "supervisord to end")
            process.wait(PATIENCE)


@pytest.fixture(scope="module")
def both(daemons):
    with running(CONFIG + BEHAVIOURS) as both:
        yield both


@pytest.mark.parametrize("name", DESCRIBED)
def test_environment_directory_umask_and_limits(both, name):
    theirs, ours = both.described(name)
    assert ours == theirs and ours["files"] == 1500


def test_redirected_streams_keep_their_order(both):
    until(lambda: lines(both.theirs / "alternate") == both.node.output("alternate").count(b"\n") == 400)
    assert both.node.output("alternate") == (both.theirs / "alternate").read_bytes()


def test_a_reconfigure_a_rollback_or_a_crash_changes_nothing_that_follows(both):
    pid = until(lambda: both.node.client.get_job("plain:0").pid)
    both.node.client.reconfigure()
    both.node.roll_back()
    both.node.kill_daemon()
    assert both.node.client.get_job("plain:0").pid == pid


@pytest.mark.parametrize(
    ("name", "state", "starts"), [("hopeless", "FATAL", 3), ("clean", "EXITED", 1), ("never", "EXITED", 1)]
)
def test_it_gives_up_when_supervisord_does(both, name, state, starts):
    until(lambda: both.supervisord.getProcessInfo(name)["statename"] == state)
    until(lambda: both.node.client.list_services(name)[0].state in ("failed", "exited"))
    assert lines(both.ours / name) == lines(both.theirs / name) == starts


@pytest.mark.parametrize("name", ["crashy", "always"])
def test_it_goes_on_when_supervisord_does(both, name):
    """Each ends more often than startretries allows, but only after a good start."""
    until(lambda: lines(both.ours / name) == lines(both.theirs / name) == 3)


@pytest.mark.parametrize(
    ("name", "expected"), [("alone", "parent SIGTERM\nchild None\n"), ("group", "parent SIGUSR1\nchild SIGUSR1\n")]
)
def test_the_same_processes_get_the_same_stop_signal(both, name, expected):
    until(lambda: (both.theirs / name).exists() and (both.ours / name).exists())
    both.supervisord.stopProcess(name)
    both.node.client.stop_services(name)
    assert (both.ours / name).read_text() == (both.theirs / name).read_text() == expected


def test_under_nodaemon_its_directory_and_umask_reach_no_program(daemons):
    with running(CONFIG.replace("minfds", "nodaemon=true\nsilent=true\nminfds")) as both:
        theirs, ours = both.described("plain")
        assert ours == theirs and ours["umask"] == 0o022
