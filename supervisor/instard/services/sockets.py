"""The sockets that services listen on. The keeper and the daemon both hold them, so either can die."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable

from instard.config.services import Service as Settings
from instard.errors import LoadError
from instard.rpc.addresses import listen
from instard.runner.keeper import Keeper
from instard.runner.messages import KeeperState, Listener

# No interface has the address, or the socket's folder is not there. At boot, either may be about to change.
_ABSENT = (errno.EADDRNOTAVAIL, errno.ENODEV, errno.ENOENT)


class AbsentAddress(LoadError):
    pass


class Sockets(Listener):
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self.fds: dict[str, int] = {}  # We never make one non-blocking, as the instances share that flag.

    def adopt(self, address: str, fd: int) -> None:
        if self.fds.setdefault(address, fd) != fd:
            os.close(fd)

    def on_attached(self, state: KeeperState) -> None:
        for address, fd in state.sockets.items():
            self.adopt(address, fd)
        for address in self.fds:
            self._share(address)

    def _share(self, address: str) -> None:
        self._keeper.keep_socket(address, self.fds[address])

    def open(self, settings: Settings, inherited: Iterable[str] = ()) -> None:
        for address in sorted(set(settings.listen) - {*self.fds, *inherited}):
            umask = os.umask(0o777 & ~settings.socket_mode)  # chmod would follow a link that took its place.
            try:
                self.fds[address] = listen(address, backlog=4096).detach()
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno else error
                fix = "; if the service itself holds it, `instar stop` it first, and `instar start` it afterwards"
                message = f"cannot listen on {address}: {cause}" + (fix if error.errno == errno.EADDRINUSE else "")
                raise (AbsentAddress if error.errno in _ABSENT else LoadError)("listen", message) from None
            finally:
                os.umask(umask)
            self._share(address)

    def make_blocking(self, settings: Settings) -> None:
        """As they were when they were opened. No process may be using them."""
        for address in settings.listen:
            os.set_blocking(self.fds[address], True)

    def set_mode(self, settings: Settings) -> None:
        for address in (each for each in settings.listen if each.startswith("/") and each in self.fds):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                fd = os.open(address, os.O_PATH | os.O_NOFOLLOW)
                stack.callback(os.close, fd)
                if stat.S_ISSOCK(os.fstat(fd).st_mode) and stat.S_IMODE(os.fstat(fd).st_mode) != settings.socket_mode:
                    os.chmod(f"/proc/self/fd/{fd}", settings.socket_mode)

    def keep_only(self, addresses: Iterable[str]) -> None:
        for address in set(self.fds) - set(addresses):
            os.close(self.fds.pop(address))
            self._keeper.close_socket(address)
            with contextlib.suppress(OSError):
                if address.startswith("/") and stat.S_ISSOCK(os.lstat(address).st_mode):
                    os.unlink(address)
