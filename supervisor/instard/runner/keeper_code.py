"""The keeper's code, and starting a keeper from it."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import trio

from instar import __version__
from instard import keeper, linux
from instard.archive import Archive
from instard.cgroups.site import instance_name
from instard.errors import LoadError
from instard.keeper.main import command

_ENTRY = """\
import sys
if sys.argv[2] == "--self-check":
    from instard.keeper.selfcheck import self_check
    sys.exit(self_check(sys.argv[3]))
from instard.keeper.main import main
sys.exit(main({version!r}, {code!r}, {instance!r}))
"""


class KeeperCode(Archive):
    def __init__(self, state_dir: str) -> None:
        super().__init__([*(f"{name}.py" for name in keeper.SHARED_MODULES), "keeper/*.py"])
        self._state_dir = state_dir
        self.folder = os.path.join(state_dir, "keeper")
        self._checked = False

    def running_pid(self) -> int | None:
        try:
            with open(os.path.join(self.folder, "lock")) as lock:
                return linux.lock_holder(lock.fileno())
        except OSError:
            return None

    def strays(self) -> list[int]:
        """Keepers of ours by the name of their folder. One in another mount namespace is harmless to signal."""
        pids = []
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                # The name comes first, as reading the command line of a stranger can block.
                is_keeper = Path(f"/proc/{pid}/comm").read_bytes() == b"instar-keeper\n"
                if is_keeper and os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                    words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
                    pids += [int(pid)] if os.fsencode(self._state_dir) in words else []
        return pids

    def archive(self) -> contextlib.AbstractContextManager[int]:
        entry = _ENTRY.format(version=__version__, code=self.digest, instance=instance_name(self._state_dir))
        return self.open("instar-keeper", entry)

    async def self_check(self) -> None:
        if self._checked:
            return
        shutil.rmtree(scratch := os.path.join(self.folder, "check"), ignore_errors=True)
        with self.archive() as archive:
            check = command(self.python, archive, "--self-check", scratch)
            result = await trio.run_process(check, pass_fds=[archive], capture_stderr=True, check=False)
        shutil.rmtree(scratch, ignore_errors=True)
        if result.returncode:
            output = result.stderr.decode(errors="replace")
            raise LoadError("keeper", f"the keeper's new code fails its self-check ({result.returncode}):\n{output}")
        self._checked = True

    async def start(self) -> None:
        """Returns once a keeper listens, or has failed to. Of two that start at once, one leaves."""
        os.makedirs(self._state_dir, 0o700, exist_ok=True)
        os.makedirs(self.folder, 0o700, exist_ok=True)
        with self.archive() as archive, open(os.path.join(self.folder, "keeper.log"), "ab") as log:
            await trio.run_process(
                command(self.python, archive, self._state_dir),
                stdin=subprocess.DEVNULL,
                capture_stdout=True,
                stderr=log,
                pass_fds=[archive],
                start_new_session=True,
                check=False,
            )
