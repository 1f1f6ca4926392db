"""Unmodified workflow tools on the Slurm commands, with a reconfigure while their jobs run.

`make test-tools` installs the tools and runs this. With SLURM=real it runs on Debian's Slurm instead, which shows
that the workflows and what is expected of them are right.
"""

import contextlib
import ipaddress
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.harness import ENV, PATIENCE, ROOT, until
from tests.support.real_slurm import RealSlurm

TOOLS = ROOT / os.environ.get("INSTAR_TEST_TOOLS", ".venv-tools") / "bin"
WORKFLOWS = Path(__file__).parent / "workflows"
WORKFLOW_PATIENCE = 4 * PATIENCE

pytestmark = [
    pytest.mark.skipif(not TOOLS.exists(), reason="`make test-tools` installs the tools"),
    pytest.mark.timeout(3 * WORKFLOW_PATIENCE),
]


class OnInstar:
    prefix = ()

    def __init__(self, node):
        node.configure('[queue]\ncpus = 16\nmemory = "8G"')
        node.start().cli("slurm", "link", node.dir / "bin")
        self._node = node
        self.env = {**node.env, "PATH": f"{node.dir}/bin:{ENV['PATH']}"}

    def _running(self):
        jobs = self._node.client.iter_jobs(states=["running"], tasks=True)
        return {(job.id, job.run, job.pid) for job in jobs if job.pid}

    def reconfigure(self):
        before, running = self._node.status(), self._running()
        self._node.client.reconfigure()
        after = self._node.status()
        assert after.generation == before.generation + 1
        assert after.pid != before.pid
        assert running
        assert running <= self._running()


class OnSlurm:
    def __init__(self, slurm):
        self._slurm, self.prefix, self.env = slurm, slurm.prefix, slurm.env

    def reconfigure(self):
        self._slurm.run("scontrol", "reconfigure", check=True)


class Workflows:
    """Runs a workflow in `folder`. Its tasks wait in workflows/gate.py until the cluster has been reconfigured."""

    def __init__(self, cluster, folder):
        self._cluster, self.folder = cluster, folder
        self._env = {
            **cluster.env,
            "PATH": f"{TOOLS}:{cluster.env['PATH']}",
            "PYTHONPATH": str(WORKFLOWS),
            "HOME": str(folder),  # The tools keep caches and look for settings there.
            "GATE": str(folder / "gate"),
        }

    def run(self, *command, at_gate):
        """Reconfigures once `at_gate` tasks are waiting. Returns the workflow's result.json."""
        gate = self.folder / "gate"
        gate.mkdir()
        with self._started(command) as tool:
            give_up = time.monotonic() + WORKFLOW_PATIENCE
            while len(list(gate.iterdir())) < at_gate:
                assert tool.poll() is None, "the tool ended before its tasks reached the gate"
                assert time.monotonic() < give_up, "the tasks did not reach the gate"
                time.sleep(0.05)
            assert [address for address in self._listeners() if not address.is_loopback] == []
            self._cluster.reconfigure()
            (gate / "open").touch()
            assert tool.wait(WORKFLOW_PATIENCE) == 0
        until(lambda: not self._ask("squeue", "--noheader"), "the queue to empty")
        return json.loads((self.folder / "result.json").read_text())

    def script(self, name, *arguments, at_gate):
        return self.run("python", WORKFLOWS / name, *arguments, at_gate=at_gate)

    def assert_states(self, *expected):
        """How all jobs ended, in any order. Slurm's accounting lags behind its queue."""

        def states():
            rows = self._ask("sacct", "--allocations", "--noheader", "--parsable2", "--format=State").splitlines()
            return sorted(row.split()[0] for row in rows)

        def has_settled():
            ended = [state for state in states() if state not in ("PENDING", "RUNNING", "REQUEUED")]
            return len(ended) >= len(expected)

        until(has_settled, "the accounts to settle")
        assert states() == sorted(expected)

    def _ask(self, *command):
        return subprocess.check_output([*self._cluster.prefix, *command], env=self._env, text=True, timeout=PATIENCE)

    @contextlib.contextmanager
    def _started(self, command):
        options = {"cwd": self.folder, "env": self._env, "stdin": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen([*self._cluster.prefix, *command], **options) as tool:
            try:
                yield tool
            except BaseException:
                self._print_logs()
                raise
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(tool.pid, signal.SIGKILL)

    def _print_logs(self):
        for path in sorted(self.folder.rglob("*")):
            if path.suffix in (".out", ".err", ".log", ".stdout", ".stderr") and path.is_file():
                print(f"== {path}\n{path.read_text(errors='replace')[-3000:]}")

    def _listeners(self):
        """Where the workflow's processes listen on this host. The real Slurm's network is not the host's."""
        for line in subprocess.check_output(["ss", "-Hlnptu"], text=True).splitlines():
            folders = []
            for pid in re.findall(r"pid=(\d+)", line):
                with contextlib.suppress(OSError):
                    folders.append(Path(f"/proc/{pid}/cwd").readlink())
            if any(folder.is_relative_to(self.folder) for folder in folders):
                host = line.split()[4].rpartition(":")[0].partition("%")[0].strip("[]")
                address = ipaddress.ip_address(host.replace("*", "::"))
                yield getattr(address, "ipv4_mapped", None) or address


@pytest.fixture
def workflows(make_node, tmp_path):
    if os.environ.get("INSTAR_TEST_SLURM") == "real":
        # With the default tracking, a Dask worker outlives its cancelled job.
        with RealSlurm(credential_seconds=10, ProctrackType="proctrack/pgid") as slurm:
            yield Workflows(OnSlurm(slurm), tmp_path)
    else:
        yield Workflows(OnInstar(make_node("auto")), tmp_path)  # The backend with the most controllers.


# The two that spend longest waiting come first, so that the others run meanwhile.
def test_submitit_checkpoints_on_the_warning_and_resumes_under_the_same_id(workflows):
    result = workflows.script("submitit_checkpoint.py", at_gate=1)
    first, second = {"job": result["job"], "restarts": 0}, {"job": result["job"], "restarts": 1}
    assert result["runs"] == [{**first, "from": 0}, {**second, "from": 50}]
    assert result["total"] == sum(range(100))
    assert re.findall(r"^summing from (\d+)$", result["stdout"], re.MULTILINE) == ["0", "50"]
    assert "this job is timed-out" in result["stderr"]
    workflows.assert_states("COMPLETED")


def test_snakemake_scatters_and_gathers(workflows):
    options = ["--executor=slurm", "--jobs=2", "--slurm-init-seconds-before-status-checks=2"]
    result = workflows.run("snakemake", "--snakefile", WORKFLOWS / "Snakefile", *options, at_gate=2)
    assert result == {"total": sum(range(1, 11)) + sum(range(1, 101)), "cpus": 2}
    workflows.assert_states(*["COMPLETED"] * 3)


def test_dask_computes_on_workers_that_it_scales_up_and_down(workflows):
    result = workflows.script("dask_cluster.py", at_gate=2)
    assert result["total"] == sum(number**2 for number in range(20))
    assert len(set(result["jobs_before"])) == 2
    assert result["jobs_after"] == result["jobs_before"]


def test_parsl_runs_apps_in_a_block(workflows):
    result = workflows.script("parsl_apps.py", at_gate=2)
    assert result == {"total": sum(number**2 for number in range(6)), "echoed": "55\n", "block": "RUNNING"}
    workflows.assert_states("CANCELLED")


def test_submitit_maps_a_throttled_array(workflows):
    result = workflows.script("submitit_array.py", at_gate=2)
    array = result["ids"][0].partition("_")[0]
    assert result["ids"] == [f"{array}_{index}" for index in range(4)]
    assert result["states_at_gate"] == ["RUNNING", "RUNNING", "PENDING", "PENDING"]
    assert result["values"] == [{"id": id, "quotient": 12 // n} for n, id in enumerate(result["ids"][:3], 1)]
    assert "ZeroDivisionError" in result["error"]
    workflows.assert_states(*["COMPLETED"] * 3, "FAILED")


def test_hydra_sweeps_a_grid(workflows):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.array_parallelism=2", "hydra.launcher.mem_gb=1"]
    grid = ["+base=2,3", "+power=4,5"]
    result = workflows.script("hydra_sweep.py", "--multirun", *launcher, *grid, at_gate=2)
    assert result == {"0": 2**4, "1": 2**5, "2": 3**4, "3": 3**5}
    workflows.assert_states(*["COMPLETED"] * 4)


def test_psij_follows_jobs_that_succeed_fail_and_are_cancelled(workflows):
    result = workflows.script("psij_jobs.py", at_gate=4)
    assert result == {
        "ranks": {"state": "COMPLETED", "exit_code": 0, "output": ["rank 0 of 2", "rank 1 of 2"]},
        "failing": {"state": "FAILED", "exit_code": 3, "output": []},
        "endless": {"state": "CANCELED", "exit_code": None, "output": []},
    }
