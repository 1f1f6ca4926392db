"""attach: a job's output and input, for a while. Unlike `run`, leaving never ends the job."""

from __future__ import annotations

import argparse
import binascii
import contextlib
import os
import signal
import threading

from instar.errors import CallError, InstarError
from instar.text import to_wire
from instarctl import terminal, values
from instarctl.control import report
from instarctl.logs import copy_logs
from instarctl.output import Failure, complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel

_LEAVE_KEY = b"\x1d"  # Ctrl-]
_WAKE = signal.SIGURG  # From the feeding thread to the main one.


class _Left(Exception):
    pass


def attach_arguments(parser: argparse.ArgumentParser) -> None:
    tail = values.number(int, 0)
    parser.add_argument("--tail", type=tail, default=100, metavar="N", help="earlier lines to show; default: 100")
    parser.add_argument("id", type=to_wire, metavar="ID")


def attach(channel: Channel, options: argparse.Namespace) -> int:
    job = channel.call("GetJob", id=options.id)["job"]
    id = job["id"]
    if job["finishedAt"]:
        raise Failure(f"job {id} has ended as {job['state']}; `instar logs {id}` has its output")
    if job["state"] == "queued" and job["reason"]:
        complain(f"job {id} is queued: {job['reason']}; Ctrl-C stops waiting for it")
    try:
        channel.call("Input", id=id)  # This returns once the job has started.
    except CallError as error:
        if error.name != "io.instar.WrongState":
            raise
        raise Failure(f"{error}; submit with --pty or --stdin to attach, or use `instar logs -f {id}`") from None
    guest = _Guest(channel, id, has_pty=job.get("terminal", False))
    try:
        guest.join()
        asked: dict[str, Any] = {"id": id, "stream": "both", "follow": True, "tail": options.tail}
        copy_logs(channel, as_json=options.json, **asked)
    except _Left:
        guest.terminal.restore()
        if guest.problem:
            raise Failure(f"cannot give job {id} its input: {guest.problem}") from None
        complain(f"left job {id}, which runs on")
        return 0
    finally:
        guest.is_over = True
        guest.terminal.restore()
    return report(channel.call("Wait", id=id)["job"], as_json=options.json, always=False)


class _Guest:
    def __init__(self, channel: Channel, id: str, *, has_pty: bool) -> None:
        self._channel = channel
        self._id = id
        self._has_pty = has_pty
        self.terminal = terminal.Terminal()
        self._is_raw = has_pty and 0 in self.terminal.fds
        self._wants_to_leave = False
        self.is_over = False
        self.problem: str | None = None

    def join(self) -> None:
        signal.signal(_WAKE, self._on_wake)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_WAKE])
        if self._is_raw:
            complain(f"joined job {self._id}; Ctrl-] leaves it running")
            for signum in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(signum, self._leave)
            for signum in (signal.SIGWINCH, signal.SIGCONT):
                signal.signal(signum, self._on_wake)
            self._on_wake()
        threading.Thread(target=self._feed, daemon=True).start()

    def _leave(self, *_: object) -> None:
        if not self.is_over:
            self.is_over = True
            raise _Left

    def _on_wake(self, *_: object) -> None:
        if self._wants_to_leave:
            self._leave()
        elif self._is_raw and not self.is_over:
            self.terminal.make_raw()
            with contextlib.suppress(CallError):
                self._channel.call("Input", id=self._id, terminal=terminal.size())

    def _feed(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        channel = self._channel.another()
        try:
            self._wants_to_leave = self._copy_input(channel)
        except (InstarError, OSError) as error:
            self.problem, self._wants_to_leave = getattr(error, "strerror", None) or str(error), True
        os.kill(os.getpid(), _WAKE)

    def _copy_input(self, channel: Channel) -> bool:
        """Returns whether to leave. Only the end of a pipe or a file, or Ctrl-D, ends the job's input."""
        while data := self.terminal.read(lambda: os.kill(os.getpid(), _WAKE)):
            typed, key, _ = data.partition(_LEAVE_KEY) if self._is_raw else (data, b"", b"")
            send(channel, self._id, typed)
            if key:
                return True
        if self.terminal.has_hung_up():
            return True
        if not self._has_pty and terminal.has_input():
            channel.call("Input", id=self._id, offset=channel.call("Input", id=self._id)["offset"], close=True)
        return False


def send(channel: Channel, id: str, data: bytes) -> None:
    """After whatever the job has been given so far, by anyone."""
    while data and not (reply := channel.call("Input", id=id))["closed"]:
        encoded = binascii.b2a_base64(data, newline=False).decode()
        data = data[channel.call("Input", id=id, offset=reply["offset"], data=encoded)["offset"] - reply["offset"] :]
