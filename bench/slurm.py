"""The Slurm commands against Debian's Slurm with its default scheduler settings, and against instar's own commands.

usage: bench/run.py slurm[:CPUS[:TASKS[:JOBS]]]      it needs root

Both nodes state the same number of CPUs, whatever the machine has.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import rig

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.real_slurm import RealSlurm

MEMORY_MIB, ARRAY_ROUNDS, COMMAND_ROUNDS = 8192, 3, 40


class Side:
    """One set of the commands, working in a folder of its own."""

    def __init__(self, folder, env):
        self.folder, self.env = folder, env
        folder.mkdir()
        (folder / "task").write_text("#!/bin/sh\necho >>ended\n")
        (folder / "task").chmod(0o755)

    def run(self, *command):
        return subprocess.check_output(command, env=self.env, cwd=self.folder, stdin=subprocess.DEVNULL, text=True)

    def array(self, tasks):
        """Slurm's `sbatch --wait` looks ever more rarely, and calling squeue all along would slow the tasks down."""
        ended = self.folder / "ended"
        ended.write_text("")
        self.run("sbatch", f"--array=1-{tasks}", "task")
        while (count := ended.stat().st_size) < tasks:
            rig.until(lambda: ended.stat().st_size > count)
        rig.until(lambda: not self.run("squeue", "--noheader"))

    def completed(self):
        return self.run("sacct", "--allocations", "--noheader", "--format=State").split().count("COMPLETED")

    def fill(self, jobs):
        """One job takes the whole node, and the others wait for it."""
        self.run("sbatch", "--exclusive", "--wrap", "sleep 3600")
        rig.until(lambda: self.run("squeue", "--noheader", "--states=RUNNING"))
        for _ in range(jobs - 1):
            self.run("sbatch", "task")


def arrays(ours, theirs, cpus, tasks):
    times = rig.in_turn(ARRAY_ROUNDS, lambda: theirs.array(tasks), lambda: ours.array(tasks))
    for side in (ours, theirs):
        rig.until(lambda side=side: side.completed() == ARRAY_ROUNDS * tasks)
    what = f"an array of {tasks} short tasks on {cpus} CPUs, Slurm against instar"
    rig.report(what, *times, "s", "at least 10")


def compare(what, ours, theirs, command, native):
    sides = (lambda: ours.run(*command), lambda: ours.run(rig.BIN / "instar", *native), lambda: theirs.run(*command))
    our_ms, native_ms, their_ms = (seconds * 1000 for seconds in rig.in_turn(COMMAND_ROUNDS, *sides))
    rig.report(f"{what} against instar {native[0]}", our_ms, native_ms, "ms", "at most 1")
    rig.report(f"{what} against Slurm's", our_ms, their_ms, "ms", "none")


def commands(ours, theirs, jobs):
    for side in (ours, theirs):
        side.fill(jobs)
    for listing in (ours.run("squeue"), ours.run(rig.BIN / "instar", "ps"), theirs.run("squeue")):
        if len(listing.splitlines()) != 1 + jobs:
            raise RuntimeError(f"expected a header and {jobs} rows:\n{listing}")
    compare(f"squeue with {jobs} jobs", ours, theirs, ["squeue"], ["ps"])
    compare("sbatch", ours, theirs, ["sbatch", "task"], ["submit", "--cpus", "1", "./task"])


def measure(cpus, tasks, jobs):
    with rig.instance(f'[queue]\ncpus = {cpus}\nmemory = "{MEMORY_MIB}M"') as (folder, _):
        rig.quietly([rig.BIN / "instar", "slurm", "link", folder / "bin"])
        env = {name: value for name, value in os.environ.items() if name not in ("SLURM_CONF", "LD_LIBRARY_PATH")}
        env |= {"INSTAR_DIR": str(folder), "PATH": f"{folder}/bin:{env['PATH']}"}
        env.pop("INSTAR_SOCKET", None)
        ours, theirs = Side(folder / "ours", env), Side(folder / "theirs", os.environ)
        arrays(ours, theirs, cpus, tasks)
        commands(ours, theirs, jobs)


def main(cpus="16", tasks="500", jobs="1000"):
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        print("the comparison with Slurm needs root, on Debian")
        return
    # Measuring from inside Slurm's namespace spares its commands the cost of entering it.
    with RealSlurm(cpus=int(cpus), memory_mib=MEMORY_MIB, gpus=0) as slurm:
        subprocess.run([*slurm.prefix, sys.executable, __file__, cpus, tasks, jobs], env=slurm.env, check=True)


if __name__ == "__main__":
    measure(*map(int, sys.argv[1:]))
