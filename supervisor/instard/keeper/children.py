"""The keeper's children, from the fork until the daemon has recorded their end.

A child is a plain dictionary, the same in memory, in the journal, in a report and across an upgrade:

    id, boot, pid, ticks    who it is; pid is None if it was never forked
    at, mono                when it was forked, by the wall clock and the monotonic one
    failure                 why it could not be launched: `message` and `code`
    exit                    `at`, `mono`, `ticks`, and its wait `status`, which is None if that cannot be known
    halt                    when the keeper was sent SIGTERM, as it is with its children when the host shuts down
    fed                     bytes given to its stdin, if a client feeds that
    input                   "whole" once it has all that it wants, or "cut" if a keeper died before that
    log, log_start          a log that it shares, its service's or its job's, and where its own output starts in that
    index                   which of its service's instances it is
    owner                   the uid of a user who is no admin, and so has a cap on all logs together
    cap, hold               the size of its log, and the offset that its attached reader has reached
    held_leftovers          processes that outlived it had to wait for its slow reader
    note                    text for the daemon, should it lose its store
    dropped                 bytes of output that could not be stored
    gap                     the offset in its log that follows a gap which the disk had no room to show
    ready, probe            when it sent READY=1, and the address of the socket that it alone listens on
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import socket
import termios
import time
from collections.abc import Callable

from instard import linux
from instard.keeper.child import CANNOT_RUN
from instard.keeper.forker import Forker
from instard.keeper.inputs import Inputs
from instard.keeper.journal import Journal
from instard.keeper.loop import Loop
from instard.keeper.output import STREAMS, Outputs, log_of
from instard.keeper.sockets import Sockets
from instard.keeper.tuning import shed_tuning

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Child = dict[str, Any]

_REAP_POLL_SECONDS = 0.02
_REAP_POLLS = 100
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EACCES, errno.EPERM, errno.ENOTDIR)
_IUTF8 = 0o40000


class Children:
    def __init__(
        self, folder: str, logs: str, loop: Loop, send: Callable[[dict[str, Any]], None], forker: Forker
    ) -> None:
        self._loop = loop
        self._forker = forker
        self._send = send
        self._journal = Journal(folder)
        self.outputs = Outputs(folder, logs, loop, send)
        self.sockets = Sockets(self.outputs.fifos, loop, self._on_ready)
        self.inputs = Inputs(loop, send, self._record)
        self._boot = linux.boot_id()
        shed_tuning()
        self._null = os.open(os.devnull, os.O_RDWR)
        self._children: dict[str, Child] = {}
        self._by_pid: dict[int, Child] = {}  # Those that we forked and have yet to reap.
        self._orphans: dict[str, int | None] = {}  # Children of a keeper that was killed, and their pidfds.
        self._gates: dict[str, int] = {}  # Our end of a socket pair with each child that has yet to exec.
        self._watched_gates: set[str] = set()

    def any_running(self) -> bool:
        return bool(self._by_pid or self._orphans)

    def any_unrecorded(self) -> bool:
        return bool(self._children)

    def state(self) -> dict[str, Any]:
        children = self._children.items()
        return {
            "running": [id for id, child in children if "exit" not in child],
            "ended": [self._report(child) for _, child in children if "exit" in child],
            "ready": {id: child["ready"] for id, child in children if "ready" in child},
        }

    def report(self, id: str) -> None:
        if child := self._children.get(id):
            self._send({"op": "task", **self._report(child)})

    def _report(self, child: Child) -> dict[str, Any]:
        id = child["id"]
        started = id not in self._gates and "failure" not in child
        return {**child, "started": started, "drained": not self.outputs.fds(id), **self.outputs.extent_of(child)}

    def launch(self, launch: dict[str, Any], cgroups: list[int]) -> None:
        id = launch["id"]
        if id in self._children:
            self.report(id)
            return
        child: Child = {"id": id, "boot": self._boot, "pid": None, "at": time.time(), "mono": time.monotonic()}
        self._children[id] = child
        child |= {
            key: launch[key] for key in ("log", "index", "cap", "hold", "note", "owner") if launch.get(key) is not None
        }
        try:
            if "log" in child:
                child["log_start"] = self.outputs.writer(child["log"]).end
            with contextlib.ExitStack() as childs_fds:
                stdio = self._open_stdio(child, launch, childs_fds) + self.sockets.open_for(child, launch, childs_fds)
                pid, ours = self._forker.fork(launch, cgroups, stdio)
                childs_fds.enter_context(ours)
                self._by_pid[pid] = child
                child |= {"pid": pid, "ticks": linux.start_ticks(pid)}
                self._journal.append(child)
                with contextlib.suppress(ConnectionError):  # The child has failed already, and the gate says why.
                    ours.send(b"1", socket.MSG_NOSIGNAL)
                ours.setblocking(False)
                self._await_exec(id, ours.detach(), launch.get("patience", 0))
        except OSError as error:
            if error.errno in _DISK_ERRORS:
                self._abandon(child, "the disk is full" if error.errno == errno.ENOSPC else os.strerror(error.errno))
                return
            child["failure"] = {"message": f"cannot start it: {error.strerror}", "code": CANNOT_RUN}
            if child["pid"] is None:  # Otherwise the child sees its gate close, and exits.
                self._end(child, {"status": None})

    def _abandon(self, child: Child, why: str) -> None:
        """The child has not run, as its gate never opened, so the daemon can send it again once there is room."""
        self._by_pid.pop(child["pid"], None)
        self.inputs.close(child["id"])
        self.sockets.close(child)
        self.outputs.forget(self._children.pop(child["id"]), delete=False)
        self._send({"op": "no_room", "id": child["id"], "why": why})

    def _open_stdio(self, child: Child, launch: dict[str, Any], childs_fds: contextlib.ExitStack) -> list[int]:
        id = child["id"]
        uid = launch["uid"]
        stdin = self._null
        if launch.get("terminal"):
            master, slave = os.openpty()
            childs_fds.callback(os.close, slave)
            modes = termios.tcgetattr(slave)
            modes[0] |= _IUTF8  # As in every terminal today, backspace erases a whole character.
            termios.tcsetattr(slave, termios.TCSANOW, modes)
            self.inputs.adopt(id, master)
            self.inputs.resize(id, *launch["terminal"])
            self.outputs.adopt(child, STREAMS[0], os.dup(master))
            os.fchown(slave, uid, -1)
            child["fed"] = 0
            return [slave] * 3
        if launch.get("stdin") == "pipe":
            stdin, ours = os.pipe()
            childs_fds.callback(os.close, stdin)
            self.inputs.adopt(id, ours)
            os.fchown(stdin, uid, -1)  # Otherwise the child could not open /dev/stdin.
            child["fed"] = 0
        elif launch.get("stdin") == "text":
            file = childs_fds.enter_context(open(linux.memory_file("stdin"), "w+"))  # noqa: SIM115
            file.write(launch["text"])
            file.seek(0)
            stdin = file.fileno()
        stdio = [stdin]
        for stream in STREAMS:  # A redirected stream needs its FIFO too, since its path may be /dev/stderr.
            stdio.append(self.outputs.create(child, stream, uid))
            childs_fds.callback(os.close, stdio[-1])
        return stdio

    def feed(self, message: dict[str, Any]) -> None:
        if child := self._children.get(message["id"]):
            self.inputs.feed(child, message)

    def _await_exec(self, id: str, gate: int, patience: float = 0) -> None:
        self._gates[id] = gate
        if patience:
            self._loop.later(patience, functools.partial(self._watch_gate, id))
        else:
            self._watch_gate(id)

    def _watch_gate(self, id: str) -> None:
        if id in self._gates and id not in self._watched_gates:
            self._watched_gates.add(id)
            self._loop.watch(self._gates[id], functools.partial(self._on_gate, id))

    def _on_gate(self, id: str) -> None:
        if self._read_gate(id) and "failure" not in self._children[id]:
            self.report(id)

    def _read_gate(self, id: str) -> bool:
        """Returns whether the gate has closed, as it does on exec. A child that cannot exec first writes why."""
        try:
            said = os.read(self._gates[id], 1 << 16)
        except BlockingIOError:
            return False
        except ConnectionError:
            said = b""
        if said:
            self._children[id]["failure"] = _failure(said)
        self._close_gate(id)
        return True

    def _close_gate(self, id: str) -> None:
        gate = self._gates.pop(id)
        if id in self._watched_gates:
            self._watched_gates.remove(id)
            self._loop.unwatch(gate)
        os.close(gate)

    def reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid == self._forker.pid:
                self._forker.on_reaped()
            elif child := self._by_pid.pop(pid, None):  # Any other pid is a descendant whose parent has died.
                if child["id"] in self._gates and not self._read_gate(child["id"]):
                    self._close_gate(child["id"])
                io = {"rss": usage.ru_maxrss * 1024, "read": usage.ru_inblock * 512, "written": usage.ru_oublock * 512}
                self._end(child, {"status": status, "cpu": usage.ru_utime + usage.ru_stime, **io})

    def _end(self, child: Child, how: dict[str, Any]) -> None:
        self.inputs.close(child["id"])
        self.sockets.close(child)
        self.outputs.flush(child)
        child["exit"] = {**how, "at": time.time(), "mono": time.monotonic(), "ticks": linux.ticks_now()}
        self._record(child)
        self.report(child["id"])

    def _record(self, entry: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # If the disk is full, we still have the entry in memory.
            self._journal.append(entry)
            if self._journal.is_bloated(len(self._children)) or self._journal.is_deleted():
                self.rewrite_journal()

    def rewrite_journal(self) -> None:
        with contextlib.suppress(OSError):
            self._journal.rewrite(self._children.values())

    def mark_halt(self) -> None:
        for child in list(self._children.values()):
            child["halt"] = time.monotonic()
            self._record(child)

    def _on_ready(self, child: Child) -> None:
        self._record(child)
        self._send({"op": "ready", "id": child["id"], "mono": child["ready"]})

    def set_reader_offset(self, id: str, offset: int) -> None:
        if child := self._children.get(id):
            self.outputs.set_reader_offset(child, offset)

    def close_output(self, id: str, *, killed: bool) -> None:
        child = self._children.get(id, {})
        if "exit" in child:
            self.outputs.close(child)
            # Leftovers that were killed while they waited for the reader may have had more to write.
            if killed and child.get("held_leftovers"):
                self.outputs.lose(child)
            self.report(id)

    def forget(self, id: str, *, logs: bool) -> None:
        if "exit" in self._children.get(id, ()):
            self.outputs.forget(self._children.pop(id), delete=logs)
            self._record({"id": id, "forgotten": True})

    def recover(self) -> None:
        """Take over from a keeper that is gone."""
        self._children = {child["id"]: child for child in self._journal.read()}
        for child in list(self._children.values()):
            if child.get("fed") is not None and "exit" not in child:
                child.setdefault("input", "cut")
            child["fed"] = None
            child["hold"] = self.outputs.writer(log_of(child)).oldest if child.get("hold") is not None else None
            self.outputs.reopen(child, same_boot=child["boot"] == self._boot)
            if "exit" not in child:
                self._watch_orphan(child, linux.open_pidfd(child["pid"]), verify=True)

    def adopt(self, child: Child) -> None:
        if self._children.setdefault(child["id"], child) is child:
            self._record(child)
            self.outputs.reopen(child, same_boot=child["boot"] == self._boot)
            self._watch_orphan(child, linux.open_pidfd(child["pid"]), verify=True)
        self.report(child["id"])

    def _watch_orphan(self, child: Child, pidfd: int | None, *, verify: bool) -> None:
        if verify and (child["boot"] != self._boot or linux.start_ticks(child["pid"]) != child["ticks"]):
            if pidfd is not None:
                os.close(pidfd)
            self._end(child, {"status": None})
            return
        self._orphans[child["id"]] = pidfd
        if pidfd is None:
            self._poll_orphan(child)
        else:
            self._loop.watch(pidfd, functools.partial(self._on_orphan_exit, child, pidfd))

    def _poll_orphan(self, child: Child) -> None:
        fields = linux.process_stat(child["pid"])
        if fields and int(fields[19]) == child["ticks"] and linux.is_live(fields):
            self._loop.later(1, functools.partial(self._poll_orphan, child))
        else:
            del self._orphans[child["id"]]
            self._end(child, {"status": None})

    def _on_orphan_exit(self, child: Child, pidfd: int) -> None:
        if linux.has_exited(pidfd):
            self._loop.unwatch(pidfd)
            self._await_reaper(child, pidfd, _REAP_POLLS)

    def _await_reaper(self, child: Child, pidfd: int, polls: int) -> None:
        """The kernel tells the status only once the orphan's new parent has reaped it."""
        zombie = linux.start_ticks(child["pid"]) == child["ticks"]
        status = linux.pidfd_exit_status(pidfd)
        if status is None and zombie and polls:
            self._loop.later(_REAP_POLL_SECONDS, functools.partial(self._await_reaper, child, pidfd, polls - 1))
            return
        os.close(pidfd)
        del self._orphans[child["id"]]
        self._end(child, {"status": status})

    def export(self) -> tuple[list[dict[str, Any]], list[int]]:
        """Returns what `resume` needs after an exec, and the descriptors that must stay open."""
        entries: list[dict[str, Any]] = []
        fds: list[int | None] = []
        for id, child in self._children.items():
            fifos = self.outputs.fds(id)
            gate = self._gates.get(id)
            pidfd = self._orphans.get(id)
            stdin = self.inputs.fds.get(id)
            notify_socket = self.sockets.notify.get(id)
            notify = notify_socket.fileno() if notify_socket else None
            entry = {"task": child, "fifos": fifos, "gate": gate, "orphan": id in self._orphans, "pidfd": pidfd}
            entries.append({**entry, "stdin": stdin, "notify": notify})
            fds += (*fifos.values(), gate, pidfd, stdin, notify)
        return entries, [fd for fd in fds if fd is not None]

    def resume(self, entries: list[dict[str, Any]]) -> None:
        self._children = {entry["task"]["id"]: entry["task"] for entry in entries}
        for entry, (id, child) in zip(entries, self._children.items(), strict=True):
            for stream, fd in entry["fifos"].items():
                self.outputs.adopt(child, stream, fd)
            self.outputs.restore_gap(child)
            if entry["notify"] is not None:
                self.sockets.adopt(child, socket.socket(fileno=entry["notify"]))
            if entry["stdin"] is not None:
                self.inputs.adopt(id, entry["stdin"])
            if entry["gate"] is not None:
                self._await_exec(id, entry["gate"])
            if entry["orphan"]:
                self._watch_orphan(child, entry["pidfd"], verify=False)
            elif "exit" not in child:
                self._by_pid[child["pid"]] = child
        self.rewrite_journal()


def _failure(said: bytes) -> dict[str, Any]:
    """A byte for the code, and the message. A child that an earlier release has forked writes JSON."""
    if said.startswith(b"{"):
        return dict(json.loads(said))
    return {"code": said[0], "message": os.fsdecode(said[1:])}
