"""The main process of a step, or of the job of an srun or an salloc. It starts the tasks and tells how each ends.

A copy of it runs, on the standard library alone. srun hands it the tasks' streams over a socket, so their input and
output never pass through the daemon. Each message from srun is a marshalled tuple:

    ("task", variables, command or None, has a terminal, the step's GPUs or None, its own), with three descriptors
    ("go",)
    ("signal", number), for the process group of each task
    ("end",), for SIGTERM and later SIGKILL

Each answer is the text `RANK STATUS STOPPED`: the status is as from waitpid, and the last is 1 if the step has had
SIGTERM. If srun goes away, the tasks are ended.
"""

import _thread
import contextlib
import fcntl
import marshal
import os
import resource
import signal
import socket
import struct
import sys
import termios
import time

VARIABLE = "INSTAR_SRUN"  # `UID:ADDRESS` of srun.
_KILL_SECONDS = 10.0
_MAX_MESSAGE = 1 << 18
# HIP counts within ROCR_VISIBLE_DEVICES, so that one stays as it is.
_GPU_LISTS = (b"CUDA_VISIBLE_DEVICES", b"HIP_VISIBLE_DEVICES", b"INSTAR_GPUS", b"INSTAR_GPU_UUIDS")


def peer_uid(link: socket.socket) -> int:
    return int(struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])


def shell_status(status: int) -> int:
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def main() -> None:
    # What is sent to the step reaches each of its processes, and is meant for the tasks.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    for signum in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):  # Python has changed these.
        signal.signal(signum, signal.SIG_DFL)
    with open("/proc/self/environ", "rb") as file:  # In the C locale, Python adds to os.environ.
        env = dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if b"=" in entry)
    env.pop(b"_", None)
    link = _connect(env.pop(VARIABLE.encode()).decode())
    ranks = _start_tasks(link, env)
    _thread.start_new_thread(_obey, (link, ranks))
    worst = 0
    while ranks:
        pid, status = os.wait()
        with contextlib.suppress(OSError):
            link.send(f"{ranks.pop(pid)} {status} {int(_is_being_stopped())}".encode())
        worst = max(worst, status, key=shell_status)
    if os.WIFSIGNALED(worst):
        _die_of(os.WTERMSIG(worst))
    os._exit(os.WEXITSTATUS(worst))


def _start_tasks(link: socket.socket, env: dict[bytes, bytes]) -> dict[int, int]:
    """All of them, or none. Returns the rank of each pid."""
    ranks: dict[int, int] = {}
    gate, opener = os.pipe()
    while (message := socket.recv_fds(link, _MAX_MESSAGE, 3))[0] and (order := marshal.loads(message[0]))[0] == "task":
        if not (pid := os.fork()):
            os.close(opener)
            if not os.read(gate, 1):
                os._exit(1)
            _, variables, command, has_terminal, *gpus = order
            _become(command or sys.argv[1:], env | variables | _narrowed(env, *gpus), message[1], has_terminal)
        ranks[pid] = len(ranks)
        for fd in message[1]:
            os.close(fd)
    if not message[0]:
        _die_of(signal.SIGHUP)
    if _is_being_stopped():  # That may have come before the tasks could get it.
        _die_of(signal.SIGTERM)
    os.write(opener, bytes(len(ranks)))
    return ranks


def _connect(place: str) -> socket.socket:
    uid, _, address = place.partition(":")
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    # Once srun has gone, anyone can take its address.
    if link.connect_ex(f"\0{address}") or peer_uid(link) != int(uid):
        sys.exit("the srun or salloc that asked for this has gone, so nothing was run")
    return link


def _narrowed(env: dict[bytes, bytes], of_step: list[int] | None, own: list[int]) -> dict[bytes, bytes]:
    """The daemon has named all of the job's GPUs, and the task is to use those at these positions."""
    if of_step is None or not (numbers := env.get(b"CUDA_VISIBLE_DEVICES")):
        return {}

    def pick(listed: bytes, positions: list[int]) -> bytes:
        return b",".join(each for place, each in enumerate(listed.split(b",")) if place in positions)

    found = {name: pick(env[name], own) for name in _GPU_LISTS if env.get(name)}
    return found | {b"SLURM_STEP_GPUS": pick(numbers, of_step), b"SLURM_GPUS_ON_NODE": b"%d" % len(of_step)}


def _become(command: list[str], env: dict[bytes, bytes], streams: list[int], has_terminal: bool) -> None:
    status = 1
    try:
        for target, fd in enumerate(streams):
            os.dup2(fd, target)
            os.close(fd)
        if has_terminal:
            os.setsid()
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        else:
            os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if b"SLURM_PROCID" in env:
            env[b"SLURM_TASK_PID"] = str(os.getpid()).encode()
        with contextlib.suppress(FileNotFoundError):
            os.execvpe(command[0], command, env)
        os.execve(command[0], command, env)  # Like Slurm, we look in the working directory last.
    except OSError as error:
        status = error.errno or status
        os.write(2, f"srun: error: cannot run {command[0]!r}: {error.strerror}\n".encode(errors="replace"))
    finally:
        os._exit(status)


def _obey(link: socket.socket, ranks: dict[int, int]) -> None:
    with contextlib.suppress(OSError):
        while message := link.recv(_MAX_MESSAGE):
            if (order := marshal.loads(message))[0] == "signal":
                _signal_tasks(ranks, order[1])
            elif not _is_being_stopped():  # Otherwise the tasks have had their SIGTERM, and have the job's grace.
                _thread.start_new_thread(_end_tasks, (ranks,))
    _signal_tasks(ranks, signal.SIGTERM)
    _die_of(signal.SIGHUP)  # The daemon kills what is left.


def _is_being_stopped() -> bool:
    return signal.SIGTERM in signal.sigpending()


def _end_tasks(ranks: dict[int, int]) -> None:
    _signal_tasks(ranks, signal.SIGTERM)
    time.sleep(_KILL_SECONDS)
    _signal_tasks(ranks, signal.SIGKILL)


def _signal_tasks(ranks: dict[int, int], signum: int) -> None:
    for pid in list(ranks):
        with contextlib.suppress(OSError):
            try:
                os.killpg(pid, signum)
            except ProcessLookupError:  # It has yet to make its group.
                os.kill(pid, signum)


def _die_of(signum: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump could overwrite the task's.
    signal.raise_signal(signum)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
    os._exit(128 + signum)


if __name__ == "__main__":
    main()
