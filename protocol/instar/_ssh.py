"""A connection to a remote daemon: the user's own ssh, running `instar bridge`."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import tempfile
import weakref

from instar._exchange import HUNG_UP
from instar.errors import NoDaemon, from_reply

_HELLO = b'{"method":"org.varlink.service.GetInfo"}\0'
_LAST_WORDS_BYTES = 2000
SSH_OPTIONS = (
    "-T",
    "-oConnectTimeout=10",
    "-oServerAliveInterval=15",
    # What ssh_config sets up for a login would replace our command, mix with its streams or clash over a port.
    "-oRemoteCommand=none",
    "-oPermitLocalCommand=no",
    "-oClearAllForwardings=yes",
    # The rest came with OpenSSH 8.7. Only the first IgnoreUnknown counts, so ours has to cover the user's too.
    "-oIgnoreUnknown=*",
    "-oSessionType=default",
    "-oStdinNull=no",
    "-oForkAfterAuthentication=no",
)
_NODE = re.compile(r"(?:\w[\w.-]*@)?[\w:][\w.:-]*", re.ASCII)


def check_node(name: str) -> str:
    """Raises ValueError for what ssh could take as an option, or a ProxyCommand's shell as syntax."""
    if len(name) > 255 or not _NODE.fullmatch(name):
        raise ValueError(f"{name[:100]!r} is not a node's name: use letters, digits, '.', '-' and '_', or user@node")
    return name


def remote_command(verb: str, socket_path: str | None, folder: str | None) -> str:
    places = [f"--{name}={value}" for name, value in (("socket", socket_path), ("dir", folder)) if value]
    return f"{os.environ.get('INSTAR_REMOTE') or 'instar'} {shlex.join([verb, *places])}"


def forbid_prompts() -> None:
    """For each `Remote` that is made from now on: its ssh fails rather than ask over what is on the screen."""
    os.environ["INSTAR_SSH"] = f"{os.environ.get('INSTAR_SSH') or 'ssh'} -oBatchMode=yes"


class Remote:
    def __init__(self, host: str, socket_path: str | None = None, folder: str | None = None) -> None:
        self.host = check_node(host)
        ssh = shlex.split(os.environ.get("INSTAR_SSH") or "ssh")
        self._command = [*ssh, *SSH_OPTIONS, "--", host, remote_command("bridge", socket_path, folder)]

    def dial(self) -> "Tunnel":
        return Tunnel(self._command)


class Tunnel:
    """Call `is_open` until it says so. ssh ends when `sock` is dropped."""

    def __init__(self, command: list[str]) -> None:
        self.sock, theirs = socket.socketpair()
        self.sock.send(_HELLO)
        self._received = b""
        with tempfile.TemporaryFile() as file:
            self._stderr = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._stderr)
        streams = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 1),
            (os.POSIX_SPAWN_DUP2, self._stderr, 2),
        ]
        with theirs:
            try:  # ssh must outlive a Ctrl-C, which `run` passes on through it, yet keep the terminal for prompts.
                self._pid = os.posix_spawnp(
                    command[0], command, os.environ, file_actions=streams, setsigmask=(signal.SIGINT, signal.SIGQUIT)
                )
            except OSError as error:
                self.sock.close()
                raise NoDaemon(f"cannot run {command[0]}: {error.strerror}") from None
        weakref.finalize(self.sock, _end, self._pid, os.getpid())

    def is_open(self) -> bool:
        """Reads once. Whatever a login script prints before the answer is skipped."""
        try:
            data = self.sock.recv(1 << 16)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            raise self._failure()
        self._received = self._received[-(1 << 16) :] + data
        if not data.endswith(b"\0"):
            return False
        start = self._received.rfind(b'{"error"')
        if start >= 0:
            reply = json.loads(self._received[start:-1])
            raise from_reply(reply["error"], reply.get("parameters"))
        return True

    def _failure(self) -> OSError:
        with contextlib.suppress(ChildProcessError):  # ssh may still write why it failed until it exits.
            os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        start = max(os.fstat(self._stderr).st_size - _LAST_WORDS_BYTES, 0)
        said = os.pread(self._stderr, _LAST_WORDS_BYTES, start).decode(errors="replace")
        said = said.replace("\r", "").strip().removeprefix("instar: ")
        if HUNG_UP in said:
            return ConnectionResetError(0, HUNG_UP)
        return ConnectionError(0, explain(said or "ssh ended without a word"))


def explain(said: str) -> str:
    is_absent = re.search("(?m)not found$|No such file or directory$", said) and "no daemon" not in said
    if is_absent and "ssh:" not in said:
        return f"{said}; set INSTAR_REMOTE to the path of instar on the node"
    return said


def _end(pid: int, parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
