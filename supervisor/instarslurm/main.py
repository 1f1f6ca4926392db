"""Runs the command that we were called as, and turns every failure into a message and an exit status."""

import atexit
import gc
import os
import signal
import sys

from instar import __version__
from instar._channel import Channel
from instar._places import find_socket
from instar._stdio import discard, prepare_streams
from instar.errors import InstarError, InvalidParameter, MethodNotFound
from instarslurm import COMMANDS, SLURM_VERSION
from instarslurm.connection import Connection
from instarslurm.failure import BAD_OPTION, BadOption, Failure, explain, say
from instarslurm.options import Asked

_SUBMITTERS = ("sbatch", "srun", "salloc")


def main() -> int:
    called_as, *words = sys.argv
    if (name := os.path.basename(called_as)) in COMMANDS:
        return run(name, words, find_socket())
    if words and words[0] in COMMANDS:
        return run(words[0], words[1:], find_socket())
    say(name, f"error: name one of {', '.join(COMMANDS)}; `instar slurm link DIR` makes commands of them")
    return 2


def run(name: str, words: list[str], socket: str) -> int:
    atexit.register(gc.freeze)  # Then the exit collects nothing, and is quicker.
    prepare_streams()
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    channel = Connection(socket)
    if "INSTAR_JOB_ID" in os.environ:  # A job runs on while the daemon is stopped, and must not fail for that.
        channel.expect_daemon()
    try:
        status = _dispatch(name, words, channel)
        sys.stdout.flush()
        return status
    except BadOption as error:
        say(name, f"error: {error}; see `{name} --help`")
        return BAD_OPTION if name in _SUBMITTERS else 1
    except Failure as error:
        say(name, f"error: {error}")
        return error.status
    except InstarError as error:
        say(name, f"error: {explain(error)}")
        return 1
    except OSError as error:
        discard(1)
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        say(name, f"error: {error.filename or 'cannot go on'}: {error.strerror}")
        return 1


def _dispatch(name: str, words: list[str], channel: Channel) -> int:
    module = __import__(f"instarslurm.{name}", fromlist=["*"])
    try:
        return int(module.main(channel, words) or 0)
    except (KeyError, InvalidParameter, MethodNotFound):
        if "maxTimeSeconds" in channel.call("Status"):
            raise
        raise Failure("the daemon is older than this command; run `instar reconfigure`") from None
    except Asked as asked:
        if asked.what == "version":
            print(f"slurm {SLURM_VERSION} (instar {__version__})")
        else:
            print(f"{(module.__doc__ or '').strip()}\n\n{asked.syntax.describe()}".strip())
        return 0
