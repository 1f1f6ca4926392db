"""What `instar top` costs, itself and the daemon, while 1,000 jobs run and nothing changes. It runs in tmux."""

import os
import subprocess
import time
from pathlib import Path

import rig

JOBS, COLUMNS, ROWS = 1000, 160, 50
SETTLE_SECONDS = 10


def cpu_seconds(pid):
    """Of all its threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def shares(seconds, *pids):
    """For each, the percentage of a core."""
    began, before = time.monotonic(), list(map(cpu_seconds, pids))
    time.sleep(seconds)
    passed = time.monotonic() - began
    return [100 * (cpu_seconds(pid) - used) / passed for pid, used in zip(pids, before, strict=True)]


def main(seconds="120"):
    with rig.loaded(JOBS) as (folder, client):

        def tmux(*arguments):
            command = ["tmux", "-u", "-f", os.devnull, "-S", folder / "tmux", *arguments]
            return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

        def is_current():
            screen = tmux("capture-pane", "-p")
            return f"{JOBS} running" in screen and "away" not in screen

        daemon = client.status().pid
        (alone,) = shares(SETTLE_SECONDS, daemon)
        tmux("new-session", "-d", "-x", str(COLUMNS), "-y", str(ROWS), rig.BIN / "instar", "--dir", folder, "top")
        try:
            rig.until(is_current)
            top = int(tmux("display-message", "-p", "#{pane_pid}"))
            time.sleep(SETTLE_SECONDS)
            ours, daemons = shares(float(seconds), top, daemon)
            assert is_current()
        finally:
            tmux("kill-server")
    print(f"top with {JOBS} jobs, at {COLUMNS} by {ROWS}: {ours:.1f}% of a core (target: under 5)")
    print(f"  the daemon meanwhile: {daemons:.1f}% of a core, against {alone:.1f}% without top", flush=True)
