"""The keeper's code, read once at load.

A keeper is started or upgraded from this copy, never from the disk. So the code that passed the
self-check is the code that runs, and a broken package on disk cannot keep us from replacing a keeper.
"""

import contextlib
import encodings.cp437  # noqa: F401 (zipfile imports it lazily)
import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import trio

from instar import __version__
from instard import keeper, linux
from instard.cgroups.site import instance_name
from instard.errors import LoadError
from instard.keeper.main import command

_PACKAGE = Path(keeper.__file__).parent.parent
_ENTRY = """\
import sys
if sys.argv[2] == "--self-check":
    from instard.keeper.selfcheck import self_check
    sys.exit(self_check(sys.argv[3]))
from instard.keeper.main import main
sys.exit(main({version!r}, {code!r}, {instance!r}))
"""


class KeeperCode:
    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self.folder = os.path.join(state_dir, "keeper")
        self.python = os.path.realpath(sys.executable)
        paths = [
            *(_PACKAGE / f"{name}.py" for name in keeper.SHARED_MODULES),
            *sorted(_PACKAGE.glob("keeper/*.py")),
        ]
        self._files = {str(path.relative_to(_PACKAGE.parent)): path.read_bytes() for path in paths}
        identity = [
            __version__.encode(),
            os.fsencode(self.python),
            sys.version.encode(),
            *self._files.values(),
        ]
        self.digest = hashlib.sha256(b"\0".join(identity)).hexdigest()[:16]
        self._checked = False

    def running_pid(self) -> int | None:
        try:
            with open(os.path.join(self.folder, "lock")) as lock:
                return linux.lock_holder(lock.fileno())
        except OSError:
            return None

    @contextlib.contextmanager
    def archive(self) -> Iterator[int]:
        entry = _ENTRY.format(version=__version__, code=self.digest, instance=instance_name(self._state_dir))
        with open(linux.memory_file("instar-keeper"), "w+b") as file:
            with zipfile.ZipFile(file, "w") as zipped:
                for name, content in {**self._files, "__main__.py": entry.encode()}.items():
                    zipped.writestr(zipfile.ZipInfo(name), content)
            file.flush()
            yield file.fileno()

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
