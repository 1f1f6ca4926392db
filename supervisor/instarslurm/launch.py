"""Our side of a launch: from the submit until the tasks have ended. `launcher` is the other side."""

from __future__ import annotations

import binascii
import contextlib
import marshal
import math
import os
import resource
import select
import signal
import socket
import sys
import threading
import time

from instar._link import Deadline
from instar._outcome import exit_status
from instar.errors import InstarError, TimedOut
from instar.text import from_wire, to_wire
from instarslurm import connection, launcher, values
from instarslurm.failure import Failure, say
from instarslurm.hosts import NODE
from instarslurm.streams import Streams, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from instar._channel import Channel
    from instarslurm.allocation import Allocation
    from instarslurm.options import Given

_CANCELLING = (signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_LOOK_SECONDS = 2.0
_DAEMON_SECONDS = 2.0  # For a daemon that is stopped, where we can do without it.
_DRAIN_SECONDS = 5.0  # For a reader of our output that has stalled, once we were told to stop.


class Task:
    """`streams` are three descriptors, which the launch closes. `variables` are wire text."""

    def __init__(self, variables: dict[str, str], streams: list[int], command: list[str] | None = None) -> None:
        self.variables, self.streams, self.command = variables, streams, command
        self.has_terminal = False
        self.step_gpus: list[int] | None = None  # Positions among the job's GPUs. None leaves the variables alone.
        self.own_gpus: list[int] = []


class Launch:
    """Submit a job with `variable` and `program`, and then call `await_start`, `run` and `finish`."""

    def __init__(self, name: str, channel: Channel) -> None:
        self._name, self._channel = name, channel
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        address = f"instar-srun-{os.urandom(12).hex()}"
        self._listener.bind(f"\0{address}")
        self._listener.listen()
        self.variable = {launcher.VARIABLE: f"{os.geteuid()}:{address}"}
        self.streams = Streams()
        self.kills_on_failure = False
        self.names_tasks = True
        self.is_beside_tasks = False  # We are in their job, and not its main process.
        self._was_stopped = False
        self._id = self._title = ""
        self._link: socket.socket | None = None
        self._statuses: dict[int, int] = {}
        self._ending: dict[str, Any] | InstarError | None = None
        self._ended, self._end = os.pipe()
        self._signals, self._wakeup = os.pipe()
        self._heeded = {each for each in (*_CANCELLING, *_FORWARDED) if signal.getsignal(each) != signal.SIG_IGN}
        self._heeded.add(signal.SIGWINCH)
        self._dies_of_signals = False
        self._signal_lock = threading.Lock()
        self._stopped_by: int | None = None
        self._interrupts = 0
        self._has_terminal = False
        self._tasks = 0
        self._have_tasks_ended = threading.Event()

    def program(self, words: list[str]) -> dict[str, Any]:
        """The job gets a copy of the launcher, as instar may be upgraded or moved while it waits."""
        python = os.fsencode(os.path.realpath(sys.executable))
        line = b"#!/usr/bin/env -S '%s' -IS\n" if b" " in python else b"#!%s -IS\n"
        with open(launcher.__file__, "rb") as file:
            script = binascii.b2a_base64(line % python + file.read(), newline=False).decode()
        return {"command": [self._name, *map(to_wire, words)], "script": script}

    def allocate(self, allocation: Allocation, words: list[str], given: Given) -> tuple[str, bool]:
        """Submits a job of our own. Returns its id, and whether it has started."""
        patience = values.count(given, "immediate", 0) if given.get("immediate") else None
        allocation.request |= self.program(words) | {"now": "immediate" in given and not patience}
        allocation.variables |= self.variable
        id = allocation.submit()
        job = self._channel.call("GetJob", id=id)["job"]
        self.watch(id, f"job {id}")
        if job["state"] == "queued" and job["reason"] and "quiet" not in given:
            say(self._name, f"job {id} is queued: {job['reason']}")
        return id, self.await_start(job["uid"], patience)

    def watch(self, id: str, title: str) -> None:
        self._title = title
        self._id, self._channel.patience = id, math.inf  # The tasks go on however long the daemon is away.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._heeded)
        spawn(self._listen)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The job has been given our limits as they were.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._channel.close()
        spawn(self._await_end, connection.another(self._channel, math.inf))

    def _listen(self) -> None:
        """The daemon signals us only along with all of the job, and the tasks must not get that twice."""
        while True:
            got = signal.sigwaitinfo(self._heeded)
            if self.is_beside_tasks and got.si_signo in _FORWARDED and _is_daemon(got.si_pid):
                continue
            with self._signal_lock:
                if self._dies_of_signals:
                    _take_default_action(got.si_signo)
                else:
                    os.write(self._wakeup, bytes([got.si_signo]))

    def _die_of_signals(self) -> None:
        """For a wait that may never end, while no task runs. Unblocking them would race with `_listen`."""
        with self._signal_lock:
            self._dies_of_signals = True
        if select.select([self._signals], [], [], 0)[0]:
            for signum in os.read(self._signals, 256):
                _take_default_action(signum)

    def _await_end(self, channel: Channel) -> None:
        try:
            self._ending = self._ask_for_end(channel)
        except InstarError as error:
            self._ending = error
        channel.close()
        os.close(self._end)

    def _ask_for_end(self, channel: Channel) -> Any:
        """While the tasks run, the launcher tells us all, and we hold no connection."""
        while self._link is None:
            with contextlib.suppress(TimedOut):
                return channel.call("Wait", Deadline(_LOOK_SECONDS, TimedOut()), id=self._id)["job"]
        self._have_tasks_ended.wait()
        if self._has_every_status():
            channel.patience = _DAEMON_SECONDS
        return channel.call("Wait", id=self._id)["job"]

    def _has_every_status(self) -> bool:
        return 0 < self._tasks == len(self._statuses)

    def _wait_for(self, fd: int, until: float | None = None) -> bool:
        """False if the job has ended, or that moment has come, with nothing to read there."""
        watched = select.poll()
        for each in {fd, self._ended, self._signals}:
            watched.register(each, select.POLLIN)
        while ready := dict(watched.poll(until and max(until - time.monotonic(), 0) * 1000)):
            if self._signals in ready:
                for signum in os.read(self._signals, 256):
                    self._act_on(signum)
            elif fd in ready or self._ended in ready:
                return fd in ready
        return False

    def await_start(self, uid: int, patience: float | None = None) -> bool:
        until = patience and time.monotonic() + patience
        while self._wait_for(self._listener.fileno(), until):
            link, _ = self._listener.accept()
            if launcher.peer_uid(link) == uid and not self._stopped_by:
                self._link = link
                break
            link.close()
        self._listener.close()
        if self._link is None and self._ending is None:
            self._channel.call("Cancel", id=self._id)
            raise Failure(f"job {self._id} could not start within {patience} s, and was cancelled")
        return self._link is not None

    def run(self, tasks: Iterable[Task]) -> None:
        """The tasks are made one by one, so that few descriptors are open at a time."""
        link = self._link
        assert link
        self._channel.close()
        self._die_of_signals()  # Opening a file can take for ever.
        try:
            for task in tasks:
                variables = {from_wire(name): from_wire(value) for name, value in task.variables.items()}
                order = marshal.dumps(
                    ("task", variables, task.command, task.has_terminal, task.step_gpus, task.own_gpus)
                )
                socket.send_fds(link, [order], task.streams)
                self._has_terminal |= task.has_terminal
                self._tasks += 1
                for fd in task.streams:
                    os.close(fd)
            with self._signal_lock:
                self._dies_of_signals = False
            link.send(marshal.dumps(("go",)))
        except ConnectionError:
            pass  # It was stopped meanwhile.
        self.streams.start()
        with contextlib.suppress(ConnectionError):
            while self._wait_for(link.fileno()) and (report := link.recv(64)):
                rank, status, was_stopped = map(int, report.split())
                self._was_stopped |= bool(was_stopped)
                if status and self.kills_on_failure and not any(self._statuses.values()):
                    self._order("end")
                self._statuses[rank] = status
        self.streams.give_back_terminal()
        self._have_tasks_ended.set()

    def finish(self) -> int:
        """Returns our exit status."""
        self._wait_for(self._ended)
        if not self._stopped_by:
            self._die_of_signals()  # The reader of our output may have stalled.
        if not self.streams.finish(_DRAIN_SECONDS if self._stopped_by else None) and self._stopped_by:
            return 128 + self._stopped_by
        for rank, status in sorted(self._statuses.items()) if self.names_tasks else ():
            if status:
                say(self._name, f"error: {NODE}: task {rank} {_describe(status)}")
        worst, of_job = max(map(launcher.shell_status, self._statuses.values()), default=0), self._report_ending()
        if self.streams.problem:
            say(self._name, f"error: {self.streams.problem}")
        if self._stopped_by == signal.SIGINT or (self._interrupts and worst == 128 + signal.SIGINT):
            _take_default_action(signal.SIGINT)  # A shell ends its loop only if we die of the Ctrl-C.
        return worst or of_job or (128 + self._stopped_by if self._stopped_by else int(bool(self.streams.problem)))

    def _report_ending(self) -> int:
        """Says what the statuses of the tasks do not, and returns the status that the daemon's verdict stands for."""
        job, what = self._ending, self._title
        if not isinstance(job, dict):
            if self._has_every_status():
                return 128 + signal.SIGTERM if self._was_stopped else 0
            raise Failure(f"cannot tell how {what} ended: {job}")
        if self._has_every_status() and job["state"] in ("succeeded", "failed", "lost"):
            return 0
        hint = f"; see `instar logs --stderr {self._id}`" if job["state"] == "failed" and job["exitCode"] else ""
        say(self._name, f"error: {what}: {job['reason']}{hint}")
        return exit_status(job["state"], job["exitCode"], job["signal"])

    def _act_on(self, signum: int) -> None:
        self._interrupts += signum == signal.SIGINT
        if signum == signal.SIGWINCH:
            self.streams.resize()
        elif signum == signal.SIGINT and self._stopped_by == signal.SIGINT:
            raise Failure(f"not waiting for the daemon any longer; see `squeue` for {self._title}", 128 + signum)
        elif signum in _CANCELLING or self._link is None or (signum == signal.SIGINT and self._interrupts > 1):
            self._stop(signum)
        else:
            self._signal_tasks(signum)

    def _stop(self, signum: int) -> None:
        if signum == signal.SIGINT:
            self._signal_tasks(signal.SIGKILL)
        elif self._has_terminal:  # An interactive shell ignores SIGTERM.
            self._signal_tasks(signal.SIGHUP)
        if self._stopped_by is None:
            spawn(self._cancel, connection.another(self._channel, _DAEMON_SECONDS), signum)
        self._stopped_by = signum

    def _cancel(self, channel: Channel, signum: int) -> None:
        """If our job is being stopped, so is its step, and another cancel could cut its grace short."""
        try:
            if channel.call("GetJob", id=self._id)["job"]["state"] != "stopping":
                channel.call("Cancel", id=self._id)
        except InstarError as error:
            if self._link is None or self._have_tasks_ended.is_set():
                say(self._name, f"error: cannot cancel {self._title}, which will start no task: {error}")
                os._exit(128 + signum)
            self._order("end")
        channel.close()

    def _signal_tasks(self, signum: int) -> None:
        self._order("signal", int(signum))

    def _order(self, *order: str | int) -> None:
        if self._link:
            with contextlib.suppress(OSError):
                self._link.send(marshal.dumps(order))


def _take_default_action(signum: int) -> None:
    if signum != signal.SIGWINCH:  # The only one of ours that does not end us.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
        signal.raise_signal(signum)


def _is_daemon(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
        return file.read() == b"instar-daemon\n"
    return False


def _describe(status: int) -> str:
    if os.WIFSIGNALED(status):
        return f"was ended by signal {os.WTERMSIG(status)} ({signal.strsignal(os.WTERMSIG(status))})"
    return f"exited with status {os.WEXITSTATUS(status)}"
