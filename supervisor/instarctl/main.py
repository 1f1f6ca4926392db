"""Finds the command, runs it, and turns every failure into a message and an exit status."""

import argparse
import atexit
import gc
import os
import signal
import sys

from instar import __version__
from instar._channel import Channel, ReaderGone
from instar._places import find_socket
from instar._stdio import discard, prepare_streams
from instar.errors import CallError, InstarError, NoDaemon
from instar.text import printable
from instarctl import signals, values
from instarctl.commands import ALIASES, COMMANDS, EXITS_AS_JOB, LOCAL, OWN_FAILURE, PRIVATE, REFUSED
from instarctl.output import Failure, UsageError, complain, piped_stdout, print_refusal

FAILED, NO_DAEMON, BROKEN_PIPE = 1, 3, 141
_PLACES = ("--socket", "--dir", "--host", "--nodelist", "-w", "--node-timeout")


def main(words: list[str] | None = None, *, is_relayed: bool = False) -> int:
    _hurry()
    try:
        return _run(words, is_relayed)
    except KeyboardInterrupt as error:
        return signals.die_at_exit(error.signum if isinstance(error, signals.Interrupted) else signal.SIGINT)


def _hurry() -> None:
    """A command is over in milliseconds, of which the interpreter's own housekeeping would take a quarter."""
    atexit.register(gc.freeze)  # Then the exit collects nothing.
    vars(argparse).update(_=lambda message: message)  # We have no translations to search the disk for.


def _run(words: list[str] | None, is_relayed: bool) -> int:
    prepare_streams()
    name, arguments = _find_command(sys.argv[1:] if words is None else words)
    module, parser = command_parser(name)
    # Otherwise a list of ids that may be empty would end at the first option, as in `signal TERM --all 12`.
    parse = parser.parse_known_intermixed_args if name == "signal" else parser.parse_known_args
    options, unknown = parse(arguments, argparse.Namespace(is_relayed=is_relayed))
    if unknown:
        hint = "; put -- before the arguments of the script" if getattr(options, "script", None) else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if options.host or options.nodelist:
        signals.unwind_on_signals()
    try:
        if options.nodelist is not None:
            status = _fan_out(name, arguments, options)
        elif options.node_timeout is not None or getattr(options, "batch", None):
            raise UsageError("--node-timeout and --batch go with --nodelist")
        else:
            command = getattr(module, name, None) or getattr(module, f"{name}_")
            channel = _channel(options)
            channel.wake_on_signals()
            channel.output = piped_stdout()
            status = command(channel, options) or 0
        sys.stdout.flush()
        return status
    except UsageError as error:
        parser.error(str(error))
    except NoDaemon as error:
        complain(str(error) if options.host else f"{error}\n{_how_to_start(channel.path, options, name)}")
        status = NO_DAEMON
    except (InstarError, Failure) as error:
        if options.json and isinstance(error, CallError):
            print_refusal(error)
        complain(str(error))
        status = FAILED
    except (BrokenPipeError, ReaderGone):
        discard(1)
        return BROKEN_PIPE
    except OSError as error:
        discard(1)
        complain(f"{error.filename or 'cannot write the output'}: {error.strerror}")
        status = FAILED
    return OWN_FAILURE if name in EXITS_AS_JOB else status


def _channel(options: argparse.Namespace) -> Channel:
    if options.host is None:
        return Channel(find_socket(options.socket, options.dir))
    from instar._ssh import Remote

    try:
        return Channel(Remote(options.host, options.socket, options.dir))
    except ValueError as error:
        raise UsageError(printable(str(error))) from None


def _fan_out(name: str, arguments: list[str], options: argparse.Namespace) -> int:
    try:
        from instarctl.fleet.main import fan_out
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("ClusterShell"):
            raise
        raise Failure(f"--nodelist needs ClusterShell: {sys.executable} -m pip install clustershell") from None
    return fan_out(name, arguments, options)


def command_parser(name: str) -> tuple[object, argparse.ArgumentParser]:
    module_name, summary, example = COMMANDS[name]
    module = __import__(f"instarctl.{module_name}", fromlist=["*"])
    parser = _parser(f"instar {name}", f"{summary[0].upper()}{summary[1:]}.", f"example:\n  instar {example}")
    getattr(module, f"{name}_arguments", lambda parser: None)(parser)
    refused = REFUSED.get(name, ()) + (("nodelist", "node_timeout") if name in LOCAL else ())
    for action in parser._actions:
        if action.dest in refused:
            action.help = argparse.SUPPRESS
    return module, parser


def _how_to_start(path: str, options: argparse.Namespace, command: str) -> str:
    if os.path.isdir(path):
        return "that is a folder; give it with --dir"
    folder = options.dir or os.environ.get("INSTAR_DIR")
    if not folder and options.socket:
        folder = os.path.dirname(path)
    purpose = "jobs may still run; to end them, first start" if command == "shutdown" else "start"
    return f"{purpose} one with: instard --detach" + (f" --dir {folder}" if folder else "")


class _Parser(argparse.ArgumentParser):
    """It measures the terminal only once it has something to show.

    argparse makes a formatter for each argument that is added, and one without a width imports shutil, which is slow.
    """

    def __init__(self, prog: str, description: str, epilog: str) -> None:
        super().__init__(prog, None, description, epilog, formatter_class=self._unmeasured, allow_abbrev=False)

    @staticmethod
    def _unmeasured(prog: str) -> argparse.HelpFormatter:
        return argparse.HelpFormatter(prog, width=80)

    def format_help(self) -> str:
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        return super().format_help()

    def format_usage(self) -> str:
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        return super().format_usage()


def _parser(prog: str, description: str, epilog: str) -> argparse.ArgumentParser:
    parser = _Parser(prog, description, epilog)
    parser.add_argument("--socket", metavar="PATH", help="the daemon's socket (or set INSTAR_SOCKET)")
    parser.add_argument("--dir", help="the folder given to instard --dir (or set INSTAR_DIR)")
    parser.add_argument("--json", action="store_true", help="print the daemon's own objects")
    nodes = parser.add_mutually_exclusive_group()
    nodes.add_argument("--host", metavar="NODE", help="use the daemon on that node, through ssh")
    meaning = "run it on each of these nodes, such as gpu[01-16] or @group"
    nodes.add_argument("-w", "--nodelist", action="append", metavar="NODES", help=meaning)
    meaning = "with --nodelist, how long each node has to answer"
    parser.add_argument("--node-timeout", type=values.duration, metavar="D", help=meaning)
    return parser


def _find_command(arguments: list[str]) -> tuple[str, list[str]]:
    """Only that command's parser is built, which saves a third of our start-up."""
    position = 0
    while position < len(arguments) and arguments[position].startswith(("--json", *_PLACES)):
        position += 2 if arguments[position] in _PLACES else 1
    word = arguments[position] if position < len(arguments) else ""
    if (name := ALIASES.get(word, word)) in COMMANDS:
        return name, arguments[:position] + arguments[position + 1 :]
    listing = "".join(f"\n  {name:<13}{summary}" for name, (_, summary, _) in COMMANDS.items() if name not in PRIVATE)
    parser = _parser("instar", "Run and watch jobs.", f"commands:{listing}\n\n`instar COMMAND --help` tells more.")
    parser.add_argument("--version", action="version", version=f"instar {__version__}")
    parser.add_argument("command", metavar="COMMAND")
    parser.parse_args(["--help"] if word == "help" else arguments[: position + 1])
    import difflib

    close = difflib.get_close_matches(word, COMMANDS, n=1)
    parser.error(f"there is no command {word!r}; " + (f"did you mean {close[0]}?" if close else "see instar --help"))
