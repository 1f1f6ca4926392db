"""Cuts the guest's power, just after two daemons have acknowledged calls: one that syncs, and one that does not."""

import subprocess
from pathlib import Path

from instar.client import Client

JOBS = 20


def start(sync):
    folder = Path(f"/var/tmp/sync-{sync}")
    folder.mkdir(exist_ok=True)
    (folder / "instar.toml").write_text(f'[store]\nsync = {sync}\n[cgroup]\nbackend = "none"\nsystemd_scope = false')
    subprocess.run(["instard", "--detach", "--dir", folder], check=True)
    return Client(dir=folder)


def main():
    subprocess.run(["systemctl", "disable", "--quiet", "instar"], check=True)  # The next boot has no use for it.
    clients = start("true"), start("false")
    for client in clients:
        client.drain()
    Path("/mnt/control/status").write_text("194\n")  # The host then boots it again.
    subprocess.run(["sync"], check=True)
    for client in clients:
        for _ in range(JOBS):
            last = client.submit(["true"])
        client.cancel(last)
    Path("/proc/sysrq-trigger").write_text("b")  # QEMU exits on the spot, and the page cache goes with it.


if __name__ == "__main__":
    main()
