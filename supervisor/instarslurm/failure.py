"""How a command says no."""

import os

from instar.errors import NoDaemon, NoSuchJob
from instar.text import printable

BAD_OPTION = 255  # The status of sbatch, srun and salloc for an option that they cannot read.
NO_SUCH_JOB = "Invalid job id specified"  # Tools look for these words.


class Failure(Exception):
    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class BadOption(Failure):
    """The command line cannot be read."""


def explain(error: Exception) -> str:
    if isinstance(error, NoDaemon):
        return f"{error}\nstart one with `instard --detach`, or set INSTAR_DIR"
    return f"{NO_SUCH_JOB}: {error}" if isinstance(error, NoSuchJob) else str(error)


def say(command: str, message: str) -> None:
    """In one write, as tasks may share the stream. If that fails, it changes neither the work nor our status."""
    text = "".join(f"{command}: {printable(line)}\n" for line in message.split("\n"))
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.write(2, text.encode())
    except OSError:
        pass
