"""`instar status` against `supervisorctl status`, from the same Python, in turn."""

import contextlib
import subprocess

import rig

ROUNDS = 30
SUPERVISORD = """
[supervisord]
nodaemon = true
silent = true
logfile = %(here)s/supervisord.log
pidfile = %(here)s/supervisord.pid
childlogdir = %(here)s
[unix_http_server]
file = %(here)s/supervisor.sock
[supervisorctl]
serverurl = unix://%(here)s/supervisor.sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
"""
SLEEP = "[program:sleep]\ncommand = sleep 3600\nstartsecs = 0\n"


@contextlib.contextmanager
def supervisord(folder, program=SLEEP):
    """Gives its pid and its status command."""
    (config := folder / "supervisord.conf").write_text(SUPERVISORD + program)
    status = [rig.BIN / "supervisorctl", "-c", config, "status"]
    with subprocess.Popen([rig.BIN / "supervisord", "-c", config]) as peer:
        try:
            rig.until(lambda: subprocess.run(status, capture_output=True).returncode == 0)
            yield peer.pid, status
        finally:
            peer.terminate()


def main():
    with rig.instance() as (folder, client), supervisord(folder) as (_, theirs):
        client.submit(["sleep", "3600"])
        ours = [rig.BIN / "instar", "--dir", folder, "status"]
        times = rig.in_turn(ROUNDS, lambda: rig.quietly(ours), lambda: rig.quietly(theirs))
    rig.report("instar status against supervisorctl status", *(each * 1000 for each in times), "ms", "at most 0.25")
