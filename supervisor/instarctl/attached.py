"""run: a job with our stdin, our output and our signals."""

from __future__ import annotations

import argparse
import os
import signal
import stat

from instar.errors import ConnectionLost, NoDaemon
from instarctl import terminal
from instarctl.control import report
from instarctl.launch import send_submission, submission, submit_arguments
from instarctl.logs import copy_logs
from instarctl.output import Failure, UsageError, complain
from instarctl.tether import Tether

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel

_CANCELLED = 128 + signal.SIGTERM


def run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--no-stdin", action="store_true", help="leave stdin unread, as in a `while read` loop")
    submit_arguments(parser)


def run(channel: Channel, options: argparse.Namespace) -> int:
    if options.array is not None or options.sweep or options.each:
        raise UsageError("an array cannot be attached; submit it, then wait for it")
    runs_again = options.retries or options.preemptible  # Then it takes no input, which at a prompt is no news.
    is_unread = options.no_stdin or options.script == "-" or (runs_again and os.isatty(0))
    feeds = not is_unread and (options.pty or terminal.has_input())
    request = submission(options) | {"attached": True}
    if not options.pty:
        request["stdin"] = feeds
    if not (options.pty or options.json or options.output or options.error) and _are_streams_joined():
        request["error"] = "/dev/stdout"
    channel.output = None  # As in a shell, a job learns that its reader has left only when it next writes.
    channel.call("Status")  # While no daemon answers, Ctrl-C must still end us.
    tether = Tether(channel, has_pty=options.pty, feeds=feeds)
    id = send_submission(channel, request)["id"]
    tether.attach(id)
    try:
        if not options.json and os.isatty(2):
            _say_why_it_waits(channel, id)
        with tether.connected():
            gaps = copy_logs(channel, as_json=options.json, id=id, stream="both", follow=True, attached=True)
        job = channel.call("Wait", id=id)["job"]
        tether.check_input()
        status = report(job, as_json=options.json, always=False)
    except (NoDaemon, ConnectionLost) as error:
        raise Failure(f"{error}\njob {id} was not cancelled; once a daemon runs, see `instar logs -f {id}`") from None
    except OSError:  # Nobody reads our output any more, as after `| head`.
        tether.cancel(signal.SIGHUP if tether.terminal.has_hung_up() else signal.SIGPIPE)
        if tether.cancelled_by == signal.SIGHUP:
            channel.call("Wait", id=id)
            return _CANCELLED
        raise
    finally:
        tether.release()
    _check_whole(job, gaps, tether.problem)
    tether.share_fate(job)
    return _CANCELLED if tether.cancelled_by == signal.SIGHUP and job["state"] == "cancelled" else status


def _check_whole(job: dict[str, Any], gaps: list[str], input_problem: str | None) -> None:
    id = job["id"]
    if killed := job.get("killedLeftovers"):
        complain(f"job {id} left {killed} {'process' if killed == 1 else 'processes'} behind, which had to be killed")
    if input_problem:
        raise Failure(f"job {id} did not get all of its input: {input_problem}")
    if dropped := job.get("droppedOutputBytes"):
        raise Failure(f"some output of job {id} is missing: {dropped} bytes could not be written to its log")
    if gaps:
        advice = "see jobs.log_size, or use --output" if "capped" in gaps[0] else gaps[0]
        raise Failure(f"some output of job {id} is missing; {advice}")


def _are_streams_joined() -> bool:
    """True after `2>&1` to a file or a pipe. The job's writes keep their order only if they share one stream."""
    return os.path.sameopenfile(1, 2) and not stat.S_ISCHR(os.fstat(1).st_mode)


def _say_why_it_waits(channel: Channel, id: str) -> None:
    job = channel.call("GetJob", id=id)["job"]
    if job["state"] == "queued" and job["reason"]:
        complain(f"job {id} is queued: {job['reason']}")
