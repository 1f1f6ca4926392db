"""top: checks that it can run, and hands over to `instartop`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys

from instarctl import signals
from instarctl.output import VERDICT_UNKNOWN, Failure, UsageError, complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel

_INSTEAD = "use `instar ps`, `instar services` or `instar events`"


def top(channel: Channel, options: argparse.Namespace) -> int:
    if options.json:
        raise UsageError(f"top has no --json; {_INSTEAD}")
    if not importlib.util.find_spec("textual"):
        raise Failure(f"top needs Textual, the extra `top`: {sys.executable} -m pip install 'textual>=6'")
    if not all(map(os.isatty, (0, 1, 2))) or os.environ.get("TERM") == "dumb":
        raise Failure(f"top needs a terminal for its input and output; without one, {_INSTEAD}")
    status = channel.call("Status")  # Until the screen is taken, errors print and ssh can ask about a host's key.
    channel.close()
    if options.host:
        from instar._ssh import forbid_prompts

        forbid_prompts()
    from instartop._app import run

    ending = run(options.socket, options.dir, options.host, status)
    for message in (*ending.refused, *ending.unknown):
        complain(message)
    if ending.signum:
        return signals.die_at_exit(ending.signum)
    if ending.has_failed or ending.refused:
        return 1
    return VERDICT_UNKNOWN if ending.unknown else 0
