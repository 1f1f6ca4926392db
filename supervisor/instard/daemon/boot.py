"""What a daemon is told at its start, and what it must do before the slow imports."""

import contextlib
import faulthandler
import gc
import json
import os
import signal
import socket
import sys

from instard import linux
from instard.front.signals import REOPEN, STOP
from instard.stderr import SILENT_SIGNALS, reopen, say_ignored

_capture: int | None = None
_is_loading = False  # As a candidate, whose stderr is not the log yet.


class Boot:
    """The argument may come from an older or a newer release, so unknown keys are harmless."""

    mode: str  # start, restart, candidate or check
    python: str
    config: str
    config_required: bool
    run_dir: str
    state_dir: str
    front_version: str
    front_protocol: int
    log: str | None = None  # Empty unless instard is detached. The first release's front does not say.
    front_pid = front_fd = hangup_fd = rpc_fd = -1
    parent = ok_fd = link_fd = stderr_fd = -1

    def __init__(self, argument: str) -> None:
        vars(self).update(json.loads(argument))

    def tell_front(self, op: str, *, fd: int | None = None, **fields: object) -> None:
        packet = json.dumps({"op": op, "pid": os.getpid(), **fields}).encode()
        with contextlib.suppress(OSError):  # The front is dead, and we are about to notice; or it is stopped.
            if fd is None:
                os.write(self.front_fd, packet)
                return
            with socket.socket(fileno=os.dup(self.front_fd)) as link:
                socket.send_fds(link, [packet], [fd])

    def reopen_logs(self) -> None:
        """Ours, the front's and the keeper's."""
        if self.log and not _is_loading:
            reopen("daemon", self.log)
        self.tell_front("reopen")
        with contextlib.suppress(OSError), open(os.path.join(self.state_dir, "keeper", "lock")) as lock:
            if keeper := linux.lock_holder(lock.fileno()):
                os.kill(keeper, signal.SIGHUP)  # SIGUSR1 would kill a keeper of the first release.


def before_imports() -> Boot:
    global _capture, _is_loading
    gc.disable()  # Imports make much that lives for ever, and little garbage.
    boot = Boot(sys.argv[1])
    for fd in (boot.front_fd, boot.hangup_fd, boot.rpc_fd, boot.ok_fd, boot.link_fd, boot.stderr_fd):
        if fd >= 0:
            os.set_inheritable(fd, False)
    if boot.mode == "check":
        return boot
    # A plugin may hang the load, and then nothing of ours could notice that it is not wanted any more.
    linux.die_with_parent(signal.SIGKILL)
    if os.getppid() != (boot.parent if boot.mode == "candidate" else boot.front_pid):
        os._exit(1)
    if boot.mode != "candidate":
        os.setsid()  # The front cannot ask for this: not every Python's posix_spawn has it.
    linux.set_process_name("instar-daemon")
    os.set_blocking(boot.front_fd, False)
    if boot.mode == "candidate":
        boot.tell_front("candidate", parent=boot.parent)
        _capture, _is_loading = os.dup(2), True
    if boot.log is None:
        boot.log = _guess_log(boot.state_dir)
    _handle_signals(boot)
    _dump_stacks_to(2 if _capture is None else _capture)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    boot.tell_front("reopens")
    if boot.log and not _is_loading:
        reopen("daemon", boot.log)  # In case it was rotated before the front knew that.
    return boot


def _guess_log(state_dir: str) -> str:
    """A detached instard's stdout is its log, under whichever name it has been given since."""
    path = os.path.join(state_dir, "instard.log")
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self/fd/1").startswith(os.path.realpath(path)):
            return path
    return ""


def _handle_signals(boot: Boot) -> None:
    for signum in SILENT_SIGNALS:
        if signum == signal.SIGHUP:
            signal.signal(signum, lambda *_: linux.signal_unless_gone(boot.front_pid, signal.SIGHUP))
        elif signum in REOPEN:
            signal.signal(signum, lambda *_: boot.reopen_logs())
        elif signum in STOP:
            signal.signal(signum, signal.SIG_DFL)  # Until it has loaded. Whoever started it says how it ended.
        else:
            signal.signal(signum, lambda number, _: say_ignored("daemon", number))


def _dump_stacks_to(fd: int) -> None:
    faulthandler.enable(fd, all_threads=False)
    faulthandler.register(signal.SIGUSR1, fd, all_threads=False, chain=True)


def say_ok(pipe: int, real_stderr: int) -> None:
    global _is_loading
    sys.stderr.flush()
    os.dup2(real_stderr, 2)
    os.close(real_stderr)
    _is_loading = False
    os.write(pipe, b"ok\n")
    os.close(pipe)


def stop_capturing() -> None:
    """Until the verdict, the stack of a crash or a hang goes to the old daemon, which tells the caller."""
    global _capture
    _dump_stacks_to(2)
    if _capture is not None:
        os.close(_capture)
        _capture = None
