"""Slurm's commands on a node, and the scenarios whose answers are compared with the real Slurm's."""

import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.harness import PATIENCE, ROOT

SCENARIOS = sorted((ROOT / "tests/slurm/scenarios").glob("*.sh"))
# As large as the reference. No job is kept from these devices, so any will do.
CONFIG = """
[queue]
cpus = 16
memory = "8G"
[gpus]
devices = ["/dev/full", "/dev/zero", "/dev/random", "/dev/urandom"]
enforce = false
[jobs]
grace = "3s"
"""
_VARYING = {
    rf"(?<![\w-]){re.escape(socket.gethostname().partition('.')[0])}(?![\w]) *": "NODE ",
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d": "YYYY-MM-DDTHH:MM:SS",
    r"(?m)^\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}$": "DATE",
    r"(?<= )0:[0-5]\d(?= +\S)": "0:00",  # How long a job has run. An exit code ends its line.
}


class Slurm:
    """A started node with the commands linked."""

    def __init__(self, node, config=""):
        node.backend = "auto"  # The one with the most controllers.
        node.configure(config + CONFIG)
        self.node = node.start()
        if missing := {"cpu", "memory"} - set(node.status().cgroup.controllers):
            pytest.skip(f"this host has no {min(missing)} controller for jobs")
        self.work, links = node.dir / "work", node.dir / "links"
        self.work.mkdir(mode=0o777)
        node.cli("slurm", "link", links)
        ours = {name: value for name, value in node.env.items() if not name.startswith(("SLURM", "SBATCH", "SRUN"))}
        self.env = {**ours, "PATH": f"{links}:{ours['PATH']}"}

    def popen(self, *command, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell starts the tests with SIGINT ignored if they run in the background.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, **{"cwd": self.work, "env": self.env, **streams, **options})

    def run(self, *command, status=0, input=None, **options):
        process = self.popen(*command, **({} if input is None else {"stdin": subprocess.PIPE}), **options)
        out, err = process.communicate(input, timeout=PATIENCE)
        assert process.returncode == status, (process.returncode, out, err)
        assert "Traceback" not in str(err)
        return subprocess.CompletedProcess(command, status, out, err)

    def sbatch(self, script, *options):
        return self.run("sbatch", "--parsable", *options, "--wrap", script).stdout.strip()

    def output(self, id):
        path = self.work / f"slurm-{id}.out"
        return path.read_text() if path.exists() else ""


def transcript(scenario, env, prefix=()):
    """What the scenario prints on a fresh cluster, without what varies from run to run."""
    with tempfile.TemporaryDirectory(prefix="instar-test-") as folder:
        script = f"source {ROOT}/tests/slurm/prelude.sh; source {scenario}"
        command = [*prefix, "bash", "-c", script]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        env = {**env, "LC_ALL": "C", "PATIENCE": str(int(PATIENCE * 4))}
        text = subprocess.run(command, cwd=folder, env=env, text=True, timeout=900, **streams).stdout
        text = text.replace(str(Path(folder).resolve()), "DIR")
    for varying, fixed in _VARYING.items():
        text = re.sub(varying, fixed, text, flags=re.MULTILINE)
    return text
