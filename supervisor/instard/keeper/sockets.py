"""The sockets of services: those that they listen on, and each instance's own for sd_notify and for probes."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import socket
import struct
import time
from collections.abc import Callable

from instard import linux
from instard.keeper.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Child = dict[str, Any]

_CREDENTIALS = struct.Struct("iII")


class Sockets:
    def __init__(self, folder: str, loop: Loop, on_ready: Callable[[Child], None]) -> None:
        self._folder = folder
        self._loop = loop
        self._on_ready = on_ready
        self.listening: dict[str, int] = {}
        self.notify: dict[str, socket.socket] = {}

    def keep(self, address: str, fd: int | None) -> None:
        if (old := self.listening.pop(address, None)) is not None:
            os.close(old)
        if fd is not None:
            self.listening[address] = fd

    def open_for(self, child: Child, launch: dict[str, Any], childs_fds: contextlib.ExitStack) -> list[int]:
        """Returns the descriptors to pass as LISTEN_FDS."""
        if absent := set(launch.get("listen", ())) - set(self.listening):
            raise OSError(errno.EBADF, f"its socket {absent.pop()} went with a keeper that was killed")
        fds = [self.listening[address] for address in launch.get("listen", ())]
        if launch.get("probe") == "unix":
            probe = childs_fds.enter_context(socket.socket(socket.AF_UNIX))
            folder = os.open(self._folder, os.O_PATH)
            childs_fds.callback(os.close, folder)
            child["probe"] = f"{self._folder}/{child['id']}.probe"
            self._unlink(child)
            probe.bind(f"/proc/self/fd/{folder}/{child['id']}.probe")
            probe.listen()
            fds.append(probe.fileno())
        elif launch.get("probe"):
            probe = childs_fds.enter_context(socket.create_server(("127.0.0.1", 0)))
            child["probe"] = "{}:{}".format(*probe.getsockname())
            fds.append(probe.fileno())
        if launch.get("notify"):
            sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self.adopt(child, sock)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            sock.bind("")  # The kernel picks an abstract name, which any user's instance can reach.
            launch["env"]["NOTIFY_SOCKET"] = "@" + sock.getsockname()[1:].decode()
        return fds

    def adopt(self, child: Child, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.notify[child["id"]] = sock
        self._loop.watch(sock.fileno(), functools.partial(self._read, child))

    def _read(self, child: Child) -> None:
        try:  # We leave no room for descriptors, so the kernel closes any that come. That answers a BARRIER=1.
            data, extras, _, _ = self.notify[child["id"]].recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
        except BlockingIOError:
            return
        if (
            "ready" not in child
            and b"READY=1" in data.split(b"\n")
            and _belongs(_CREDENTIALS.unpack(extras[0][2])[0], child)
        ):
            child["ready"] = time.monotonic()
            self._on_ready(child)

    def close(self, child: Child) -> None:
        if sock := self.notify.pop(child["id"], None):
            self._loop.unwatch(sock.fileno())
            sock.close()
        self._unlink(child)

    @staticmethod
    def _unlink(child: Child) -> None:
        if child.get("probe", "").startswith("/"):
            with contextlib.suppress(OSError):
                os.unlink(child["probe"])


def _belongs(sender: int, child: Child) -> bool:
    """Whether the sender is in the child's cgroup or session, or descends from a process that is."""
    if (own := _cgroups(child["pid"])) and own == _cgroups(sender) and f"/job-{child['id']}\n" in own:
        return True
    while sender > 1 and (stat := linux.process_stat(sender)):
        if int(stat[3]) == child["pid"]:
            return True
        sender = int(stat[1])
    return False


def _cgroups(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cgroup", errors="replace") as file:
        return file.read()
    return ""
