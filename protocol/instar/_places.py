"""Where an instance lives. The daemon and its clients must agree on this."""

from __future__ import annotations

import os

SYSTEM_RUN_DIR = "/run/instar"
SOCKET_NAME = "instar.sock"
_MAX_ADDRESS = 107


def xdg_dir(variable: str, fallback: str) -> str:
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(fallback), "instar")


def user_run_dirs() -> list[str]:
    """Where this user's own instance may have its socket; a new one takes the first.

    cron and sudo leave XDG_RUNTIME_DIR unset, and must still find what a login started, and the
    other way round.
    """
    runtimes = (os.environ.get("XDG_RUNTIME_DIR", ""), f"/run/user/{os.geteuid()}")
    found = [os.path.join(base, "instar") for base in runtimes if _is_ours(base)]
    return [*found, os.path.join(xdg_dir("XDG_STATE_HOME", "~/.local/state"), "run")]


def _is_ours(folder: str) -> bool:
    try:
        return os.path.isabs(folder) and os.stat(folder).st_uid == os.geteuid()
    except OSError:
        return False


def find_socket(socket: str | None = None, folder: str | None = None) -> str:
    if not socket and not folder:
        socket, folder = os.environ.get("INSTAR_SOCKET"), os.environ.get("INSTAR_DIR")
    if socket:
        return os.path.abspath(socket)
    if folder:
        return os.path.abspath(os.path.join(folder, SOCKET_NAME))
    own = user_run_dirs() if os.geteuid() else []
    choices = [os.path.join(place, SOCKET_NAME) for place in (*own, SYSTEM_RUN_DIR)]
    return next(filter(os.path.exists, choices), choices[0])


class ShortAddress:
    """A name for a Unix socket that fits `sun_path`, however long its folder's path is."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._folder: int | None = None

    def __enter__(self) -> str:
        if len(os.fsencode(self._path)) <= _MAX_ADDRESS:
            return self._path
        folder, name = os.path.split(self._path)
        self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        return f"/proc/self/fd/{self._folder}/{name}"

    def __exit__(self, *_: object) -> None:
        if self._folder is not None:
            os.close(self._folder)
