"""Kernel calls that the standard library lacks, for all three processes.

Pythons that are built to run anywhere, such as conda's, lack more: memfd_create and all about pidfds.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import select
import socket
import struct
import sys
import termios
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN, _SYS_CLOSE_RANGE = 424, 434, 436
_MFD_CLOEXEC = 1
_SO_PEERGROUPS = 59
_SPLICE_F_NONBLOCK = 2
_FALLOC_FL_KEEP_SIZE = 1
_MAX_FDS = 1 << 20

libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _prctl(option: int, argument: object) -> None:
    zero = ctypes.c_ulong(0)
    _checked(libc.prctl(option, argument, zero, zero, zero))


def memory_file(name: str) -> int:
    return _checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def die_with_parent(signum: int) -> None:
    """Have the kernel send us `signum` when our parent dies. 0 turns that off."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signum))


def set_process_name(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())


def release_free_memory() -> None:
    if hasattr(libc, "malloc_trim"):  # Only glibc has it.
        libc.malloc_trim(0)


def raise_fd_limit() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    soft = min(hard, _MAX_FDS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def boot_id() -> str:
    """Changes whenever pids start afresh, so with a container's restart too."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        boot = file.read().strip()
    try:
        return f"{boot}:{start_ticks(1)}"
    except PermissionError:
        return boot


def ticks_now() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def close_from(lowest: int) -> None:
    """Without close_range (Linux 5.9), Python tries every number, so it matters where we stop."""
    if libc.syscall(_SYS_CLOSE_RANGE, lowest, -1, 0) == 0:
        return
    fd = os.open("/proc/self/status", os.O_RDONLY)
    size = int(os.read(fd, 4096).partition(b"\nFDSize:")[2].split(None, 1)[0])
    os.close(fd)
    os.closerange(lowest, size)


def process_stat(pid: int) -> list[bytes] | None:
    """The fields of /proc/PID/stat after the name: state, parent, group, session and so on."""
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(fd, 4096).rpartition(b") ")[2].split() or None
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_live(stat: list[bytes]) -> bool:
    """A process whose first thread has exited shows as a zombie, although its other threads run."""
    return stat[0] != b"Z" or int(stat[17]) > 1


def waits_for_a_disk(thread: int) -> bool:
    """Or for anything else that no signal interrupts. The first thread of a process has its pid."""
    return (process_stat(thread) or [b""])[0] == b"D"


def start_ticks(pid: int) -> int | None:
    """With the boot id, this tells a process from a later one that has the same pid."""
    fields = process_stat(pid)
    return int(fields[19]) if fields else None


def open_pidfd(pid: int) -> int | None:
    """None if the process is gone, before Linux 5.3, or where seccomp denies the call."""
    fd: int = libc.syscall(_SYS_PIDFD_OPEN, pid, 0)
    return fd if fd >= 0 else None


def pidfd_exit_status(pidfd: int) -> int | None:
    """The wait status of a process that someone else has reaped. Needs Linux 6.15."""
    info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
    except OSError:
        return None
    mask, status = struct.unpack("Q52xi", info)
    return int(status) if mask & _PIDFD_INFO_EXIT else None


def is_our_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def splice(pipe: int, file: int, position: int, size: int) -> int:
    """Move bytes from a pipe into a file. Wherever we are killed, each byte is in one or the other."""
    offset = ctypes.byref(ctypes.c_int64(position))
    return _checked(libc.splice(pipe, None, file, offset, ctypes.c_size_t(size), _SPLICE_F_NONBLOCK))


def reserve_blocks(file: int, start: int, size: int) -> None:
    """The size of the file stays as it is."""
    _checked(libc.fallocate(file, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(size)))


def disk_space(folder: str) -> tuple[int, int]:
    """The size of the disk that has or would have it, and how much we may still write. If that is unknown, plenty."""
    try:
        info = os.statvfs(folder)
    except FileNotFoundError:
        return disk_space(os.path.dirname(folder))
    except OSError:
        return 0, 2**62
    free = info.f_bavail if os.geteuid() else info.f_bfree
    return info.f_blocks * info.f_frsize, free * info.f_frsize if info.f_blocks else 2**62


def is_file_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError:
        return False


class Timer:
    """One thread sets and clears it, which wakes no other. Another waits for it to run out."""

    def __init__(self, seconds: float) -> None:
        self._fd = _checked(libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC))
        self._once = struct.pack("4l", 0, 0, *divmod(round(seconds * 1e9), 10**9))
        self._never = bytes(len(self._once))
        self._settime = ctypes.PyDLL(None).timerfd_settime  # It does not block, so it need not drop the GIL.

    def set(self) -> None:
        self._settime(self._fd, 0, self._once, None)

    def clear(self) -> None:
        self._settime(self._fd, 0, self._never, None)

    def wait(self) -> None:
        os.read(self._fd, 8)


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The pid and the uid at the other end of a Unix socket."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def peer_groups(sock: socket.socket) -> list[int]:
    """The supplementary groups at the other end. Python's getsockopt has room for only 256 of them."""
    size = ctypes.c_uint(0)
    # The first call has no buffer, and only learns the size.
    libc.getsockopt(sock.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, None, ctypes.byref(size))
    groups = (ctypes.c_uint * (size.value // 4))()
    _checked(libc.getsockopt(sock.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, groups, ctypes.byref(size)))
    return list(groups)


def try_lock(fd: int) -> int | None:
    """Take a POSIX lock and return None, or return the pid of its holder (0 if it cannot be seen).

    Unlike flock, such a lock is not shared with a forked child and tells who has it.
    """
    while True:
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if (holder := lock_holder(fd)) is not None:
                return holder
        else:
            return None


def lock_holder(fd: int) -> int | None:
    query = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    kind, _, _, _, pid = struct.unpack("hhqqi4x", fcntl.fcntl(fd, fcntl.F_GETLK, query))
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)


def signal_unless_gone(pid: int, signum: int) -> None:
    """Signal a process that was there just now. Unless it is our child, it may have been reaped since."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)


def signal_process(pid: int, ticks: int | None, signum: int) -> None:
    """Does nothing if that process is gone, even if its pid is in use again."""
    pidfd = open_pidfd(pid)
    try:
        if ticks is not None and start_ticks(pid) == ticks:
            if pidfd is None:
                os.kill(pid, signum)
            else:
                _checked(libc.syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signum, None, 0))
    except ProcessLookupError:
        pass
    finally:
        if pidfd is not None:
            os.close(pidfd)


def has_exited(pidfd: int) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(0))
