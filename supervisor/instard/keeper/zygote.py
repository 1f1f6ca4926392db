"""A bare Python that forks the keeper's children, because a fork costs by the memory of the process that does it.

It has no state and no child: each new process is the keeper's own. A request is two bytes: the number of cgroups, and
whether more descriptors follow. Those are the gate, a file with the launch, the cgroups, and what the child gets from 0
on. The answer is the pid, or the negative of an errno. It exits when the keeper closes the socket, which is its stdin.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import gc
import os

from instard.keeper import child

_MAX_FDS = 253
_PR_SET_NAME = 15
_CLONE_PARENT = 0x8000
_SYS_CLONE = {"x86_64": 56, "aarch64": 220, "riscv64": 220, "loongarch64": 220, "ppc64le": 120}
_SYS_RT_SIGACTION = {"x86_64": 13, "aarch64": 134, "riscv64": 134, "loongarch64": 134, "ppc64le": 173}
_LIBC = ctypes.PyDLL(None, use_errno=True)


def _fork_twice() -> int:
    """Where we do not know the number of clone. The keeper is a subreaper, so it inherits the orphan."""
    told, tell = os.pipe()
    try:
        if (middle := os.fork()) == 0:
            try:
                if (pid := os.fork()) == 0:
                    return 0
            except OSError as error:
                pid = -(error.errno or 1)
            os.write(tell, b"%d" % pid)
            os._exit(0)
        os.waitpid(middle, 0)
        return int(os.read(told, 32))
    except OSError as error:
        return -(error.errno or 1)
    finally:
        os.close(told)
        os.close(tell)


def main() -> None:
    _LIBC.prctl(_PR_SET_NAME, b"instar-zygote", 0, 0, 0)
    for signum in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(signum, _signal.SIG_DFL)
    if number := _SYS_RT_SIGACTION.get(os.uname().machine):
        for signum in (32, 33):  # glibc's posix_spawn leaves these ignored, and its sigaction refuses to touch them.
            _LIBC.syscall(*map(ctypes.c_long, (number, signum)), bytes(64), None, ctypes.c_long(8))
    child.prepare()
    link, room = _socket.socket(fileno=0), _socket.CMSG_SPACE(4 * _MAX_FDS)
    clone = _SYS_CLONE.get(os.uname().machine)
    arguments = [ctypes.c_long(each) for each in (clone or 0, _CLONE_PARENT | _signal.SIGCHLD, 0, 0, 0, 0)]
    syscall = _LIBC.syscall
    gc.disable()
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
    fds: list[int] = []
    while True:
        request, rights, _, _ = link.recvmsg(8, room, _socket.MSG_CMSG_CLOEXEC)
        if not request:
            return
        fds += memoryview(rights[0][2]).cast("i")
        if request[1]:
            continue
        pid = syscall(*arguments) if clone else _fork_twice()
        if pid == 0:
            child.become(fds[0], fds[1], fds[2 : 2 + request[0]], fds[2 + request[0] :])
        while fds:  # Before the keeper goes on, or a FIFO or the gate would seem to be open.
            os.close(fds.pop())
        link.send(b"%d" % (-ctypes.get_errno() if clone and pid < 0 else pid))
