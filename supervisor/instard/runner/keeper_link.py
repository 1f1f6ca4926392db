"""The daemon's end of the link to the keeper.

Nothing sent here is sure to arrive. Each new link begins with the keeper's whole state, from which the
daemon works out what to send again.
"""

import contextlib
import json
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import trio

from instar._places import ShortAddress
from instard import linux
from instard.cgroups import systemd
from instard.cgroups.files import read_words
from instard.errors import LoadError
from instard.frames import Frames
from instard.keeper import SOCKET_NAME
from instard.metrics.registry import Registry
from instard.notifier import Notifier
from instard.runner.keeper_code import KeeperCode
from instard.runner.messages import KeeperInfo, KeeperState, Listener, Notice, report_from
from instard.store import StoreError

log = logging.getLogger(__name__)

CHANGED = "keeper link changed"
_UNSENT = "keeper link has unsent"
_ANSWER_SECONDS = 30.0
_FDS_PER_CHILD = 3  # Two FIFOs, and its gate or its stdin.
_SPARE_FDS = 512
_SILENCE_SECONDS = 2.0
_NO_ROOM_SECONDS = 10.0
_ANSWERED = ("launch", "report", "drain", "upgrade")


class KeeperLink:
    def __init__(self, code: KeeperCode, scope: str | None, notifier: Notifier, registry: Registry) -> None:
        """`scope` names the systemd scope for the keeper, if one is wanted."""
        self.code = code
        self._scope = scope
        self._notifier = notifier
        self._starts = registry.counter("instar_keeper_starts_total", "Keepers that were started.")
        self._frames: Frames | None = None
        self._released = self._has_started_one = self._in_scope = False
        self._silence = trio.CancelScope()
        self.has_moved = False
        self.info: KeeperInfo | None = None
        self.is_attached = False
        self.links_lost = 0
        self.is_congested = False
        self.scope_problem: str | None = None
        self.ready: dict[str, float] = {}  # When each child sent READY=1.
        self._no_room: tuple[str, float] | None = None  # Why it last dropped a launch, and when.
        self.log_caps: Callable[[], dict[str, int]] = dict
        self.listeners: list[Listener] = []

    @property
    def abilities(self) -> list[str] | None:
        return self.info.abilities if self.info else None

    @property
    def why_no_room(self) -> str | None:
        """A launch that is still wanted is sent again and again, so an old failure is past."""
        why, when = self._no_room or (None, -math.inf)
        return why if time.monotonic() < when + _NO_ROOM_SECONDS else None

    def _send(self, message: dict[str, Any], fds: Sequence[int] = (), *, flush: bool = True) -> None:
        """Takes over `fds`."""
        if self._frames is None:
            for fd in fds:
                os.close(fd)
            return
        self._frames.queue(json.dumps({**message, "fds": len(fds)}).encode(), fds)
        if message["op"] in _ANSWERED and self._silence.deadline == math.inf:
            self._silence.deadline = trio.current_time() + _SILENCE_SECONDS
        if flush:
            self.flush()

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # The task that reads the link gets the same error.
            if self._frames and not self._frames.flush():
                self.is_congested = True
                self._notifier.notify(_UNSENT)

    def suspend(self) -> None:
        """Send no more. The task that runs the link is being cancelled."""
        self._frames, self.is_attached = None, False
        self.links_lost += 1

    def slots(self) -> int:
        """For how many children it has file descriptors."""
        limit = self.info.fd_limit if self.info else 2**31
        return max((limit - min(limit // 2, _SPARE_FDS)) // _FDS_PER_CHILD, 1)

    def waits_for_a_disk(self) -> bool:
        return self.info is not None and linux.waits_for_a_disk(self.info.pid)

    def resync(self) -> None:
        """Drop the link, so that the keeper reports everything again."""
        if self._frames:
            with contextlib.suppress(OSError):
                self._frames.sock.shutdown(socket.SHUT_RDWR)

    async def attached(self) -> KeeperInfo:
        while not (self.is_attached and self.info):
            await self._notifier.wait(CHANGED)
        return self.info

    async def connect(self) -> tuple[socket.socket, int]:
        """To a keeper that is in its scope, started if need be. Also gives its pid."""
        if (sock := self._try_connect()) is None:
            sock = await self._find_swept()
        if sock is None:
            self.info = None
            await self.code.start()
            if (sock := self._try_connect()) is None:
                raise LoadError("keeper", f"cannot start the keeper; see {self.code.folder}/keeper.log")
            self._starts.inc()
            self._has_started_one = True
        try:
            pid, _ = linux.peer_of(sock)
            await self._enter_scope(pid)
        except BaseException:
            sock.close()
            raise
        return sock, pid

    async def _find_swept(self) -> socket.socket | None:
        """A keeper whose socket has been deleted makes it anew on SIGHUP."""
        if pids := self.code.strays():
            for pid in pids:
                linux.signal_unless_gone(pid, signal.SIGHUP)
            give_up = time.monotonic() + _SILENCE_SECONDS
            while time.monotonic() < give_up and any(map(linux.start_ticks, pids)):
                await trio.sleep(0.01)
                if sock := self._try_connect():
                    return sock
        return None

    def _try_connect(self) -> socket.socket | None:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with ShortAddress(os.path.join(self.code.folder, SOCKET_NAME)) as address:
                sock.connect(address)
        except OSError:
            sock.close()
            return None
        return sock

    async def _enter_scope(self, pid: int) -> None:
        if not self._scope or not systemd.is_running():
            return
        self.scope_problem = None
        self._in_scope = f"/{self._scope}.scope" in "".join(read_words(f"/proc/{pid}", "cgroup"))
        if self._in_scope:
            return
        try:
            if (address := systemd.bus_address()) is None:
                raise systemd.ScopeError("there is no D-Bus socket for this user")
            await trio.to_thread.run_sync(systemd.enter_scope, address, self._scope, pid, abandon_on_cancel=True)
            self._in_scope = self.has_moved = True
        except systemd.ScopeError as error:
            self.scope_problem = f"systemd made no scope for the jobs ({error}), so they end with our unit or login"
            log.warning("%s", self.scope_problem)

    async def run(self, epoch: int) -> None:
        delay = 0.0
        while not self._released:
            began = time.monotonic()
            try:
                sock, pid = await self.connect()
                with contextlib.closing(Frames(sock)) as frames:
                    await self._converse(frames, pid, epoch)
            except* ConnectionError:
                log.debug("the link to the keeper closed")
            except* (LoadError, OSError, StoreError) as errors:
                log.error("cannot follow the keeper: %s; trying again", errors.exceptions[0])
            self.suspend()
            self._notifier.notify(CHANGED)
            delay = min(delay * 2 + 0.01, 2) if time.monotonic() - began < 5 else 0
            await trio.sleep(delay)

    async def _converse(self, frames: Frames, pid: int, epoch: int) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        hello = {"op": "attach", "epoch": epoch, "holds_cgroups": self._in_scope, "caps": self.log_caps()}
        frames.queue(json.dumps(hello).encode())
        frames.flush()
        messages: list[dict[str, Any]] = []
        with trio.move_on_after(_ANSWER_SECONDS) as waiting:
            while not messages:
                with trio.move_on_after(_SILENCE_SECONDS) as silence:
                    messages = await self._receive(frames)
                if silence.cancelled_caught:  # It may only be stopped, and killing it would cost exit statuses.
                    linux.signal_process(pid, linux.start_ticks(pid), signal.SIGCONT)
                    if linux.waits_for_a_disk(pid):  # Another keeper would wait as well.
                        waiting.deadline = trio.current_time() + _ANSWER_SECONDS
        if waiting.cancelled_caught:
            log.error("keeper %d is stuck; replacing it", pid)
            if pid and self.code.running_pid() == pid:
                linux.signal_unless_gone(pid, signal.SIGKILL)
            return
        state = messages.pop(0)
        info = msgspec.convert(state, KeeperInfo)
        if self.info is None or self.info.pid != info.pid:
            log.info("keeper %d has %d running children", info.pid, len(state["running"]))
        self._frames, self.info, self.is_congested = frames, info, False
        self._silence = trio.CancelScope()
        self.ready = state["ready"]
        sockets = dict(zip(state["sockets"], frames.take_fds(state["fds"]), strict=True))
        whole = KeeperState(info, state["running"], list(map(report_from, state["ended"])), sockets)
        for listener in self.listeners:
            listener.on_attached(whole)
        self.is_attached = True
        self._notifier.notify(CHANGED)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write, frames)
            while True:
                self._pass_on(messages)
                with self._silence:
                    messages = await self._receive(frames)
                if self._silence.cancelled_caught:
                    # A launch may just be slow. A new link tells, as its first answer has a deadline.
                    linux.signal_process(pid, linux.start_ticks(pid), signal.SIGCONT)
                    raise ConnectionAbortedError
                self._silence = trio.CancelScope()

    def _pass_on(self, messages: list[dict[str, Any]]) -> None:
        reports = [report_from(message) for message in messages if message["op"] == "task"]
        if reports:
            if self._no_room and any(report.mono > self._no_room[1] for report in reports):
                self._no_room = None
            for listener in self.listeners:
                listener.on_reports(reports)
        for message in messages:
            if message["op"] in ("output", "input", "ready", "no_room"):
                notice = msgspec.convert(message, Notice)
                if notice.op == "ready":
                    self.ready[notice.id] = notice.mono
                elif notice.op == "no_room":
                    self._no_room = notice.why, time.monotonic()
                for listener in self.listeners:
                    listener.on_notice(notice)

    @staticmethod
    async def _receive(frames: Frames) -> list[dict[str, Any]]:
        await trio.lowlevel.wait_readable(frames.sock)
        await trio.lowlevel.checkpoint_if_cancelled()
        return [json.loads(frame) for frame in frames.receive()]

    async def _write(self, frames: Frames) -> None:
        while True:
            while not frames.flush():
                await trio.lowlevel.wait_writable(frames.sock)
            if self.is_congested:
                self.is_congested = False
                self._notifier.notify(CHANGED)
            await self._notifier.wait(_UNSENT)

    async def upgrade(self) -> None:
        """Returns once the keeper runs our code. Asks a link only once, as the keeper drops it either way."""
        if (await self.attached()).code == self.code.digest:
            return
        await self.code.self_check()
        info, asked = await self.attached(), self._frames
        with self.code.archive() as archive:
            self._send({"op": "upgrade", "python": self.code.python}, [os.dup(archive)])
        while self._frames is asked:
            await self._notifier.wait(CHANGED)
        if (await self.attached()).code != self.code.digest:
            raise LoadError("keeper", f"the keeper did not upgrade; see {self.code.folder}/keeper.log")
        log.info("upgraded keeper %d from %s (%s)", info.pid, info.version, info.code)

    def dismiss(self) -> None:
        """For a start that failed. On SIGTERM, too, the keeper leaves only once no child runs."""
        if self._has_started_one and (pid := self.code.running_pid()):
            linux.signal_unless_gone(pid, signal.SIGTERM)

    async def release(self, *, wait: bool) -> None:
        """Let the keeper go once no child runs, and start no other."""
        self._released = True
        self._send({"op": "release"})
        while wait and self.code.running_pid() is not None:
            await trio.sleep(0.005)
