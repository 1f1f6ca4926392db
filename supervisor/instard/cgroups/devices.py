"""Denying access to device nodes. On v2 that takes an eBPF program, attached to the job's cgroup."""

import contextlib
import ctypes
import errno
import os
import re
import resource
import stat
import struct
from collections.abc import Iterable

from instard.linux import libc

_SYS_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "loongarch64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI = 15, 6, 2
_LOAD_WORD, _AND, _MOVE, _JUMP_UNLESS, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95

NVIDIA_MAJOR, DRM_MAJOR = 195, 226

Device = tuple[str, int, int]  # "b" or "c", major, minor.


def identify(paths: Iterable[str]) -> list[Device]:
    """Each is a path, or its numbers as in "c 195:0". An absent node is left out, unless its name tells them."""
    devices = []
    for path in paths:
        if numbers := re.fullmatch(r"([bc]) ([0-9]+):([0-9]+)", path):
            devices.append((numbers[1], int(numbers[2]), int(numbers[3])))
            continue
        try:
            info = os.stat(path)
        except FileNotFoundError:  # A driver may make the node late, or only when it is used.
            devices += _by_name(path)
            continue
        except OSError as error:
            raise OSError(error.errno, f"device {path}: {error.strerror}") from None
        if not stat.S_ISCHR(info.st_mode) and not stat.S_ISBLK(info.st_mode):
            raise OSError(errno.ENODEV, f"{path} is not a device node")
        devices.append(("b" if stat.S_ISBLK(info.st_mode) else "c", os.major(info.st_rdev), os.minor(info.st_rdev)))
    return devices


def unidentified(paths: Iterable[str]) -> list[str]:
    """The paths that `identify` leaves out."""
    return [path for path in paths if not os.path.exists(path) and not _by_name(path)]


def _by_name(path: str) -> list[Device]:
    """The minor of a GPU's node is the number in its name."""
    for pattern, major in (
        (r"/dev/nvidia([0-9]{1,3})", NVIDIA_MAJOR),
        (r"/dev/dri/(?:renderD|card)([0-9]{1,6})", DRM_MAJOR),
    ):
        if match := re.fullmatch(pattern, os.path.realpath(path)):
            return [("c", major, int(match[1]))]
    return []


def why_no_bpf() -> str | None:
    try:
        os.close(_load([]))
    except OSError as error:
        return f"cannot load an eBPF device filter ({error.strerror}); run instard as root, outside a container"
    return None


def deny(cgroup: int, devices: list[Device]) -> None:
    program = _load(devices)
    try:  # The cgroup keeps the program alive, whatever becomes of us.
        _bpf(_PROG_ATTACH, struct.pack("IIII", cgroup, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))
    finally:
        os.close(program)


def _instruction(op: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", op, source << 4 | target, offset, value)


def _load(devices: list[Device]) -> int:
    # r1 points to three words: access << 16 | type, major, minor. r0 is the verdict.
    code = [_instruction(_LOAD_WORD, 2 + word, 1, 4 * word) for word in range(3)]
    code.append(_instruction(_AND, 2, value=0xFFFF))
    for kind, major, minor in devices:
        code += (
            _instruction(_JUMP_UNLESS, 2, offset=4, value=1 if kind == "b" else 2),
            _instruction(_JUMP_UNLESS, 3, offset=3, value=major),
            _instruction(_JUMP_UNLESS, 4, offset=2, value=minor),
            _instruction(_MOVE, value=0),
            _instruction(_EXIT),
        )
    code += (_instruction(_MOVE, value=1), _instruction(_EXIT))
    buffers = ctypes.create_string_buffer(b"".join(code)), ctypes.create_string_buffer(b"MIT")
    attributes = struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(code), *map(ctypes.addressof, buffers))
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with contextlib.suppress(OSError, ValueError):  # Before Linux 5.11, every program counts against this limit.
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    try:
        return _bpf(_PROG_LOAD, attributes)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


def _bpf(command: int, attributes: bytes) -> int:
    if (number := _SYS_BPF.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"bpf: not supported on {os.uname().machine}")
    buffer = ctypes.create_string_buffer(attributes, 128)
    result: int = libc.syscall(ctypes.c_long(number), ctypes.c_long(command), buffer, ctypes.c_long(128))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"bpf: {os.strerror(ctypes.get_errno())}")
    return result
