"""Puts the commands in a folder, as links to the one program that they all are."""

import os
import sys

from instarslurm import COMMANDS
from instarslurm.failure import Failure

PROGRAM = "instar-slurm"


def _is_ours(path: str) -> bool:
    return os.path.islink(path) and os.path.basename(os.readlink(path)) == PROGRAM


def link(folder: str) -> None:
    """All of them, or none."""
    program = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), PROGRAM)
    if not os.access(program, os.X_OK):
        raise Failure(f"there is no program {program}; install instar again, and run its `instar` command")
    paths = [os.path.join(folder, name) for name in COMMANDS]
    if others := [path for path in paths if os.path.lexists(path) and not _is_ours(path)]:
        raise Failure(
            f"{others[0]} is not ours, so nothing was changed; choose another folder, and put it first in PATH"
        )
    try:
        os.makedirs(folder, exist_ok=True)
        for path in paths:
            draft = f"{path}.{os.getpid()}"  # A job that calls the command meanwhile must find it.
            os.symlink(program, draft)
            os.replace(draft, path)
    except OSError as error:
        raise Failure(f"cannot make the commands in {folder}: {error.strerror}") from None
