"""run: a job with our stdin, our output and our signals."""

from __future__ import annotations

import argparse
import binascii
import contextlib
import errno
import os
import select
import signal
import stat
import termios
import threading
import tty

from instar.errors import CallError, InstarError
from instarctl.control import report
from instarctl.launch import submission, submit_arguments
from instarctl.logs import copy_logs
from instarctl.output import Failure, UsageError, complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from instar._channel import Channel

_CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_CHUNK = 1 << 16


def run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pty", action="store_true", help="give it a terminal, as for a shell")
    parser.add_argument("-n", "--no-stdin", action="store_true", help="leave stdin unread, as in a `while read` loop")
    submit_arguments(parser)


def run(channel: Channel, options: argparse.Namespace) -> int:
    if options.array is not None:
        raise UsageError("an array cannot be attached; submit it, then wait for it")
    if options.pty and (options.output or options.error):
        raise UsageError("with --pty, all output goes to the terminal")
    feeds = not options.no_stdin and (options.pty or _has_input())
    request = submission(options) | ({"terminal": _size()} if options.pty else {"stdin": feeds}) | {"attached": True}
    channel.call("Status")  # While no daemon answers, Ctrl-C must still end us.
    relay = _Relay(channel, has_terminal=options.pty)
    id = channel.call("Submit", **request)["id"]
    relay.attach(id)
    try:
        if not options.json and os.isatty(2):
            _say_why_it_waits(channel, id)
        with contextlib.ExitStack() as stack:
            if options.pty and feeds and os.isatty(0):
                channel.call("Input", id=id, terminal=_size())  # Until it starts, Ctrl-C is still ours.
                stack.enter_context(_raw_mode())
            if feeds:
                threading.Thread(target=relay.feed, daemon=True).start()
            is_whole = copy_logs(channel, as_json=options.json, id=id, stream="both", follow=True, attached=True)
    except OSError:
        relay.cancel()  # Nobody reads it any more, as after `| head`.
        raise
    status = report(channel.call("Wait", id=id)["job"], as_json=options.json, always=False)
    if not is_whole:
        raise Failure(f"some output of job {id} is missing; see jobs.log_size, or use --output")
    if relay.problem:
        raise Failure(f"job {id} did not get all of its input: {relay.problem}")
    return status


def _has_input() -> bool:
    info = os.fstat(0)
    return not (stat.S_ISCHR(info.st_mode) and info.st_rdev == os.stat(os.devnull).st_rdev)


def _say_why_it_waits(channel: Channel, id: str) -> None:
    if (job := channel.call("GetJob", id=id)["job"])["state"] == "queued" and job["reason"]:
        complain(f"job {id} is queued: {job['reason']}")


def _size() -> dict[str, int]:
    columns, rows = next((os.get_terminal_size(fd) for fd in (0, 1, 2) if os.isatty(fd)), (80, 24))
    return {"rows": rows, "columns": columns}


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # It may have hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, before)


class _Relay:
    """Takes over our signals before the job is submitted, so that none can leave it behind."""

    def __init__(self, channel: Channel, *, has_terminal: bool) -> None:
        self._channel = channel
        self._has_terminal = has_terminal
        self._id: str | None = None
        self._early: list[int] = []
        self._cancels = 0
        self.problem: str | None = None
        for signum in (*_CANCELLING, *_FORWARDED, *[signal.SIGWINCH] * has_terminal):
            if signal.getsignal(signum) != signal.SIG_IGN:
                signal.signal(signum, self._on_signal)

    def attach(self, id: str) -> None:
        self._id = id
        for signum in self._early:
            self._on_signal(signum)

    def cancel(self) -> None:
        self._cancels += 1
        if self._has_terminal:  # An interactive shell ignores SIGTERM.
            with contextlib.suppress(CallError):
                if self._channel.call("GetJob", id=self._id)["job"]["pid"]:
                    self._channel.call("Signal", id=self._id, signal=signal.SIGHUP)
        self._channel.call("Cancel", id=self._id, graceSeconds=0 if self._cancels > 1 else None)

    def _on_signal(self, signum: int, _: object = None) -> None:
        if self._id is None:
            self._early.append(signum)
        elif signum in _CANCELLING:
            self.cancel()
        else:
            with contextlib.suppress(CallError, OSError):  # It has no process just now.
                if signum == signal.SIGWINCH:
                    self._channel.call("Input", id=self._id, terminal=_size())
                else:
                    self._channel.call("Signal", id=self._id, signal=signum)

    def feed(self) -> None:
        # With SIGTTIN blocked, reading the terminal from the background fails instead of stopping us.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        channel, offset = self._channel.another(), 0
        try:
            while True:
                data = _read()
                is_last = not data
                if is_last and self._has_terminal:
                    data = b"\4\4"  # The first may only end a line.
                start = offset
                while offset < start + len(data) or (is_last and not self._has_terminal):
                    encoded = binascii.b2a_base64(data[offset - start :], newline=False).decode()
                    reply = channel.call("Input", id=self._id, offset=offset, data=encoded, close=not data)
                    if reply["closed"]:
                        return
                    offset = min(reply["offset"], start + len(data))  # It is further on, if --key found an old job.
                if is_last:
                    return
        except (InstarError, OSError) as error:
            self.problem = getattr(error, "strerror", None) or str(error)
            with contextlib.suppress(InstarError):
                channel.call("Cancel", id=self._id)


def _read() -> bytes:
    while True:
        try:
            return os.read(0, _CHUNK)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno in (errno.EIO, errno.EBADF):  # We are in the background, or under nohup.
                return b""
            raise
