"""What ties a job to `run`: our signals, our terminal and our stdin.

Signal handlers, which run in the main thread, cancel the job and set the terminal's modes. A second thread
feeds the job its input.
"""

from __future__ import annotations

import binascii
import contextlib
import os
import signal
import threading
import time
from queue import SimpleQueue

from instar.errors import CallError, InstarError
from instarctl import signals, terminal
from instarctl.output import complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from instar._channel import Channel

_CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_NUDGE = signal.SIGURG  # The feeding thread sends this. Python runs the handlers of lower numbers first.
_HANG_UP_SECONDS = 1.0  # How long a shell may take to pass a hang-up on to its background jobs.
_STALL_SECONDS = 1.0


def _state(channel: Channel, id: str | None) -> str:
    return str(channel.call("GetJob", id=id)["job"]["state"])


class Tether:
    """Takes over our signals before the job is submitted, so that none can leave it behind."""

    def __init__(self, channel: Channel, *, has_pty: bool, feeds: bool) -> None:
        self._channel = channel
        self._has_pty = has_pty
        self._feeds = feeds
        self.terminal = terminal.Terminal()
        self._id: str | None = None
        self._early: list[int] = []
        self._forwarded: set[int] = set()
        self._interrupts = 0
        self._has_cancelled = False
        self._shares_terminal = False
        self._nudged: SimpleQueue[None] = SimpleQueue()
        self.cancelled_by: int | None = None
        self.problem: str | None = None
        for signum in filter(signals.is_heeded, (*_CANCELLING, *_FORWARDED)):
            signal.signal(signum, self._on_signal)
        signal.signal(_NUDGE, self._on_nudge)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_NUDGE])

    def attach(self, id: str) -> None:
        self._id = id
        for signum in self._early:
            self._act_on(signum)

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Inside this block the job has our input, and with a pty our terminal."""
        try:
            if self._has_pty and self.terminal.fds:
                self._share_terminal()
            if self._feeds:
                threading.Thread(target=self._feed, daemon=True).start()
            yield
        finally:
            self._shares_terminal = False
            self.terminal.restore()

    def check_input(self) -> None:
        """While our stdin is quiet, the feeding thread does not learn that the job's has ended early."""
        if self._feeds and 0 not in self.terminal.fds and not self.problem:
            try:
                self._channel.call("Input", id=self._id)
            except CallError as error:
                self.problem = str(error) if error.name == "io.instar.Interrupted" else None

    def share_fate(self, job: dict[str, Any]) -> None:
        """If the job died of a signal that was meant for us, so do we."""
        if self.cancelled_by:
            return
        if job["signal"] in self._forwarded:
            signals.die_at_exit(job["signal"])
        elif job["signal"] == signal.SIGINT and signals.is_heeded(signal.SIGINT) and self.terminal.gave_interrupt():
            # Raw mode kept that Ctrl-C from the script or pipeline that we are part of.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            signals.die_at_exit(signal.SIGINT)
            os.killpg(0, signal.SIGINT)

    def release(self) -> None:
        """Python drops its handlers as it exits, when the second SIGHUP of a hang-up may be on its way."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGALRM])

    def cancel(self, signum: int) -> None:
        """Only Ctrl-C hurries an earlier cancel: a hang-up comes twice, and so does the SIGTERM of `timeout`."""
        is_first = not self._has_cancelled
        self._has_cancelled = True
        self.cancelled_by = self.cancelled_by or signum
        if signum not in (signal.SIGHUP, signal.SIGPIPE):
            signals.die_at_exit(signum)
        if is_first or signum == signal.SIGINT:
            self._send_cancel(self._channel, grace=None if is_first else 0)
            signal.signal(signal.SIGALRM, self._leave_stalled_reader)
            signal.setitimer(signal.ITIMER_REAL, _STALL_SECONDS, _STALL_SECONDS)

    def _leave_stalled_reader(self, *_: object) -> None:
        """Once the job has ended, a reader that takes no more of its output must not keep us."""
        if self.cancelled_by and signals.is_output_stalled() and _state(self._channel, self._id) != "stopping":
            raise signals.Interrupted(self.cancelled_by)

    def _on_signal(self, signum: int, _: object) -> None:
        if signum == signal.SIGINT:
            self._interrupts += 1
        if self._interrupts > 2 and signum == signal.SIGINT:
            complain("not waiting for the daemon any longer; see `instar ps` for whether the job has ended")
            raise KeyboardInterrupt
        if self._id is None:
            self._early.append(signum)
        else:
            self._act_on(signum)

    def _act_on(self, signum: int) -> None:
        if signum in _CANCELLING:
            self.cancel(signum)
            return
        self._forwarded.add(signum)
        try:
            self._channel.call("Signal", id=self._id, signal=signum)
        except CallError:  # The job has no process just now.
            if signum == signal.SIGQUIT:
                self.cancel(signum)

    def _share_terminal(self) -> None:
        # This returns once the job has started. Until then, Ctrl-C and Ctrl-Z are ours.
        self._channel.call("Input", id=self._id, terminal=terminal.size())
        self._shares_terminal = True
        signal.signal(signal.SIGWINCH, self._send_size)
        signal.signal(signal.SIGCONT, self._take_terminal)
        if signals.is_heeded(signal.SIGTSTP):
            signal.signal(signal.SIGTSTP, self._stop)
        self._take_terminal()

    def _take_terminal(self, *_: object) -> None:
        if self._shares_terminal and self._feeds and 0 in self.terminal.fds:
            self.terminal.make_raw()
        self._send_size()  # Only the foreground is told of a new size.

    def _send_size(self, *_: object) -> None:
        if self._shares_terminal and not self.terminal.has_hung_up():
            with contextlib.suppress(CallError):
                self._channel.call("Input", id=self._id, terminal=terminal.size())

    def _stop(self, *_: object) -> None:
        self.terminal.restore()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._stop)
        self._take_terminal()  # No SIGCONT comes if the kernel did not stop us, for want of a shell.

    def _on_nudge(self, *_: object) -> None:
        self._take_terminal()
        self._nudged.put(None)

    def _nudge(self) -> None:
        """Returns once the main thread has looked at the terminal, and at every signal that came before."""
        os.kill(os.getpid(), _NUDGE)
        self._nudged.get()

    def _feed(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        channel = self._channel.another()
        offset = 0
        try:
            while data := self.terminal.read(self._nudge):
                if 0 in self.terminal.fds:  # Someone may have typed through `attach` meanwhile.
                    offset = max(offset, channel.call("Input", id=self._id, offset=offset)["offset"])
                if not self._send(channel, offset, data):
                    return
                offset += len(data)
            self._end_input(channel, offset)
        except (InstarError, OSError) as error:
            self.problem = getattr(error, "strerror", None) or str(error)
            with contextlib.suppress(InstarError):
                self._send_cancel(channel)

    def _send(self, channel: Channel, start: int, data: bytes) -> bool:
        """Returns whether the job takes more input."""
        offset = start
        while offset < start + len(data):  # The offset may leap ahead, if --key found an old job.
            encoded = binascii.b2a_base64(data[offset - start :], newline=False).decode()
            reply = channel.call("Input", id=self._id, offset=offset, data=encoded)
            if reply["closed"]:
                return False
            offset = reply["offset"]
        return True

    def _end_input(self, channel: Channel, offset: int) -> None:
        """Input that a hang-up or a Ctrl-C cut short must not pass for whole: the job would act on it and succeed."""
        has_hung_up = self.terminal.has_hung_up()
        if has_hung_up and self.terminal.was_foreground and (self._has_pty or signals.is_heeded(signal.SIGHUP)):
            self._hang_up(channel)
        elif has_hung_up:
            time.sleep(_HANG_UP_SECONDS)
        self._nudge()
        if self._has_pty:
            is_cut_short = self.cancelled_by or (has_hung_up and 0 in self.terminal.fds)
            if not is_cut_short:
                self._send(channel, offset, b"\4\4")  # Ctrl-D goes twice, as the first may only end a line.
            return
        while self.cancelled_by and _state(channel, self._id) == "running":
            time.sleep(0.05)
        channel.call("Input", id=self._id, offset=offset, data="", close=True)

    def _hang_up(self, channel: Channel) -> None:
        """Cancels without waiting for SIGHUP, which never comes if the terminal is not our controlling one."""
        self.cancelled_by = self.cancelled_by or signal.SIGHUP
        self._send_cancel(channel)

    def _send_cancel(self, channel: Channel, grace: float | None = None) -> None:
        try:
            channel.call("Cancel", id=self._id, graceSeconds=grace, hangUp=self._has_pty or None)
        except CallError as error:
            if error.parameters.get("parameter") != "hangUp":
                raise
            # A daemon of the first release needs two calls. If the signal came first, the job could end as succeeded.
            if channel.call("Cancel", id=self._id, graceSeconds=grace)["job"]["pid"]:
                with contextlib.suppress(CallError):
                    channel.call("Signal", id=self._id, signal=signal.SIGHUP)
