"""A state folder on a disk that a test can fill."""

import contextlib
import subprocess
from pathlib import Path

import pytest

REWIND = """
import sqlite3, sys
sys.exit(sqlite3.connect(sys.argv[1], timeout=60).execute("PRAGMA wal_checkpoint(RESTART)").fetchone()[0])
"""


@pytest.fixture
def cramped(idle):
    """Starts the node with its state on a small disk, and gives the path of a file there."""
    state, mount = idle.dir / "state", ["unshare", "--mount", "sh", "-c"]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    state.mkdir()

    def start():
        idle.start(*mount, f'mount -t tmpfs -o size=16m,mode=700 none {state} && exec "$0"')
        return Path(f"/proc/{idle.front.pid}/root{state}/filler")

    yield start
    idle.cli("shutdown", "--kill")


def fill(filler):
    with contextlib.suppress(OSError):
        filler.write_bytes(bytes(16 << 20))
