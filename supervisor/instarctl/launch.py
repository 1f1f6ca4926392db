"""submit and rerun, and the job options that run shares."""

from __future__ import annotations

import argparse
import os

from instar._environ import own_environment
from instar._units import MAX_RETRIES
from instar.errors import CallError
from instar.text import from_wire, printable, to_wire
from instarctl import inputs, values
from instarctl.foresight import directives, lost_descriptors, obstacles, unused_values
from instarctl.output import Failure, UsageError, complain, print_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel


class _Script(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, options: argparse.Namespace, value: object, *_: object) -> None:
        options.script, options.before_script = value, {"output": options.output, "error": options.error}


def submit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] [--] COMMAND [ARGUMENT...]"
    add = parser.add_argument
    add(
        "--script",
        action=_Script,
        metavar="FILE",
        help="run a copy of this script, or of stdin for -; its arguments go after --",
    )
    add("--clear-env", action="store_true", help="do not pass on this environment")
    add("--user", type=to_wire, help="run it as this user (admins only)")
    add(
        "--as",
        dest="as_service",
        type=to_wire,
        metavar="SERVICE",
        help="run it with that service's user, cwd and environment (admins only)",
    )
    add(
        "--in", dest="in_job", type=to_wire, metavar="JOB", help="run it as a step, inside that job's cgroup and limits"
    )
    add("--pty", action="store_true", help="give it a terminal, as for a shell")
    add("--stdin", action="store_true", help="give it a stdin, for `attach` to write to")
    add(
        "--sweep",
        type=values.axis,
        action="append",
        default=[],
        metavar="K=A,B",
        help="make an array with a task for each value, which replaces {K} in the command; "
        "repeat it for all combinations",
    )
    add(
        "--each",
        action="append",
        default=[],
        metavar="FILE",
        help="make an array with a task for each line, which replaces {} in the command; - reads stdin",
    )
    _add_job_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _add_job_options(parser: argparse.ArgumentParser) -> None:
    """Those that `rerun` can change too."""
    add = parser.add_argument
    add("--name", type=to_wire, help="the job's name; default: the program's")
    add("--label", type=values.pair, action="append", default=[], metavar="K=V", help="add a label to select it by")
    add("--key", type=to_wire, metavar="RETRY_KEY", help="a second submit with this key starts nothing new")
    add("--cwd", metavar="DIR", help="where it runs; default: here, or on another node your home")
    add("--env", type=values.pair, action="append", default=[], metavar="K=V", help="set a variable")
    add("--env-file", action="append", default=[], metavar="FILE", help="set variables from NAME=value lines")
    add(
        "--output",
        type=to_wire,
        metavar="FILE",
        help="write its output to this file instead of its log; %%j is the id, %%a the array index",
    )
    add("--error", type=to_wire, metavar="FILE", help="write its stderr to this file; default: that of --output")
    add("--append", action="store_true", help="append to the files of --output and --error")
    add(
        "--nice",
        type=values.number(int, -20, 19),
        metavar="N",
        help="its niceness; default: yours. Only admins can lower it",
    )
    add(
        "--rlimit",
        type=values.rlimit,
        action="append",
        default=[],
        metavar="NAME=N",
        help="set a resource limit, such as nofile=65536",
    )
    add("--warn", type=values.warning, metavar="SIG@D", help="signal it this long before its time limit")
    add("--warn-to", choices=("main", "all", "steps"), help="who gets that signal; default: main")
    add("--retries", type=values.number(int, 0, MAX_RETRIES), metavar="N", help="run it again if it fails")
    add("--retry-delay", type=values.finite_duration, metavar="D", help="wait this long before each retry")
    add("--notify", action="store_true", help="tell its user when it ends; once for an array")
    add = parser.add_argument_group("the queue").add_argument
    add("--gpus", type=values.number(int, 0, 4096), metavar="N", help="GPUs to book; it can open no others")
    add(
        "--array",
        type=to_wire,
        metavar="TASKS",
        help="make an array of these indices, such as 0-999, 1,5,7 or 0-100:10. Add %%16 to run 16 at once; "
        "with --sweep or --each, give only that",
    )
    add("--after-any", type=to_wire, action="append", default=[], metavar="ID", help="start once that job has ended")
    add(
        "--after-ok",
        type=to_wire,
        action="append",
        default=[],
        metavar="ID",
        help="start once that job has succeeded; be cancelled if it fails",
    )
    add(
        "--after-fail",
        type=to_wire,
        action="append",
        default=[],
        metavar="ID",
        help="start once that job has failed; be cancelled if it succeeds",
    )
    add(
        "--begin", type=values.begin, metavar="TIME", help="start no sooner than 2h from now, 18:00 or 2030-01-31T09:00"
    )
    add("--hold", action="store_true", help="keep it from starting until `unhold`")
    add("--preemptible", action="store_true", help="a job of higher priority may send it back to the queue")
    add("--now", action="store_true", help="start at once, or refuse")
    values.add_limits(parser)


def rerun_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--failed", action="store_true", help="of an array, only the tasks that did not succeed")
    parser.add_argument("id", type=to_wire, metavar="ID")
    _add_job_options(parser)


def rerun(channel: Channel, options: argparse.Namespace) -> None:
    is_remote = options.host or options.is_relayed
    cwd = options.cwd and _cwd(options.cwd, is_remote=bool(is_remote))
    base_env = _terminal() if is_remote else own_environment()
    reply = channel.call(
        "Rerun", id=options.id, failed=options.failed, cwd=cwd, baseEnv=base_env, **_job_options(options)
    )
    for warning in reply["warnings"]:
        complain(f"warning: {warning}")
    _print_id(reply, options)


def _print_id(reply: dict[str, Any], options: argparse.Namespace) -> None:
    if options.json:
        print_json(reply)
    else:
        print(reply["id"])


def submit(channel: Channel, options: argparse.Namespace) -> None:
    request = submission(options)
    reply = send_submission(channel, request)
    if not (options.host or options.user or options.as_service):  # Otherwise we do not see the files as the job will.
        for obstacle in obstacles(request):
            complain(f"warning: job {reply['id']} will fail if this is still so when it starts: {obstacle}")
    _print_id(reply, options)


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
    for warning in (
        *reply.get("warnings", ()),
        *lost_descriptors(request),
        *unused_values(request),
        *directives(request),
    ):
        complain(f"warning: {warning}")
    return reply


def submission(options: argparse.Namespace) -> dict[str, Any]:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command and options.script is None:
        raise UsageError("give a command to run")
    if len(options.each) > 1:
        raise UsageError("--each is given twice; join the lists, as in `cat a b | instar submit --each -`")
    if options.script is not None and not options.append:
        _require_no_misread_output(options)
    if options.script == "-" and options.each == ["-"]:
        raise UsageError("only one of --script and --each can read stdin")
    if options.pty and (options.output or options.error):
        raise UsageError("with --pty, all output goes to the terminal")
    is_remote = bool(options.host or options.nodelist)  # Our directory and environment may mean nothing there.
    has_default_cwd = not options.cwd and (is_remote or options.as_service)
    cwd = None if has_default_cwd else _cwd(options.cwd or ".", is_remote=is_remote)
    umask = os.umask(0)
    os.umask(umask)
    if options.clear_env:
        base_env = {}
    elif is_remote or options.as_service:
        base_env = _terminal()
    else:
        base_env = own_environment()
    script = None
    if options.script is not None:
        name, script = inputs.read_script(options.script)
        command = [name, *command]
    return {
        "command": [to_wire(os.fsencode(argument)) for argument in command],
        "script": script,
        "cwd": cwd,
        "baseEnv": base_env,
        "umask": umask,
        "user": options.user,
        "asService": options.as_service,
        "inJob": options.in_job,
        "terminal": _terminal_size() if options.pty else None,
        "stdin": options.stdin or None,
        "sweep": [{"name": name, "values": axis} for name, axis in options.sweep] or None,
        "each": inputs.read_items(options.each[0]) if options.each else None,
        **_job_options(options),
    }


def _require_no_misread_output(options: argparse.Namespace) -> None:
    """In `--script train.py --output model.pt`, the option may be meant for the script, and we would wipe the model."""
    for name in ("output", "error"):
        path = getattr(options, name)
        file = os.path.join(options.cwd or "", os.fsdecode(from_wire(path or "")))
        if path != options.before_script[name] and os.path.isfile(file) and os.path.getsize(file):
            fix = "put it before --script if it is instar's, or after -- if it is the script's"
            raise UsageError(f"--{name} would overwrite {printable(path)} with what the job prints; {fix}")


def _terminal_size() -> dict[str, int]:
    from instarctl import terminal  # Slow to import, and few submits need it.

    return terminal.size()


def _cwd(path: str, *, is_remote: bool) -> str:
    if is_remote and not os.path.isabs(path):
        raise UsageError("on another node, --cwd must be an absolute path")
    try:
        return to_wire(os.fsencode(path if is_remote else os.path.abspath(path)))
    except FileNotFoundError:
        raise Failure("this directory no longer exists; change to another, or give --cwd") from None


def _job_options(options: argparse.Namespace) -> dict[str, Any]:
    """What the first release lacks is None unless it was given, and so is not sent."""
    warn_signal, warn_seconds = options.warn or (None, None)
    return {
        "env": inputs.read_env(options.env_file) | dict(options.env),
        "inherit": ["rlimits", "groups", "nice"] if options.nice is None else ["rlimits", "groups"],
        "rlimits": dict(options.rlimit) or None,
        "labels": dict(options.label),
        "name": options.name,
        "key": options.key,
        "output": options.output,
        "error": options.error,
        "append": options.append or None,
        "nice": options.nice,
        "gpus": options.gpus,
        "array": options.array,
        "now": options.now,
        "afterAny": [id for listed in options.after_any for id in _ids(listed)],
        "afterOk": [id for listed in options.after_ok for id in _ids(listed)],
        "afterFail": [id for listed in options.after_fail for id in _ids(listed)] or None,
        "warnSignal": warn_signal,
        "warnSeconds": warn_seconds,
        "warnTo": options.warn_to,
        "retries": options.retries,
        "retryDelaySeconds": options.retry_delay,
        "preemptible": options.preemptible or None,
        "hold": options.hold or None,
        "notify": options.notify or None,
        **(options.begin or {}),
        **values.limits(options),
    }


def _ids(listed: str) -> list[str]:
    ids = listed.split(",")
    if not all(ids):
        raise UsageError("a job to wait for has an empty id; is a shell variable unset?")
    return ids


def _terminal() -> dict[str, str]:
    return {name: to_wire(os.environ[name]) for name in ("TERM", "LANG") if name in os.environ}
