"""The sockets of services: those that they listen on, and each instance's own for sd_notify and for probes."""

import contextlib
import errno
import functools
import os
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from instard import linux
from instard.keeper.loop import Loop

Task = dict[str, Any]
_CREDENTIALS = struct.Struct("iII")


class Sockets:
    def __init__(self, folder: str, loop: Loop, on_ready: Callable[[Task], None]) -> None:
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

    def open_for(self, task: Task, launch: dict[str, Any], childs_fds: contextlib.ExitStack) -> list[int]:
        """Returns those to pass as LISTEN_FDS."""
        if absent := set(launch.get("listen", ())) - set(self.listening):
            raise OSError(errno.EBADF, f"its socket {absent.pop()} went with a keeper that was killed")
        fds = [self.listening[address] for address in launch.get("listen", ())]
        if launch.get("probe") == "unix":
            probe = childs_fds.enter_context(socket.socket(socket.AF_UNIX))
            childs_fds.callback(os.close, folder := os.open(self._folder, os.O_PATH))
            task["probe"] = f"{self._folder}/{task['id']}.probe"
            self._unlink(task)
            probe.bind(f"/proc/self/fd/{folder}/{task['id']}.probe")
            probe.listen()
            fds.append(probe.fileno())
        elif launch.get("probe"):
            probe = childs_fds.enter_context(socket.create_server(("127.0.0.1", 0)))
            task["probe"] = "{}:{}".format(*probe.getsockname())
            fds.append(probe.fileno())
        if launch.get("notify"):
            self.adopt(task, sock := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            sock.bind("")  # An abstract name, which any user's instance can reach.
            launch["env"]["NOTIFY_SOCKET"] = "@" + sock.getsockname()[1:].decode()
        return fds

    def adopt(self, task: Task, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.notify[task["id"]] = sock
        self._loop.watch(sock.fileno(), functools.partial(self._read, task))

    def _read(self, task: Task) -> None:
        try:  # With no room for descriptors, the kernel closes them, which answers a BARRIER=1.
            data, extras, _, _ = self.notify[task["id"]].recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
        except BlockingIOError:
            return
        if (
            "ready" not in task
            and b"READY=1" in data.split(b"\n")
            and _belongs(_CREDENTIALS.unpack(extras[0][2])[0], task)
        ):
            task["ready"] = time.monotonic()
            self._on_ready(task)

    def close(self, task: Task) -> None:
        if sock := self.notify.pop(task["id"], None):
            self._loop.unwatch(sock.fileno())
            sock.close()
        self._unlink(task)

    @staticmethod
    def _unlink(task: Task) -> None:
        if task.get("probe", "").startswith("/"):
            with contextlib.suppress(OSError):
                os.unlink(task["probe"])


def _belongs(sender: int, task: Task) -> bool:
    """It is in the task's cgroup or session, or descends from a process that is."""
    if (own := _cgroups(task["pid"])) and own == _cgroups(sender) and f"/job-{task['id']}\n" in own:
        return True
    while sender > 1 and (stat := linux.process_stat(sender)):
        if int(stat[3]) == task["pid"]:
            return True
        sender = int(stat[1])
    return False


def _cgroups(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cgroup", errors="replace") as file:
        return file.read()
    return ""
