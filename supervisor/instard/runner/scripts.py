"""The copies of scripts that jobs run. The store has the text, so a copy can be made again at each launch.

They lie beside the daemon's socket, as other users cannot enter the state folder.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable

from instar.messages import Job
from instar.text import from_wire, to_wire


class Scripts:
    def __init__(self, run_dir: str) -> None:
        self.folder = os.path.join(run_dir, "instar-scripts")

    def _folder_of(self, job: Job) -> str:
        """An id can come again after the store was lost."""
        id = job.id if job.array_index is None else job.parent
        return os.path.join(self.folder, f"{id}-{hashlib.sha256(repr(job.submitted_at).encode()).hexdigest()[:8]}")

    def command(self, job: Job, script: bytes) -> list[str]:
        """We read the #! line as the kernel would, since /run is often mounted noexec. Raises OSError."""
        folder = self._folder_of(job)
        path = os.path.join(folder, os.path.basename(os.fsdecode(from_wire(job.command[0]))))
        if not os.path.exists(path):
            for each in (self.folder, folder):
                os.makedirs(each, exist_ok=True)
                os.chmod(each, 0o711)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{folder}.draft")
            with open(os.open(f"{folder}.draft", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o500), "wb") as file:
                file.write(script)
                os.fchown(file.fileno(), job.uid, -1)
            os.replace(f"{folder}.draft", path)
        return [*map(to_wire, interpreter_of(script)), to_wire(path), *job.command[1:]]

    def remove(self, job: Job) -> None:
        shutil.rmtree(self._folder_of(job), ignore_errors=True)

    def keep_only(self, is_unfinished: Callable[[str], bool]) -> None:
        """A crash can come between the end of a job and the removal of its copy."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):
                if not is_unfinished(name.partition("-")[0]):
                    shutil.rmtree(os.path.join(self.folder, name), ignore_errors=True)


def interpreter_of(script: bytes) -> list[bytes]:
    line = script.partition(b"\n")[0]
    return line[2:].strip().split(None, 1) if line.startswith(b"#!") else [b"/bin/sh"]
