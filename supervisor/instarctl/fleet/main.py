"""Runs a command on every node, or hands it to the module that coordinates it."""

import argparse
import contextlib
import json
import sys
from typing import Any

from instar._units import UNLIMITED
from instarctl.commands import EXITS_AS_JOB, LOCAL, OWN_FAILURE
from instarctl.fleet import parts, rollout
from instarctl.fleet.nodes import SSH_FAILED, Answer, Fleet, expand, folded
from instarctl.output import UsageError, complain, lines, print_json

_COORDINATED = {"reconfigure": rollout.reconfigure, "submit": parts.submit, "resume": parts.resume}
_SLOW = ("reconfigure", "start", "stop", "restart", "scale", "resume", "shutdown", "submit")
_QUICK_SECONDS, _SLOW_SECONDS = 30.0, 600.0


def fan_out(name: str, arguments: list[str], options: argparse.Namespace) -> int:
    if name in LOCAL:
        advice = "; use submit, then logs -f or wait" if name == "run" else ""
        raise UsageError(f"{name} takes no --nodelist{advice}")
    is_stream = name == "events" or getattr(options, "follow", False)
    timeout = options.node_timeout
    if timeout is None and not (is_stream or name == "wait" or getattr(options, "wait", False)):
        timeout = _SLOW_SECONDS if name in _SLOW else _QUICK_SECONDS
    if timeout == 0:
        raise UsageError("--node-timeout must be above 0, or unlimited")
    fleet = Fleet(
        expand(",".join(options.nodelist)), None if timeout == UNLIMITED else timeout, options.socket, options.dir
    )
    if name in _COORDINATED:
        return _COORDINATED[name](fleet, options)

    def on_line(node: str, line: bytes, is_error: bool) -> None:
        if options.json and not is_error:
            print_json({"node": node, "result": _parse([line])})
        else:
            print(f"{node}: {_text([line])}", file=sys.stderr if is_error else sys.stdout, flush=True)

    answers = fleet.run([name, *_without_our_options(arguments)], on_line if is_stream else None)
    if options.json and not is_stream:
        results = ({"status": a.status, "result": _parse(a.out), "error": a.problem or None} for a in answers.values())
        print_json(dict(zip(answers, results, strict=True)))
    if not options.json:
        for block in folded({node: _text(answer.out) for node, answer in answers.items()}):
            print(block, flush=True)
    for block in folded({node: answer.problem for node, answer in answers.items()}):
        if name == "logs":
            print(lines(block), file=sys.stderr)
        else:
            complain(block)
    statuses = (_status(answer, name in EXITS_AS_JOB) for answer in answers.values())
    return next(filter(None, statuses), 0)


def _status(answer: Answer, exits_as_job: bool) -> int:
    if not exits_as_job:
        return int(answer.status != 0)
    is_unreachable = answer.status == SSH_FAILED and not any(line.startswith(b"instar: job") for line in answer.err)
    return OWN_FAILURE if answer.status is None or (is_unreachable and not answer.out) else answer.status


def _without_our_options(arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for option in ("--nodelist", "-w", "--node-timeout"):
        parser.add_argument(option)
    return parser.parse_known_args(arguments)[1]


def _text(output: list[bytes]) -> str:
    return lines(b"\n".join(output).decode(errors="replace").expandtabs())


def _parse(output: list[bytes]) -> Any:
    """The one object that a node printed, or the list of them."""
    objects = []
    for line in output:
        with contextlib.suppress(ValueError):
            objects.append(json.loads(line))
    if not objects:
        return None
    return objects[0] if len(objects) == 1 else objects
