"""`make demo`: reconfigure a real daemon under a running job and busy clients, then break its config."""

import concurrent.futures
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from instar.client import Client

BIN = Path(sys.executable).parent


def show(program, *arguments, status=0):
    print(f"\n$ {program} {' '.join(arguments)}", flush=True)
    if (got := subprocess.run([BIN / program, *arguments]).returncode) != status:
        sys.exit(f"the demo expected exit status {status}, and got {got}")
    if status:
        print(f"(exit status {status})")


def keep_calling(path, done):
    """On one raw connection that never retries, so any cut or error ends the demo."""
    calls, daemons = 0, set()
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(str(path))
        while not done.wait(0.001):
            sock.sendall(b'{"method":"io.instar.Status"}\0')
            daemons.add(json.loads(sock.recv(1 << 16).rstrip(b"\0"))["parameters"]["pid"])
            calls += 1
    return calls, daemons


def tour(folder, client):
    show("instar", "submit", "--name", "long-job", "sleep", "600")
    show("instar", "run", "echo", "hello from a job")
    while (pid := client.get_job("1").pid) is None:  # Its start may be reported after the end of the short job.
        time.sleep(0.01)
    done = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_calling, folder / "instar.sock", done) for _ in range(3)]
        try:
            print("\n# Three clients now call without a break. Add a plugin:")
            shutil.copyfile(Path(__file__).with_name("audit.py"), folder / "audit.py")
            (folder / "instar.toml").write_text('[plugins.audit]\nuse = "./audit.py"\n')
            show("instar", "reconfigure")
            print("\n# Break the config:")
            (folder / "instar.toml").write_text('[plugins.audit]\nuse = "./audit.py"\n[queue]\nmax_runing = 8\n')
            show("instar", "reconfigure", status=1)
        finally:
            done.set()
        results = [each.result() for each in clients]
    show("instar", "ps")
    print("\n$ instar metrics | grep handoffs_total")
    print(*(line for line in client.metrics().splitlines() if line.startswith("instar_handoffs_total")), sep="\n")
    if (job := client.get_job("1")).state != "running" or job.pid != pid:
        sys.exit(f"the job did not survive: {job}")
    calls, daemons = sum(count for count, _ in results), set().union(*(pids for _, pids in results))
    print(f"\n{calls} calls were answered by {len(daemons)} daemons, and none failed. The job kept pid {pid}.")


def main():
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="instar-demo-") as folder, Client(dir=folder) as client:
        os.environ.pop("INSTAR_SOCKET", None)
        os.environ["INSTAR_DIR"] = folder
        show("instard", "--detach")
        try:
            tour(Path(folder), client)
        finally:
            show("instar", "shutdown", "--kill")


if __name__ == "__main__":
    main()
