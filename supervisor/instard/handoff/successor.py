"""The new daemon as a process, seen from the old one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading

import trio

from instard import linux
from instard.errors import LoadError
from instard.handoff.link import Link
from instard.model.outcome import signal_name
from instard.trust import require_trusted

_SHOWN_BYTES = 8 << 10
_STACK_SECONDS = 2.0  # Spent in full only on one that is stopped, or whose stack is too deep to be shown whole.
_LAST_FRAME = b" in _run_module_as_main\n"
_BLOCKED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_NEXT_PYTHON = "next-python"


def successor_command(own: list[str]) -> list[str]:
    """Our own command, unless a link in the run folder names another Python. Raises LoadError.

    With that link an installer tries a new environment, while a restart after a crash still runs the old one.
    """
    link = os.path.join(json.loads(own[-1])["run_dir"], _NEXT_PYTHON)
    try:
        python = os.readlink(link)  # Not to the end of the chain: a virtual environment's Python is a link too.
        owner = os.lstat(link).st_uid
    except OSError:
        return own
    if owner not in (0, os.geteuid()):  # Without root too, as --dir may be a shared folder.
        raise LoadError("untrusted", f"refusing to run it: {link} belongs to uid {owner}; delete it")
    require_trusted(link)
    return [os.path.join(os.path.dirname(link), python), *own[1:]]


class Successor:
    """Its stderr is captured while it loads, because a broken package cannot report on itself."""

    @classmethod
    async def start(cls, command: list[str], inherited_fds: list[int]) -> "Successor":
        """From a thread, as waiting for the exec would be the longest pause of the handoff."""
        made: list[Successor | OSError] = []
        done, token = trio.Event(), trio.lowlevel.current_trio_token()

        def parent() -> None:
            try:
                successor = cls(command, inherited_fds)
                made.append(successor)
            except OSError as error:
                made.append(error)
                return
            finally:
                token.run_sync_soon(done.set)
            successor._reaped.wait()  # The end of this thread would send the child its parent's death signal.

        try:
            threading.Thread(target=parent, daemon=True).start()
        except RuntimeError:
            raise OSError(0, "no thread can be started") from None
        await done.wait()
        if isinstance(made[0], OSError):
            raise made[0]
        return made[0]

    def __init__(self, command: list[str], inherited_fds: list[int]) -> None:
        self._reaped = threading.Event()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._ok, ok = os.pipe2(os.O_CLOEXEC)
            self._output = linux.memory_file("instar-successor")
            near, far = socket.socketpair()
            self.link = Link(near)
            stderr = os.dup(2)
            for fd in (ok, stderr):
                theirs.callback(os.close, fd)
            for fd in (self._ok, self._output):
                ours.callback(os.close, fd)
            theirs.enter_context(far)
            ours.callback(self.link.close)
            fds = {"ok_fd": ok, "link_fd": far.fileno(), "stderr_fd": stderr}
            argument = {
                **json.loads(command[-1]),
                **fds,
                "mode": "candidate",
                "parent": os.getpid(),
                "rpc_fd": -1,
            }
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._process = subprocess.Popen(
                [*command[:-1], json.dumps(argument)],
                stderr=self._output,
                pass_fds=[*fds.values(), *inherited_fds],
                start_new_session=True,
            )
            self.pid = self._process.pid
            self._pidfd = linux.open_pidfd(self.pid)
            if self._pidfd is not None:
                ours.callback(os.close, self._pidfd)
            self._resources = ours.pop_all()

    async def said_ok(self) -> bool:
        await trio.lowlevel.wait_readable(self._ok)
        return os.read(self._ok, 16) == b"ok\n"

    def fate(self) -> str | None:
        """How it ended, if it has. It is not reaped, so that the front can be the one to learn of it."""
        if (result := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is None:
            return None
        if result.si_code == os.CLD_EXITED:
            return f"exited with status {result.si_status}"
        return f"was killed by {signal_name(result.si_status)}"

    async def ended(self) -> str:
        """Not the end of the pipe or the link: a plugin's child may hold those open."""
        while (fate := self.fate()) is None:
            await (trio.sleep(0.02) if self._pidfd is None else trio.lowlevel.wait_readable(self._pidfd))
        return fate

    async def ask_for_stack(self) -> None:
        size = os.fstat(self._output).st_size
        os.kill(self.pid, signal.SIGUSR1)
        with trio.move_on_after(_STACK_SECONDS):  # It is written a few words at a time.
            while _LAST_FRAME not in os.pread(self._output, 1 << 20, size):
                await trio.sleep(0.01)

    def output(self) -> str:
        start = max(os.fstat(self._output).st_size - _SHOWN_BYTES, 0)
        return os.pread(self._output, _SHOWN_BYTES, start).decode(errors="replace").strip()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        os.kill(self.pid, signal.SIGKILL)

    def reap(self) -> None:
        self._process.poll()
        self._resources.close()
        self._reaped.set()
