"""submit, and the job options that run shares."""

from __future__ import annotations

import argparse
import os

from instar._envfile import MAX_BYTES, parse_env
from instar.errors import CallError
from instar.text import to_wire
from instarctl import values
from instarctl.foresight import lost_descriptors, obstacles
from instarctl.output import Failure, UsageError, complain, print_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel


def submit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] [--] COMMAND [ARGUMENT...]"
    add = parser.add_argument
    add("--name", type=to_wire, help="default: the program's name")
    add("--label", type=values.pair, action="append", default=[], metavar="K=V", help="for ps --label")
    add("--key", type=to_wire, metavar="RETRY_KEY", help="submitting it again starts nothing new")
    add("--cwd", metavar="DIR", help="default: this directory; on another node, your home")
    add("--env", type=values.pair, action="append", default=[], metavar="K=V", help="set a variable")
    add("--env-file", action="append", default=[], metavar="FILE", help="set variables from NAME=value lines")
    add("--clear-env", action="store_true", help="do not pass on this environment")
    add("--user", type=to_wire, help="run it as this user (admins only)")
    add("--as", dest="as_service", type=to_wire, metavar="SERVICE", help="with its user, cwd and environment (admins)")
    add("--output", type=to_wire, metavar="FILE", help="not its log; %%j is the id, %%a the array index")
    add("--error", type=to_wire, metavar="FILE", help="the same for stderr; default: with --output")
    add("--nice", type=values.number(int, -20, 19), metavar="N", help="default: yours; less for admins only")
    add("--rlimit", type=values.rlimit, action="append", default=[], metavar="NAME=N", help="such as nofile=65536")
    add("--warn", type=values.warning, metavar="SIG@D", help="signal it this long before its time limit")
    add("--in", dest="in_job", type=to_wire, metavar="JOB", help="a step, inside that job's cgroup and limits")
    add = parser.add_argument_group("the queue").add_argument
    add("--gpus", type=values.number(int, 0, 4096), metavar="N", help="GPUs to book; it can open no others")
    add("--array", type=to_wire, metavar="TASKS", help="such as 0-999%%16, 1,5,7 or 0-100:10")
    add("--after-any", type=to_wire, action="append", default=[], metavar="ID", help="start once that job has ended")
    add("--after-ok", type=to_wire, action="append", default=[], metavar="ID", help="or be cancelled if it fails")
    add("--now", action="store_true", help="start at once, or refuse")
    values.add_limits(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def submit(channel: Channel, options: argparse.Namespace) -> None:
    request = submission(options)
    reply = send_submission(channel, request)
    if not (options.host or options.user or options.as_service):  # Otherwise we do not see the files as the job will.
        for obstacle in obstacles(request):
            complain(f"warning: job {reply['id']} will fail if this is still so when it starts: {obstacle}")
    if options.json:
        print_json(reply)
    else:
        print(reply["id"])


def send_submission(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """Submits the job, and shows the warnings about it."""
    # Both calls share a key: the first may have been carried out by a daemon that was then rolled back.
    request = {**request, "key": request.get("key") or f"auto-{os.urandom(12).hex()}"}
    try:
        reply = channel.call("Submit", **request)
    except CallError as error:
        if error.parameters.get("parameter") != "inherit":
            raise
        # A daemon of the first release serves until the reconfigure that follows an upgrade of this command.
        reply = channel.call("Submit", **{**request, "inherit": None})
    for warning in (*reply.get("warnings", ()), *lost_descriptors(request)):
        complain(f"warning: {warning}")
    return reply


def submission(options: argparse.Namespace) -> dict[str, Any]:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise UsageError("give a command to run")
    is_remote = options.host or options.nodelist  # Our directory and environment may mean nothing there.
    if is_remote and options.cwd and not os.path.isabs(options.cwd):
        raise UsageError("on another node, --cwd must be an absolute path")
    try:
        is_given = is_remote or (options.as_service and not options.cwd)
        cwd = options.cwd if is_given else os.path.abspath(options.cwd or ".")
    except FileNotFoundError:
        raise Failure("this directory no longer exists; change to another, or give --cwd") from None
    umask = os.umask(0)
    os.umask(umask)
    env = {to_wire(name): to_wire(value) for path in options.env_file for name, value in _read_env(path).items()}
    if options.clear_env:
        base_env = {}
    elif is_remote or options.as_service:
        base_env = _terminal()
    else:
        base_env = _our_environment()
    warning = {}
    if options.warn:
        warning["warnSignal"], warning["warnSeconds"] = options.warn
    return {
        "command": [to_wire(os.fsencode(argument)) for argument in command],
        "cwd": to_wire(os.fsencode(cwd)) if cwd else None,
        "baseEnv": base_env,
        "env": env | dict(options.env),
        "umask": umask,
        "inherit": ["rlimits", "groups", "nice"] if options.nice is None else ["rlimits", "groups"],
        "rlimits": dict(options.rlimit) or None,
        "labels": dict(options.label),
        "name": options.name,
        "key": options.key,
        "user": options.user,
        "asService": options.as_service,
        "output": options.output,
        "error": options.error,
        "nice": options.nice,
        "gpus": options.gpus,
        "array": options.array,
        "now": options.now,
        "inJob": options.in_job,
        "afterAny": [id for listed in options.after_any for id in _ids(listed)],
        "afterOk": [id for listed in options.after_ok for id in _ids(listed)],
        **warning,
        **values.limits(options),
    }


def _ids(listed: str) -> list[str]:
    ids = listed.split(",")
    if not all(ids):
        raise UsageError("a job to wait for has an empty id; is a shell variable unset?")
    return ids


def _terminal() -> dict[str, str]:
    return {name: to_wire(os.environ[name]) for name in ("TERM", "LANG") if name in os.environ}


def _our_environment() -> dict[str, str]:
    """The environment as we were given it. In the C locale, Python adds an LC_CTYPE to os.environ."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        pairs = [(name, b"=", value) for name, value in os.environb.items()]
    return {to_wire(name): to_wire(value) for name, equals, value in pairs if name and equals}


def _read_env(path: str) -> dict[str, str]:
    try:
        with open(path, "rb") as file:
            return parse_env(file.read(MAX_BYTES + 1))
    except (OSError, ValueError) as error:
        raise Failure(f"cannot read the env file {path}: {getattr(error, 'strerror', error)}") from None
