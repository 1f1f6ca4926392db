"""A state folder on a disk that a test can fill, freeze or make unwritable."""

import contextlib
import subprocess
import tempfile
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


class Disk:
    """An ext4 file system at `folder`, which only `prefix` and what it starts can see."""

    def __init__(self, folder, megabytes=64):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile() as image:
            image.truncate(megabytes << 20)
            subprocess.run(["/sbin/mkfs.ext4", "-q", "-m0", "-b4096", image.name], check=True)
            script = f"mount -o loop {image.name} {folder} && chmod 700 {folder} && echo && read _"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._holder = subprocess.Popen(["unshare", "--mount", "sh", "-c", script], **pipes)
            if not self._holder.stdout.readline():
                self._holder.communicate()
                pytest.skip("cannot mount a loop device in a mount namespace")
        self.prefix = ["nsenter", "--mount", "--target", str(self._holder.pid)]
        self.path, self._folder = Path(f"/proc/{self._holder.pid}/root{folder}"), folder

    def run(self, *command):
        return subprocess.run([*self.prefix, *command], check=True, capture_output=True, text=True).stdout

    @contextlib.contextmanager
    def frozen(self):
        self.run("/sbin/fsfreeze", "--freeze", self._folder)
        try:
            yield
        finally:
            self.run("/sbin/fsfreeze", "--unfreeze", self._folder)

    @contextlib.contextmanager
    def unwritable(self, types):
        """Even for root. `types` is for find: d for the folders, and f for the files."""
        self.run("find", self._folder, "-type", types, "-exec", "chattr", "+i", "{}", "+")
        try:
            yield
        finally:
            self.run("find", self._folder, "-type", types, "-exec", "chattr", "-i", "{}", "+")

    @contextlib.contextmanager
    def full(self):
        with open(self.path / "filler", "wb", buffering=0) as filler:
            for size in (1 << 20, 4096):
                with contextlib.suppress(OSError):
                    while filler.write(bytes(size)):
                        pass
        try:
            yield
        finally:
            (self.path / "filler").unlink()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate(b"\n")
