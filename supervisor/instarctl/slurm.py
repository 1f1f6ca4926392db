"""slurm: one of Slurm's commands, or links to them all."""

from __future__ import annotations

import argparse

from instarctl.output import Failure, UsageError
from instarslurm import COMMANDS, failure, link, main

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel


def slurm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("link", *COMMANDS), help="`link DIR` puts all of the others in that folder")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def slurm(channel: Channel, options: argparse.Namespace) -> int | None:
    if options.host or options.json or options.is_relayed:
        raise UsageError("Slurm's commands work on this node alone, and print no JSON")
    if options.action != "link":
        return main.run(options.action, options.words, channel.path)
    if len(options.words) != 1 or options.words[0].startswith("-"):
        raise UsageError("link takes one folder, such as ~/.local/bin")
    try:
        link.link(options.words[0])
    except failure.Failure as error:
        raise Failure(str(error)) from None
    return None
