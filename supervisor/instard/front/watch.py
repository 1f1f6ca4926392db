"""The front's loop: forward signals, reap, and restart a daemon that dies or stays stuck."""

import contextlib
import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable

from instard import linux
from instard.front.signals import REOPEN, STOP
from instard.stderr import SILENT_SIGNALS, name_of_signal, reopen, say, say_ignored

_SIGNALS = {signal.SIGCHLD, *SILENT_SIGNALS}
_START_SECONDS = 120.0
_STOP_SECONDS = 10.0
_STEADY_SECONDS = 10.0  # A daemon that served for this long was not part of a crash loop.
_MAX_RESTARTS = 10


def block_signals() -> None:
    """`Watch.run` unblocks them. Daemons inherit the mask, so no signal finds them without a handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def daemon_command(boot: dict[str, object]) -> list[str]:
    return [str(boot["python"]), "-P", "-m", "instard.daemon", json.dumps(boot)]


class Watch:
    def __init__(self, boot: dict[str, object], listener: socket.socket, on_serving: Callable[[], None]):
        self._link, self._daemons_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.setblocking(False)
        hangups, self._hangup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._listener = listener
        self._fds = {
            "front_fd": self._daemons_end.fileno(),
            "hangup_fd": hangups,
            "rpc_fd": listener.fileno(),
        }
        self._boot = {**boot, **self._fds, "front_pid": os.getpid()}
        self._on_serving = on_serving
        self._notify_socket = os.environ.pop("NOTIFY_SOCKET", "")
        self._daemon: int | None = None
        self._candidates: set[int] = set()
        self._reopeners: dict[int, int | None] = {}  # The daemons that take SIGUSR2, and their start ticks.
        self._deadline = 0.0  # When the daemon's next sign of life is due or, with no daemon, its restart.
        self._has_served = False
        self._serving_since: float | None = None
        self._restarts = 0
        self._stopping = False
        self._final_status = 0
        self._status: int | None = None

    def run(self) -> int:
        linux.become_subreaper()
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for signum in _SIGNALS:
            signal.signal(signum, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        while self._status is None:
            if time.monotonic() >= self._deadline:
                self._on_deadline()
                continue
            select.select([signals, self._link.fileno()], [], [], max(self._deadline - time.monotonic(), 0))
            self._read_link()
            with contextlib.suppress(BlockingIOError):
                for number in os.read(signals, 4096):
                    self._on_signal(number)
            self._reap()
        self._kill_candidates()
        return self._status

    def _on_deadline(self) -> None:
        if self._daemon is None:
            self._spawn()
            return
        self._read_link()  # If the front itself was stopped, the daemon's sign of life may be waiting unread.
        if time.monotonic() >= self._deadline:
            say("front", "error", f"daemon {self._daemon} is stuck; killing it")
            linux.signal_unless_gone(self._daemon, signal.SIGKILL)
            self._kill_candidates()
            self._deadline = time.monotonic() + _STOP_SECONDS

    def _spawn(self) -> None:
        command = daemon_command({**self._boot, "mode": "restart" if self._has_served else "start"})
        for fd in self._fds.values():
            os.set_inheritable(fd, True)
        stdin = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        try:
            self._daemon = os.posix_spawn(command[0], command, os.environ, file_actions=stdin, setsigmask=_SIGNALS)
            self._deadline = time.monotonic() + _START_SECONDS
        except OSError as error:
            self._on_daemon_gone(f"could not run {command[0]}: {error.strerror}")

    def _on_signal(self, signum: int) -> None:
        if signum == signal.SIGHUP:
            with contextlib.suppress(BlockingIOError):
                os.write(self._hangup, b"1")
        elif signum in REOPEN:
            self._reopen_log()
            for pid, ticks in self._reopeners.items():
                linux.signal_process(pid, ticks, signal.SIGUSR2)
        elif signum in STOP:
            if signum not in (signal.SIGTERM, signal.SIGINT):
                say("front", "info", f"stopping on {name_of_signal(signum)}")
            self._stop()
            if self._daemon is None:
                self._status = 0
            else:
                linux.signal_unless_gone(self._daemon, signal.SIGTERM)
        elif signum != signal.SIGCHLD:
            say_ignored("front", signum)

    def _reopen_log(self) -> None:
        if path := self._boot["log"]:
            reopen("front", str(path))

    def _stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._deadline = time.monotonic() + _STOP_SECONDS
            self._notify("STOPPING=1")

    def _read_link(self) -> None:
        while True:
            try:
                message = json.loads(self._link.recv(4096))
            except BlockingIOError:
                return
            op, pid = message["op"], message["pid"]
            if op == "candidate":
                self._candidates = {other for other in self._candidates if linux.start_ticks(other)} | {pid}
                if message["parent"] != self._daemon and linux.is_our_child(pid):
                    os.kill(pid, signal.SIGKILL)
            elif op == "reopens":
                known = self._reopeners.items()
                self._reopeners = {other: ticks for other, ticks in known if linux.start_ticks(other) == ticks}
                self._reopeners[pid] = linux.start_ticks(pid)
            elif op == "reopen":
                self._reopen_log()
            elif op == "promote" and pid in self._candidates and message["parent"] == self._daemon:
                self._daemon = pid
                self._candidates = {message["parent"]}  # So the old daemon can be killed, should it fail to exit.
                if self._stopping:
                    linux.signal_unless_gone(pid, signal.SIGTERM)
            elif pid != self._daemon:
                continue
            elif op == "alive":
                self._deadline = time.monotonic() + message["within"]
            elif op == "serving":
                self._serving_since = time.monotonic()
                if not self._has_served:
                    self._has_served = True
                    self._on_serving()
                    self._notify("READY=1")
            elif op == "stopping":
                self._final_status = message.get("status", 0)
                self._stop()

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            self._read_link()  # A daemon may have named its successor just before it exited.
            self._candidates.discard(pid)
            if pid == self._daemon:
                code = os.waitstatus_to_exitcode(status)
                self._on_daemon_gone(f"was killed by signal {-code}" if code < 0 else f"exited with {code}", code)

    def _on_daemon_gone(self, how: str, code: int | None = None) -> None:
        self._daemon = None
        self._kill_candidates()
        if self._serving_since is not None and time.monotonic() - self._serving_since > _STEADY_SECONDS:
            self._restarts = 0
        self._serving_since = None
        if self._stopping and code in (0, -signal.SIGTERM):  # SIGTERM kills a daemon that is still loading.
            self._status = self._final_status
        elif self._stopping or not self._has_served:
            if code != os.EX_CONFIG:  # A daemon that exits with that status has said why.
                say("front", "error", f"the daemon {how}")
            self._status = 1
        elif self._restarts == _MAX_RESTARTS:
            say("front", "error", f"the daemon {how}; giving up after {_MAX_RESTARTS} restarts, jobs run on")
            self._status = 1
        else:
            say("front", "error", f"the daemon {how}; restarting it from the last applied config")
            self._deadline = time.monotonic() + 0.1 * self._restarts
            self._restarts += 1

    def _kill_candidates(self) -> None:
        """A candidate that is not yet our child stays on the list, until its parent's death makes it ours."""
        for pid in list(self._candidates):
            if linux.is_our_child(pid):  # The pid of a child that we have not reaped cannot have been reused.
                os.kill(pid, signal.SIGKILL)
                self._candidates.remove(pid)

    def _notify(self, state: str) -> None:
        if address := self._notify_socket:
            if address.startswith("@"):  # The name is abstract.
                address = "\0" + address[1:]
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.sendto(state.encode(), socket.MSG_DONTWAIT, address)
