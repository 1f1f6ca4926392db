"""A job on several nodes. Starting it and thawing it each ask every node first, and act only if all agree."""

import argparse
import contextlib
import hashlib
import os
import re
import signal
import time
from collections.abc import Iterator
from typing import Any

from instar.errors import CallError
from instarctl.fleet.nodes import Fleet, Replies, failures, fold, folded
from instarctl.foresight import lost_descriptors
from instarctl.launch import submission
from instarctl.output import UsageError, complain, print_json

_HOLD_SLACK_SECONDS = 60.0
_MAX_HOLD_SECONDS = 3600.0
_MAX_NODELIST = 100_000


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts off signals, for our ssh processes too, so that a Ctrl-C leaves no job half started or half thawed."""
    signums = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signums)  # Linux keeps a blocked signal, even an ignored one.
    before = {each: signal.signal(each, signal.SIG_IGN) for each in signums}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _report(options: argparse.Namespace, replies: Replies, *notes: str) -> int:
    if options.json:
        print_json({node: _result(reply) for node, reply in replies.items()})
    for text in (*folded(failures(replies)), *notes):
        complain(text)
    return int(bool(failures(replies)))


def _result(reply: dict[str, object] | CallError) -> dict[str, object]:
    if isinstance(reply, CallError):
        return {"status": 1 if reply.name else None, "result": None, "error": str(reply)}
    return {"status": 0, "result": reply.get("job", reply), "error": None}


def _name(options: argparse.Namespace, program: str) -> str:
    if options.name is not None:
        if not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", options.name, re.ASCII):
            raise UsageError("on several nodes --name is the job's id: a letter, then letters, digits, '.', '-' or '_'")
        return str(options.name)
    stem = re.match(r"[A-Za-z][\w-]{0,31}", os.path.basename(program), re.ASCII)
    unique = hashlib.sha256(options.key.encode()).digest() if options.key else os.urandom(4)
    return f"{stem[0] if stem else 'job'}-{unique[:4].hex()}"


def submit(fleet: Fleet, options: argparse.Namespace) -> int:
    if options.array is not None or options.in_job or options.after_any or options.after_ok:
        raise UsageError(
            "a job on several nodes starts at once or not at all, so it takes no --array, --in or --after-*"
        )
    if options.sweep or options.each:
        raise UsageError("a job on several nodes is no array, so it takes no --sweep or --each")
    request = submission(options)
    name = request["name"] = _name(options, request["command"][0])
    hold = min((fleet.timeout or _MAX_HOLD_SECONDS) + _HOLD_SLACK_SECONDS, _MAX_HOLD_SECONDS)
    part = {"nodes": ",".join(fleet.nodes), "holdSeconds": hold}
    if len(",".join(fleet.nodes)) > _MAX_NODELIST:
        raise UsageError(f"the names of a job's nodes take at most {_MAX_NODELIST} characters in all")
    try:
        replies = _book(fleet, {**request, "part": part})
    except KeyboardInterrupt:
        complain(f"interrupted; to free what was booked at once, run `instar -w NODES cancel {name}`")
        raise
    with _uninterrupted():
        return _start(fleet, options, name, replies)


def _book(fleet: Fleet, request: dict[str, Any]) -> Replies:
    """Does for every node what `send_submission` does for one daemon."""
    replies = fleet.call(fleet.nodes, "Submit", "booking", **request)
    refusals = {node: reply for node, reply in replies.items() if isinstance(reply, CallError)}
    if older := [node for node, error in refusals.items() if error.parameters.get("parameter") == "inherit"]:
        replies |= fleet.call(older, "Submit", "booking", **{**request, "inherit": None})
    booked = {node: reply for node, reply in replies.items() if not isinstance(reply, CallError)}
    warnings = folded({node: "\n".join(reply.get("warnings", ())) for node, reply in booked.items()})
    for warning in (*warnings, *lost_descriptors(request)):
        complain(f"warning: {warning}")
    return replies


def _start(fleet: Fleet, options: argparse.Namespace, name: str, replies: Replies) -> int:
    ids = {node: {"id": reply["id"]} for node, reply in replies.items() if not isinstance(reply, CallError)}
    silent = [node for node, reply in replies.items() if isinstance(reply, CallError) and not reply.name]
    is_ours = True
    if options.key:  # The key may have found a job that already runs, which must not be touched.
        for node, reply in fleet.call_each(ids, "GetJob", "checking").items():
            if isinstance(reply, CallError) or reply["job"]["rank"] is not None:
                is_ours = False
            if isinstance(reply, CallError):
                replies[node] = reply
            elif reply["job"]["state"] in ("stopping", "cancelled"):
                replies[node] = CallError("cancelled", {"message": "the job with this key was cancelled; use another"})
    if not failures(replies):
        ranks = {node: {**ids[node], "rank": rank} for rank, node in enumerate(fleet.nodes)}
        replies = fleet.call_each(ranks, "Release", "starting")
        if not failures(replies):
            if options.json:
                print_json({node: _result(reply) for node, reply in replies.items()})
            else:
                print(name)
            return 0
    if not is_ours:
        return _report(
            options, replies, f"job {name} may have been started earlier with this key, and is left as it is"
        )
    undone = fleet.call_each({node: {**id, "graceSeconds": 0} for node, id in ids.items()}, "Cancel", "undoing")
    left = [*silent, *failures(undone)]
    doubt = f"; a part may be left on {fold(left)}, where `instar cancel {name}` ends it" if left else ""
    return _report(options, replies, f"job {name} was not started{doubt}")


def resume(fleet: Fleet, options: argparse.Namespace) -> int:
    return max([_resume(fleet, options, id) for id in options.ids])


def _resume(fleet: Fleet, options: argparse.Namespace, id: str) -> int:
    key = os.urandom(12).hex()
    began = time.monotonic()
    if options.force:
        replies = fleet.call(fleet.nodes, "ListProcesses", "checking", id=id)
    else:
        replies = fleet.call(fleet.nodes, "VoteResume", "voting", id=id, key=key)
    # A part that runs or has ended has nothing to thaw, so an interrupted resume can be repeated.
    frozen = {node: reply for node, reply in replies.items() if getattr(reply, "name", "") != "io.instar.WrongState"}
    if failures(frozen):
        others = f"; it was not suspended on {fold(replies.keys() - frozen)}" if len(frozen) < len(replies) else ""
        return _report(options, frozen, f"job {id} was not resumed on any node{others}")
    if frozen and len(frozen) < len(replies):
        complain(f"job {id} runs or has ended on {fold(replies.keys() - frozen)}, so there is nothing to thaw there")
    took = time.monotonic() - began
    for node, reply in frozen.items():
        if not isinstance(reply, CallError) and took > reply.get("expiresSeconds", took * 2) * 0.75:
            frozen[node] = CallError("late", {"message": "its vote would expire before the thaw; raise jobs.vote_ttl"})
    if failures(frozen):
        return _report(options, frozen, f"job {id} was not resumed on any node")
    with _uninterrupted():
        permit: dict[str, object] = {}
        if options.force:
            permit["force"] = True
        elif frozen:
            permit["vote"] = key
        replies = fleet.call(frozen or fleet.nodes, "Resume", "thawing", id=id, **permit)
        if not failures(replies) or not frozen:
            return _report(options, replies)
        left = failures(fleet.call(frozen, "Suspend", "freezing again", id=id))
    doubt = f", except on {fold(left)}, where it may be running" if left else ""
    return _report(options, replies, f"job {id} is frozen again{doubt}")
