"""The keeper's life: its start, its link to the daemon, its upgrade in place and its end."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import json
import os
import signal
import socket
import sys
import time

from instard import linux
from instard.frames import Frames
from instard.keeper import ABILITIES, PROTOCOL, SOCKET_NAME
from instard.keeper.children import Children
from instard.keeper.forker import Forker
from instard.keeper.loop import Loop
from instard.keeper.thaw import thaw
from instard.stderr import SILENT_SIGNALS, reopen, say, say_ignored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_IDLE_SECONDS = 30.0  # Long enough for the front to restart a crashed daemon.
_SIGNALS = {signal.SIGCHLD, *SILENT_SIGNALS}
_REOPEN = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_THAW_SECONDS = 0.25
_THAWS = 120  # In a shutdown, the jobs may get their SIGTERM well after we got ours.


def command(python: str, archive: int, *arguments: str) -> list[str]:
    return [python, "-I", "-S", "-Xutf8", f"/proc/self/fd/{archive}", "instar-keeper", *arguments]


def main(version: str, code: str, instance: str) -> int:
    """Arguments: instar-keeper STATE_DIR [SNAPSHOT_FD]. `instance` names the cgroup of the jobs."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # `Keeper.run` unblocks them.
    # `Keeper` does not set these handlers, since the self-check builds one and needs SIGALRM to end it if it hangs.
    for signum in SILENT_SIGNALS:
        signal.signal(signum, lambda *_: None)
    faulthandler.enable(2, all_threads=False)
    state_dir, *snapshot_fd = sys.argv[2:]
    os.set_inheritable(int(os.path.basename(sys.argv[0])), False)
    folder = os.path.join(state_dir, "keeper")
    if snapshot_fd:
        with open(int(snapshot_fd[0])) as file:
            snapshot = json.load(file)
        for fd in snapshot["fds"]:
            os.set_inheritable(fd, False)
    else:
        if os.fork():
            return 0
        os.chdir("/")
        snapshot = claim(folder)
        if snapshot is None:
            return 0
    keeper = Keeper(state_dir, snapshot, {"version": version, "code": code}, instance)
    os.dup2(2, 1)  # The daemon that started us waits for the end of our stdout.
    keeper.reopen_log()  # The code that ran before an upgrade may have missed a rotation of the log.
    keeper.run()
    return 0


def claim(folder: str, lock: int | None = None) -> dict[str, Any] | None:
    """None if another keeper has the lock."""
    with contextlib.chdir(folder):  # A socket's address must be short, so we bind to a relative path.
        if lock is None:
            lock = os.open("lock", os.O_RDWR | os.O_CREAT, 0o600)
            if linux.try_lock(lock) is not None:
                os.close(lock)
                return None
        with contextlib.suppress(FileNotFoundError):
            os.unlink(SOCKET_NAME)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(SOCKET_NAME)
        listener.listen()
    return {"lock": lock, "listener": listener.detach(), "epoch": 0}


class Keeper:
    def __init__(self, state_dir: str, snapshot: dict[str, Any], identity: dict[str, str], instance: str = "") -> None:
        linux.set_process_name("instar-keeper")
        linux.become_subreaper()
        self._hello = {
            **identity,
            "protocol": PROTOCOL,
            "abilities": ABILITIES,
            "pid": os.getpid(),
            "fd_limit": linux.raise_fd_limit(),
        }
        self._state_dir = state_dir
        self._instance = instance
        self._epoch: int = snapshot["epoch"]
        self._link: Frames | None = None
        self._link_is_full = False
        self._alone_since = time.monotonic()
        self._released = False
        self._terminated = False
        self._keeps_cgroups = False
        self._loop = Loop()
        self._listen(snapshot)
        self._loop.later(_IDLE_SECONDS, lambda: None)
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._loop.watch(self._signals, self._on_signals)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        folder = os.path.join(state_dir, "keeper")
        logs = os.path.join(state_dir, "logs")
        self._forker = Forker(sys.argv[0], self._loop)
        self._children = Children(folder, logs, self._loop, self._send, self._forker)
        self._children.sockets.listening = snapshot.get("sockets", {})
        if "tasks" in snapshot:
            self._children.resume(snapshot["tasks"])
        else:
            self._children.recover()

    def run(self) -> None:
        gc.collect()
        linux.release_free_memory()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._children.reap()
        while self._is_needed():
            try:
                self.turn()
            except Exception as error:
                # Dying would cost every exit status. The daemon sorts things out when it attaches again.
                say("keeper", "error", f"{error!r}; going on")
                sys.__excepthook__(type(error), error, error.__traceback__)  # `traceback` would cost 0.4 MiB.
                self._drop(self._link)
                time.sleep(0.1)
        self._forker.stop()
        if self._terminated:
            # A main process that died of the shutdown's SIGTERM may have left others frozen.
            thaw(self._instance, every_job=True)

    def reopen_log(self) -> None:
        reopen("keeper", os.path.join(self._state_dir, "keeper", "keeper.log"))

    def turn(self) -> None:
        self._loop.turn()
        self._send_queued()

    def _is_needed(self) -> bool:
        if self._children.any_running():
            return True
        if self._terminated:
            return False
        if self._children.outputs.any_open() or (self._keeps_cgroups and self._children.any_unrecorded()):
            return True
        if self._released:
            return False
        return self._link is not None or time.monotonic() - self._alone_since < _IDLE_SECONDS

    def _on_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for signum in set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
                if signum == signal.SIGTERM:
                    self._on_sigterm()
                elif signum in _REOPEN:
                    self._mend_files()
                    self.reopen_log()
                else:
                    say_ignored("keeper", signum)
        self._children.reap()

    def _mend_files(self) -> None:
        """A cleaner may have deleted them. The daemon that cannot reach us asks for this."""
        folder = os.path.join(self._state_dir, "keeper")
        try:
            has_lock = linux.is_file_at(self._lock, os.path.join(folder, "lock"))
            if has_lock and os.path.exists(os.path.join(folder, SOCKET_NAME)):
                return
            os.makedirs(self._state_dir, 0o700, exist_ok=True)
            os.makedirs(folder, 0o700, exist_ok=True)
            claimed = claim(folder, self._lock if has_lock else None)
        except OSError as error:
            say("keeper", "error", f"cannot make its files in {folder} anew: {error.strerror}")
            return
        if claimed:
            if not has_lock:
                os.close(self._lock)
            self._loop.unwatch(self._listener.fileno())
            self._listener.close()
            self._listen(claimed)
            self._children.rewrite_journal()

    def _listen(self, claimed: dict[str, Any]) -> None:
        self._lock: int = claimed["lock"]
        self._listener: socket.socket = socket.socket(fileno=claimed["listener"])
        self._listener.setblocking(False)
        self._loop.watch(self._listener.fileno(), self._accept)

    def _on_sigterm(self) -> None:
        """When the host shuts down, the jobs get SIGTERM too. Stay, and record how they end."""
        say("keeper", "info", "leaving on SIGTERM, once no child runs")
        self._terminated = True
        self._children.mark_halt()
        self._thaw(_THAWS)

    def _thaw(self, times: int) -> None:
        if times:
            self._loop.later(_THAW_SECONDS, functools.partial(self._thaw, times - 1))
            thaw(self._instance, every_job=False)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        _, uid = linux.peer_of(sock)
        if uid == os.geteuid():
            self._loop.watch(sock.fileno(), functools.partial(self._read, Frames(sock)))
        else:
            sock.close()

    def _read(self, link: Frames) -> None:
        try:
            frames = link.receive()
        except ConnectionError:
            self._drop(link)
            return
        for frame in frames:
            message = json.loads(frame)
            if message["op"] == "attach" and message["epoch"] >= self._epoch:
                self._keeps_cgroups = message.get("holds_cgroups", False)
                self._children.outputs.room.caps = message.get("caps", {})
                self._attach(link, message["epoch"])
            elif link is not self._link:
                self._drop(link)
                return
            else:
                fds = link.take_fds(message.get("fds", 0))
                try:
                    self._obey(message, fds)
                finally:
                    for fd in fds:
                        os.close(fd)

    def _attach(self, link: Frames, epoch: int) -> None:
        self._drop(self._link)
        self._link = link
        self._link_is_full = False
        self._epoch = epoch
        self._released = False
        self._forker.follow_keeper()
        sockets = self._children.sockets.listening
        state = {"op": "state", **self._hello, **self._children.state(), "sockets": list(sockets), "fds": len(sockets)}
        link.queue(json.dumps(state).encode(), [os.dup(fd) for fd in sockets.values()])

    def _obey(self, message: dict[str, Any], fds: list[int]) -> None:
        match message["op"]:
            case "launch":
                self._children.launch(message, fds)
            case "adopt":
                self._children.adopt(message["task"])
            case "report":
                self._children.report(message["id"])
            case "watch":
                self._children.outputs.watch(message["id"], message["end"])
            case "hold":
                self._children.set_reader_offset(message["id"], message["offset"])
            case "socket":
                self._children.sockets.keep(message["address"], fds.pop() if fds else None)
            case "drain":
                self._children.close_output(message["id"], killed=message.get("killed", False))
            case "forget":
                self._children.forget(message["id"], logs=message.get("logs", False))
            case "input":
                self._children.feed(message)
            case "resize":
                self._children.inputs.resize(message["id"], *message["terminal"])
            case "upgrade":
                self._upgrade(message["python"], fds[0])
            case "release":
                self._released = True

    def _send(self, message: dict[str, Any]) -> None:
        if self._link:
            self._link.queue(json.dumps(message).encode())

    def _send_queued(self) -> None:
        if self._link:
            try:
                is_full = not self._link.flush()
            except OSError:
                return  # The link is readable too, and may hold the daemon's last words.
            if is_full != self._link_is_full:
                self._link_is_full = is_full
                self._loop.want_write(self._link.sock.fileno(), is_full)

    def _drop(self, link: Frames | None) -> None:
        if link:
            self._loop.unwatch(link.sock.fileno())
            link.close()
            if link is self._link:
                self._link = None
                self._alone_since = time.monotonic()
                self._loop.later(_IDLE_SECONDS, lambda: None)

    def snapshot(self) -> dict[str, Any]:
        children, fds = self._children.export()
        own = {"lock": self._lock, "listener": self._listener.fileno()}
        sockets = self._children.sockets.listening
        fds.extend(own.values())
        fds.extend(sockets.values())
        return {**own, "epoch": self._epoch, "tasks": children, "sockets": sockets, "fds": fds}

    def _upgrade(self, python: str, archive: int) -> None:
        """exec keeps our children. The link closes, and the daemon attaches to the new code."""
        self._forker.stop()
        snapshot = self.snapshot()
        fds = snapshot["fds"]
        with open(linux.memory_file("instar-keeper-snapshot"), "w+") as file:
            json.dump(snapshot, file)
            file.seek(0)
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            try:
                for fd in (*fds, archive, file.fileno()):
                    os.set_inheritable(fd, True)
                os.execv(python, command(python, archive, self._state_dir, str(file.fileno())))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
                for fd in fds:
                    os.set_inheritable(fd, False)
