"""Memory against supervisord, and wake-ups when idle."""

import re
import time
from pathlib import Path

import rig
from status import supervisord

JOBS, IDLE_SECONDS = 1000, 30


def pss_kib(*pids):
    return sum(int(re.search(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) for pid in pids)


def wake_ups(*pids):
    statuses = (path.read_text() for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(int(count) for text in statuses for count in re.findall(r"ctxt_switches:\s+(\d+)", text))


def zygotes(keeper):
    children = Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split()
    return [pid for pid in children if Path(f"/proc/{pid}/comm").read_text() == "instar-zygote\n"]


def main():
    with rig.instance() as (folder, client), supervisord(folder) as (peer, _):
        client.wait(client.submit(["true"]))
        status = client.status()
        ours = status.front_pid, status.pid, status.keeper_pid
        busy = pss_kib(*ours, *zygotes(status.keeper_pid))
        rig.report("PSS just after a launch against supervisord", busy / 1024, pss_kib(peer) / 1024, "MiB", "none")
        rig.until(lambda: not zygotes(status.keeper_pid))
        idle = pss_kib(*ours)
        rig.report("idle PSS against supervisord", idle / 1024, pss_kib(peer) / 1024, "MiB", "at most 2.5")
        print("  of which front, daemon, keeper:", *(f"{pss_kib(pid) / 1024:.1f}" for pid in ours))
        for _ in range(JOBS):
            client.submit(["sleep", "3600"])
        rig.until(lambda: client.status().jobs["running"] == JOBS)
        print(f"PSS for each running job: {(pss_kib(*ours) - idle) / JOBS:.1f} KiB (target: at most 10)")
        before = wake_ups(*ours)
        time.sleep(IDLE_SECONDS)
        rate = (wake_ups(*ours) - before) / IDLE_SECONDS
        print(f"idle with {JOBS} jobs: {rate:.2f} wake-ups a second (target: under 1)")
