"""wait, cancel, hold, requeue, signal, update, prune, suspend and resume."""

from __future__ import annotations

import argparse
import sys

from instar._outcome import exit_status
from instar.errors import CallError
from instar.text import printable, to_wire
from instarctl import values
from instarctl.output import UsageError, complain, print_json
from instarctl.selection import add_selectors, chosen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel


_STARTED = ("starting", "running", "suspended", "stopping")


def _speaks_for_itself(job: dict[str, Any]) -> bool:
    """Whether the job exited by itself, with a status that a failed launch does not have."""
    return bool(job["state"] == "failed" and job["exitCode"] not in (None, 0, 126, 127))


def report(job: dict[str, Any], *, as_json: bool, always: bool) -> int:
    if as_json:
        print_json(job)
    elif job["state"] != "succeeded" and (always or not _speaks_for_itself(job)):
        complain(f"job {job['id']} {job['state']}: {job['reason']}")
    return exit_status(job["state"], job["exitCode"], job["signal"])


def _add_ids(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", type=to_wire, metavar="ID")


def _for_each(channel: Channel, options: argparse.Namespace, method: str, **parameters: object) -> int:
    """A refusal for one id does not stop the calls for the others."""
    status = 0
    for id in options.ids:
        try:
            reply = channel.call(method, id=id, **parameters)
        except CallError as error:
            complain(str(error))
            status = 1
            continue
        if options.json:
            print_json({**reply.pop("job"), **reply})
        elif "processes" in reply:
            count, job = reply["processes"], reply["job"]
            noun = "process" if count == 1 else "processes"
            print(printable(f"job {id}: {count} {noun} {job['reason'] or 'suspended'}"))
    return status


wait_arguments = add_selectors


def wait(channel: Channel, options: argparse.Namespace) -> int:
    options.ids = chosen(channel, options, is_waiting=True, in_order=True)
    progress = None
    # Either way, a mistyped id must fail now, not after the wait for the jobs before it.
    if sys.stderr.isatty() and not options.json:
        from instarctl.wait_progress import WaitProgress

        progress = WaitProgress(channel, [channel.call("GetJob", id=id)["job"] for id in options.ids])
    else:
        for id in options.ids[1:]:
            channel.call("GetJob", id=id)
    statuses = []
    for id in options.ids:
        if progress:
            progress.show_until_end_of(id)
        statuses.append(report(channel.call("Wait", id=id)["job"], as_json=options.json, always=True))
        sys.stdout.flush()
    return next(filter(None, statuses), 0)


def cancel_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "time from SIGTERM to SIGKILL; default: jobs.grace, 10s"
    parser.add_argument("--grace", type=values.finite_duration, metavar="D", help=meaning)
    add_selectors(parser)


def cancel(channel: Channel, options: argparse.Namespace) -> int:
    options.ids = chosen(channel, options)
    return _for_each(channel, options, "Cancel", graceSeconds=options.grace)


hold_arguments = unhold_arguments = add_selectors


def hold(channel: Channel, options: argparse.Namespace) -> int:
    options.ids = chosen(channel, options, among=("queued",), whole_arrays=True)
    return _for_each(channel, options, "Hold")


def unhold(channel: Channel, options: argparse.Namespace) -> int:
    options.ids = chosen(channel, options, whole_arrays=True, in_order=True)
    return _for_each(channel, options, "Unhold")


def requeue_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hold", action="store_true", help="keep the next run from starting until `unhold`")
    cancel_arguments(parser)


def requeue(channel: Channel, options: argparse.Namespace) -> int:
    options.ids = chosen(channel, options, among=_STARTED)
    return _for_each(channel, options, "Requeue", graceSeconds=options.grace, hold=options.hold)


def signal_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="signal every process, not just the main one")
    parser.add_argument("signal", type=values.signal_number, metavar="SIG")
    add_selectors(parser)


def signal(channel: Channel, options: argparse.Namespace) -> int:
    options.ids = chosen(channel, options, among=("running", "suspended", "stopping"))
    return _for_each(channel, options, "Signal", signal=options.signal, all=options.all)


def prune_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--older-than", type=values.finite_duration, metavar="D", help="jobs that ended at least D ago; 0 means all")
    add("--user", type=to_wire, help="with --older-than, only this user's; admins otherwise prune everyone's")
    add("ids", nargs="*", type=to_wire, metavar="ID")


def prune(channel: Channel, options: argparse.Namespace) -> None:
    if bool(options.ids) == (options.older_than is not None) or (options.ids and options.user):
        raise UsageError("either name the jobs, or give --older-than, which may be 0 and can take --user")
    reply = channel.call("Prune", ids=options.ids, olderThanSeconds=options.older_than, user=options.user)
    if options.json:
        print_json(reply)
    else:
        print(f"pruned: {reply['jobs']}")


def update_arguments(parser: argparse.ArgumentParser) -> None:
    _add_ids(parser)
    parser.add_argument("--array", type=values.array_limit, metavar="%N", help="how many of its tasks run at once")
    values.add_limits(parser)


def update(channel: Channel, options: argparse.Namespace) -> int:
    limits = values.limits(options)
    if not limits and options.array is None:
        raise UsageError("give a limit to change, such as --time or --memory")
    return _for_each(channel, options, "Update", arrayLimit=options.array, **limits)


suspend_arguments = _add_ids


def suspend(channel: Channel, options: argparse.Namespace) -> int:
    return _for_each(channel, options, "Suspend")


def resume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="ask no hook (admins only)")
    _add_ids(parser)


def resume(channel: Channel, options: argparse.Namespace) -> int:
    return _for_each(channel, options, "Resume", force=options.force)
