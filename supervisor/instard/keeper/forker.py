"""The keeper's side of the zygote: it starts one when needed, and describes each launch to it."""

from __future__ import annotations

import array
import contextlib
import errno
import marshal
import os
import signal
import socket
import struct
import sys
import termios
import time

from instard import linux
from instard.frames import MAX_FDS
from instard.keeper import rlimits
from instard.keeper.child import DEFAULT_PATH
from instard.keeper.loop import Loop
from instard.stderr import SILENT_SIGNALS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

IDLE_SECONDS = 20.0  # After so long the zygote gives its memory back, and the next launch waits for a new one.
_PROGRAM = "import sys; sys.path.insert(0, sys.argv[1]); from instard.keeper.zygote import main; main()"
_ANSWER_SECONDS = 20
_NO_INTERNING = 2  # A version of marshal's format. Looking a string up would touch more of the child's pages.


class Forker:
    def __init__(self, archive: str, loop: Loop) -> None:
        """`archive` is the path, under /proc/self/fd, of the code that we run."""
        self._archive = archive
        self._loop = loop
        self._used_at = 0.0
        self._has_timer = False
        self._link: socket.socket | None = None
        self.pid: int | None = None
        self._cgroups = b""
        self._own_rlimits: rlimits.Rlimits = {}

    def follow_keeper(self) -> None:
        """A child starts in the zygote's cgroups, so those must be ours. The daemon moves us before it attaches."""
        if self._link and _cgroups() != self._cgroups:
            self.stop()

    def _stop_if_idle(self) -> None:
        left = self._used_at + IDLE_SECONDS - time.monotonic()
        self._has_timer = left > 0
        if self._has_timer:
            self._loop.later(left, self._stop_if_idle)
        else:
            self.stop()

    def _start(self) -> socket.socket:
        self.stop()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        archive = int(os.path.basename(self._archive))
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("2l", _ANSWER_SECONDS, 0))
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_DUP2, archive, 1)]
            command = [sys.executable, "-I", "-S", "-Xutf8", "-c", _PROGRAM, "/proc/self/fd/1"]
            env = {**os.environ, "LD_BIND_NOW": "1"}  # Otherwise each child would look the same symbols up.
            # The signals stay blocked there, so one that is meant for all of instar does not end it.
            self.pid = os.posix_spawn(command[0], command, env, file_actions=actions, setsigmask=SILENT_SIGNALS)
            on_failure.pop_all()
        self._link, self._own_rlimits = ours, {name: rlimits.own(name) for name in rlimits.NAMES}
        self._cgroups = _cgroups()
        return ours

    def stop(self) -> None:
        if self._link:
            self._link.close()
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self._link = self.pid = None

    def on_reaped(self) -> None:
        self.pid = None
        self.stop()

    def fork(self, launch: dict[str, Any], cgroups: list[int], stdio: list[int]) -> tuple[int, socket.socket]:
        """Returns the pid, and our end of its gate. It does nothing that counts until that has a byte."""
        self._used_at = time.monotonic()
        if not self._has_timer:
            self._stop_if_idle()
        with contextlib.suppress(ConnectionError, BlockingIOError):
            return self._ask(launch, cgroups, stdio)
        self.stop()  # It was killed or stopped. If it has forked, that child sees its gate close, and exits.
        return self._ask(launch, cgroups, stdio)

    def _ask(self, launch: dict[str, Any], cgroups: list[int], stdio: list[int]) -> tuple[int, socket.socket]:
        link = self._link or self._start()
        ours, theirs = socket.socketpair()
        fds = [theirs.detach()]
        try:
            fds.append(linux.memory_file("launch"))
            os.write(fds[1], marshal.dumps(self._plan(launch), _NO_INTERNING))
            _send(link, len(cgroups), [*fds, *cgroups, *stdio])
            pid = int(link.recv(32) or -errno.ECONNRESET)
            if pid < 0:
                raise OSError(-pid, os.strerror(-pid))
        except BaseException:
            ours.close()
            raise
        finally:
            for fd in fds:
                os.close(fd)
        return pid, ours

    def _plan(self, launch: dict[str, Any]) -> tuple[Any, ...]:
        """As `child.become` unpacks it. All that can be worked out here is, as the child pays for each page."""
        account = launch.get("account")
        env = {"PATH": DEFAULT_PATH, **(account or {}), **launch["env"]}
        in_step = launch.get("in_step", ())
        outputs = [(target, launch[key], key) for target, key in ((1, "output"), (2, "error")) if launch[key]]
        if launch["error"] and launch["error"] in (launch["output"], "/dev/stdout"):
            outputs[-1] = (2, None, "error")
        truncation = 0 if launch.get("append") else os.O_TRUNC
        return (
            (launch["argv"], env, "_" in in_step),
            (launch["uid"], launch.get("gid"), launch.get("groups"), account),
            (launch["nice"], not launch.get("nice_is_inherited"), rlimits.changes(launch, self._own_rlimits)),
            (launch["umask"], launch["cwd"], "PWD" in in_step, outputs, truncation, launch.get("folders")),
            termios.TIOCSCTTY if launch.get("terminal") else 0,
        )


def _cgroups() -> bytes:
    with contextlib.suppress(OSError), open("/proc/self/cgroup", "rb") as file:
        return file.read()
    return b""


def _send(link: socket.socket, cgroups: int, fds: list[int]) -> None:
    for first in range(0, len(fds), MAX_FDS):
        rights = array.array("i", fds[first : first + MAX_FDS])
        has_more = first + MAX_FDS < len(fds)
        link.sendmsg(
            [bytes([cgroups, has_more])], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], socket.MSG_NOSIGNAL
        )
