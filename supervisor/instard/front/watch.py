"""The front's loop: forward signals, reap, and restart a daemon that dies or stays stuck."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time

from instard import linux
from instard.front import files
from instard.front.signals import REOPEN, STOP
from instard.stderr import SILENT_SIGNALS, name_of_signal, reopen, say, say_ignored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_SIGNALS = {signal.SIGCHLD, *SILENT_SIGNALS}
_START_SECONDS = 120.0
_STOP_SECONDS = 10.0
_STEADY_SECONDS = 10.0  # A daemon that served for this long was not part of a crash loop.
_MAX_RESTARTS = 10


def block_signals() -> None:
    """`Watch.run` unblocks them. Daemons inherit the mask, so no signal finds them without a handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def daemon_command(boot: dict[str, object]) -> list[str]:
    """The columns in tracebacks would cost 0.4 MiB."""
    return [str(boot["python"]), "-Xno_debug_ranges", "-P", "-m", "instard.daemon", json.dumps(boot)]


class State:
    """All that the front knows. It crosses an upgrade as JSON, in either direction, so keys are only added."""

    boot: dict[str, Any]  # What each daemon is told.
    locks: dict[str, int]
    listener: int
    link: int
    daemons_end: int
    hangups: int
    hangup: int
    announce = -1  # The pipe that `instard --detach` waits on.
    notify_socket = ""
    daemon: int | None = None
    candidates: Sequence[int] = ()
    reopeners: Sequence[Sequence[Any]] = ()  # The daemons that take SIGUSR2, each with its start ticks.
    deadline = 0.0  # When the daemon's next sign of life is due or, with no daemon, its restart.
    has_served = False
    serving_since: float | None = None
    restarts = 0
    stopping = False
    final_status = 0
    is_displaced = False  # Its files were deleted, and another instard has made them anew.

    def __init__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)

    @classmethod
    def fresh(cls, boot: dict[str, Any], listener: int, locks: dict[str, int], announce: int) -> State:
        state = cls({"boot": boot, "listener": listener, "locks": locks, "announce": announce})
        state.link, state.daemons_end = map(socket.socket.detach, socket.socketpair(type=socket.SOCK_SEQPACKET))
        state.hangups, state.hangup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        state.notify_socket = os.environ.pop("NOTIFY_SOCKET", "")
        return state

    def fds(self) -> list[int]:
        own = self.listener, self.link, self.daemons_end, self.hangups, self.hangup, self.announce
        return [fd for fd in (*own, *self.locks.values()) if fd >= 0]


class Upgrade:
    def __init__(self, python: str, archive: int, identity: str) -> None:
        self.python, self.archive, self.identity = python, archive, identity


class Watch:
    def __init__(self, state: State) -> None:
        self._state = state
        self._link = socket.socket(fileno=state.link)
        self._link.setblocking(False)
        self._status: int | None = None
        self._upgrade: Upgrade | None = None
        linux.become_subreaper()
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for signum in _SIGNALS:
            signal.signal(signum, lambda *_: None)

    def run(self) -> int | Upgrade:
        """Returns the status to exit with. For an upgrade, signals are blocked, and none is left unhandled."""
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._look()
        while self._status is None:
            left = self._state.deadline - time.monotonic()
            if self._upgrade:
                block_signals()
                self._look()
                upgrade, self._upgrade = self._upgrade, None
                if self._status is None:
                    return upgrade
            elif left <= 0:
                self._on_deadline()
            else:
                select.select([self._signals, self._state.link], [], [], left)
                self._look()
        self._kill_candidates()
        return self._status

    def _look(self) -> None:
        self._read_link()
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._signals, 1 << 16):
                self._on_signal(number)
        self._reap()

    def _on_deadline(self) -> None:
        if self._state.daemon is None:
            self._spawn()
            return
        self._read_link()  # If the front itself was stopped, the daemon's sign of life may be waiting unread.
        if time.monotonic() >= self._state.deadline:
            say("front", "error", f"daemon {self._state.daemon} is stuck; killing it")
            linux.signal_unless_gone(self._state.daemon, signal.SIGKILL)
            self._kill_candidates()
            self._state.deadline = time.monotonic() + _STOP_SECONDS

    def _spawn(self) -> None:
        state = self._state
        fds = {"front_fd": state.daemons_end, "hangup_fd": state.hangups, "rpc_fd": state.listener}
        mode = "restart" if state.has_served else "start"
        command = daemon_command({**state.boot, **fds, "front_pid": os.getpid(), "mode": mode})
        for fd in fds.values():
            os.set_inheritable(fd, True)
        stdin = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        try:
            self._state.daemon = os.posix_spawn(
                command[0], command, os.environ, file_actions=stdin, setsigmask=_SIGNALS
            )
            self._state.deadline = time.monotonic() + _START_SECONDS
        except OSError as error:
            self._on_daemon_gone(f"could not run {command[0]}: {error.strerror}")

    def _on_signal(self, signum: int) -> None:
        if signum == signal.SIGHUP:
            with contextlib.suppress(BlockingIOError):
                os.write(self._state.hangup, b"1")
        elif signum in REOPEN:
            self._reopen_log()
            for pid, ticks in self._state.reopeners:
                linux.signal_process(pid, ticks, signal.SIGUSR2)
        elif signum in STOP:
            if signum not in (signal.SIGTERM, signal.SIGINT):
                say("front", "info", f"stopping on {name_of_signal(signum)}")
            self._stop()
            if self._state.daemon is None:
                self._status = 0
            else:
                linux.signal_unless_gone(self._state.daemon, signal.SIGTERM)
        elif signum != signal.SIGCHLD:
            say_ignored("front", signum)

    def _reopen_log(self) -> None:
        if path := self._state.boot["log"]:
            reopen("front", str(path))

    def _stop(self) -> None:
        if not self._state.stopping:
            self._state.stopping = True
            self._state.deadline = time.monotonic() + _STOP_SECONDS
            self._notify("STOPPING=1")

    def _read_link(self) -> None:
        while True:
            try:
                packet, rights, _, _ = self._link.recvmsg(1 << 14, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                return
            fds = [int.from_bytes(data[:4], sys.byteorder) for _, _, data in rights]
            self._on_message(json.loads(packet), fds)
            for fd in fds:
                os.close(fd)

    def _on_message(self, message: dict[str, Any], fds: list[int]) -> None:
        """It takes from `fds` what it keeps."""
        state, op, pid = self._state, message["op"], message["pid"]
        if op == "candidate":
            state.candidates = [*filter(linux.start_ticks, state.candidates), pid]
            if message["parent"] != state.daemon and linux.is_our_child(pid):
                os.kill(pid, signal.SIGKILL)
        elif op == "reopens":
            alive = [(other, ticks) for other, ticks in state.reopeners if linux.start_ticks(other) == ticks]
            state.reopeners = [*alive, (pid, linux.start_ticks(pid))]
        elif op == "reopen":
            self._reopen_log()
        elif op == "promote" and pid in state.candidates and message["parent"] == state.daemon:
            state.daemon = pid
            state.candidates = [message["parent"]]  # So the old daemon can be killed, should it fail to exit.
            if state.stopping:
                linux.signal_unless_gone(pid, signal.SIGTERM)
        elif pid != state.daemon:
            return
        elif op == "alive":
            state.deadline = time.monotonic() + message["within"]
        elif op == "serving":
            self._on_serving()
        elif op == "stopping":
            state.final_status = message.get("status", 0)
            self._stop()
        elif op == "upgrade" and fds and not self._upgrade:
            self._upgrade = Upgrade(message["python"], fds.pop(), message["identity"])
        elif op == "listener" and fds:
            state.listener, fds[0] = fds[0], state.listener
        elif op == "mend":
            self._mend_files()

    def _on_serving(self) -> None:
        state = self._state
        state.serving_since = time.monotonic()
        if state.announce >= 0:
            with contextlib.suppress(BrokenPipeError):
                os.write(state.announce, b"1")
            os.close(state.announce)
            state.announce = -1
        if not state.has_served:
            state.has_served = True
            self._notify("READY=1")

    def _mend_files(self) -> None:
        state = self._state
        try:
            holders = [files.try_lock(path, state.locks) for path in list(state.locks)]
            if holders == [None] * len(holders):
                files.write_pidfile(state.boot["run_dir"])
                return
        except OSError as error:
            say("front", "error", f"cannot make {error.filename} anew: {error.strerror}")
            return
        say("front", "error", "the files of this instance were deleted, and another instard has taken its place")
        state.is_displaced, state.final_status = True, 1
        self._on_signal(signal.SIGTERM)

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            self._read_link()  # A daemon may have named its successor just before it exited.
            self._state.candidates = [other for other in self._state.candidates if other != pid]
            if pid == self._state.daemon:
                code = os.waitstatus_to_exitcode(status)
                self._on_daemon_gone(f"was killed by signal {-code}" if code < 0 else f"exited with {code}", code)

    def _on_daemon_gone(self, how: str, code: int | None = None) -> None:
        self._state.daemon = None
        self._kill_candidates()
        if self._state.serving_since is not None and time.monotonic() - self._state.serving_since > _STEADY_SECONDS:
            self._state.restarts = 0
        self._state.serving_since = None
        if self._state.stopping and code in (0, -signal.SIGTERM):  # SIGTERM kills a daemon that is still loading.
            self._status = self._state.final_status
        elif self._state.stopping or not self._state.has_served:
            if code != os.EX_CONFIG:  # A daemon that exits with that status has said why.
                say("front", "error", f"the daemon {how}")
            self._status = 1
        elif self._state.restarts == _MAX_RESTARTS:
            say("front", "error", f"the daemon {how}; giving up after {_MAX_RESTARTS} restarts, jobs run on")
            self._status = 1
        else:
            say("front", "error", f"the daemon {how}; restarting it from the last applied config")
            self._state.deadline = time.monotonic() + 0.1 * self._state.restarts
            self._state.restarts += 1

    def _kill_candidates(self) -> None:
        """A candidate that is not yet our child stays on the list, until its parent's death makes it ours."""
        ours = list(filter(linux.is_our_child, self._state.candidates))
        for pid in ours:  # The pid of a child that we have not reaped cannot have been reused.
            os.kill(pid, signal.SIGKILL)
        self._state.candidates = [pid for pid in self._state.candidates if pid not in ours]

    def _notify(self, state: str) -> None:
        if address := self._state.notify_socket:
            if address.startswith("@"):  # The name is abstract.
                address = "\0" + address[1:]
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.sendto(state.encode(), socket.MSG_DONTWAIT, address)
