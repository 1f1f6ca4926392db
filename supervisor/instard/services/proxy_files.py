"""The folder with each proxy's config and control socket."""

import contextlib
import os
from collections.abc import Collection

from instard.config import haproxy as program
from instard.model.service import Shape
from instard.services import haproxy


class ProxyFiles:
    def __init__(self, state_dir: str, chosen_program: str | None) -> None:
        self.folder = os.path.join(state_dir, "proxies")
        self._chosen_program = chosen_program

    def prepare(self, shape: Shape, job: str) -> list[str]:
        """Returns the command, which runs in `folder`. Raises OSError or ValueError."""
        command = [program.find(self._chosen_program), "-f", f"{job}.cfg"]
        os.makedirs(self.folder, exist_ok=True)
        os.chmod(self.folder, 0o711)  # HAProxy is inside it when it drops root. The control socket has its own mode.
        with open(f"{self.folder}/{job}.cfg", "w") as file:
            file.write(haproxy.config(shape, job))
        return command

    def keep_only(self, jobs: Collection[str]) -> None:
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):
                if name.partition(".")[0] not in jobs:
                    os.unlink(f"{self.folder}/{name}")
