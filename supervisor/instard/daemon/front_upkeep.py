"""What the applied generation does for the front: it gives it our code, and puts back the files that a cleaner took."""

import contextlib
import errno
import logging
import os
import socket

import trio

from instar._places import ShortAddress
from instard.daemon.boot import Boot
from instard.errors import LoadError
from instard.front import files, life
from instard.front.code import FrontCode
from instard.rpc.server import Server
from instard.store import Store
from instard.trust import require_trusted

log = logging.getLogger(__name__)

_EXEC_SECONDS = 5.0


class FrontUpgrade:
    def __init__(self, boot: Boot) -> None:
        self._boot = boot
        self._code = FrontCode()
        self._running = self._look()
        self._is_checked = False

    def _look(self) -> str | None:
        with contextlib.suppress(OSError):
            return life.identity_of(self._boot.front_pid)
        return None

    @property
    def version(self) -> str:
        return self._running.rpartition("+")[0] if self._running else self._boot.front_version

    @property
    def is_old(self) -> bool:
        return self._running != self._code.identity

    async def check(self) -> None:
        """Raises LoadError."""
        if self._running is None or not self.is_old or self._is_checked:
            return
        with self._code.archive() as archive:
            command = life.command(self._code.python, archive, life.SELF_CHECK)
            result = await trio.run_process(command, pass_fds=[archive], capture_stderr=True, check=False)
        if result.returncode:
            output = result.stderr.decode(errors="replace")
            raise LoadError("front", f"the front's new code fails its self-check ({result.returncode}):\n{output}")
        self._is_checked = True

    async def run(self) -> None:
        """Raises LoadError."""
        await self.check()
        if self._running is None or not self.is_old:
            return
        before, code = self._running, self._code
        with code.archive() as archive:
            self._boot.tell_front("upgrade", fd=archive, python=code.python, identity=code.identity)
        with trio.move_on_after(_EXEC_SECONDS):
            while self._look() != code.identity:
                await trio.sleep(0.002)
            self._running = code.identity
            log.info("upgraded front %d from %s", self._boot.front_pid, before)
            return
        raise LoadError("front", "it has not taken up the new code")


class InstanceFiles:
    def __init__(self, boot: Boot, server: Server, store: Store) -> None:
        self._boot = boot
        self._server = server
        self._store = store
        self._socket = os.path.join(boot.run_dir, files.SOCKET_NAME)
        self._fronts = [*files.lock_paths(boot.state_dir, boot.run_dir), os.path.join(boot.run_dir, files.PIDFILE_NAME)]
        # A front of the first release keeps its first listener, and gives that to each daemon that it restarts.
        self._may_be_stale = boot.mode == "restart"

    def mend(self) -> None:
        """Not during a handoff, whose successor already has the listener."""
        self._store.upkeep.check_now()
        is_unreachable = self._is_unreachable()
        if not is_unreachable and all(map(os.path.exists, self._fronts)):
            return
        try:
            self._make_folders()
            if is_unreachable:
                listener = files.listen(self._boot.run_dir)
                self._boot.tell_front("listener", fd=listener.fileno())
                self._server.replace_rpc_listener(listener)
                log.warning("%s was deleted; made it anew", self._socket)
        except (OSError, LoadError) as error:
            log.error("cannot make the deleted files of this instance anew: %s", error)
            return
        self._boot.tell_front("mend")
        self._boot.reopen_logs()

    def _make_folders(self) -> None:
        for folder, mode in ((self._boot.run_dir, 0o755), (self._boot.state_dir, 0o700)):
            require_trusted(folder)
            if not os.path.isdir(folder):
                os.makedirs(folder)
                os.chmod(folder, mode)

    def _is_unreachable(self) -> bool:
        if not os.path.exists(self._socket):
            return True
        if not self._may_be_stale:
            return False
        self._may_be_stale = False
        with socket.socket(socket.AF_UNIX) as probe, ShortAddress(self._socket) as address:
            probe.setblocking(False)
            return probe.connect_ex(address) == errno.ECONNREFUSED
