"""What a job takes from the process that submits it. The kernel tells us, so a caller cannot claim more."""

import os
import socket
import struct

from msgspec import Struct

from instar.messages import SubmitRequest
from instard import linux
from instard.errors import refusal
from instard.keeper.rlimits import DEFAULTS, NAMES, UNLIMITED, Rlimits
from instard.model.job import Spec
from instard.rpc.calls import Call
from instard.runner.rlimits import highest, require_settable, shown, status_field

_LOGIN: Rlimits = {**DEFAULTS, "memlock": (8 << 20, 8 << 20)}  # For a caller whose process we cannot see.


class _Process(Struct):
    rlimits: Rlimits
    nice: int


def inherit(spec: Spec, request: SubmitRequest, call: Call, uid: int, granted: dict[str, str]) -> None:
    """Fill in `spec`, for a job that runs as `uid`. `granted` is jobs.rlimits."""
    caller = call.caller
    wanted = request.inherit if uid == caller.uid else []
    require_settable(request.rlimits)
    if caller.is_admin and not wanted:
        return
    pid, gid, groups = _credentials(call.fd)
    process = _read_process(pid, caller.uid) or _Process(DEFAULTS if caller.is_admin else _LOGIN, 0)
    if "nice" in wanted:
        spec.nice = process.nice
    if not caller.is_admin:
        spec.nice = max(spec.nice, process.nice)
        _require_within(request.rlimits, process.rlimits, granted)
    spec.nice_is_inherited = spec.nice != request.nice
    for name, (soft, hard) in process.rlimits.items():
        if "rlimits" not in wanted:
            hard = DEFAULTS[name][1] if caller.is_admin else min(DEFAULTS[name][1], hard)
            soft = min(DEFAULTS[name][0], hard)
        if (soft, hard) != DEFAULTS[name]:
            spec.rlimits[name] = soft, hard
    if "groups" in wanted and os.geteuid() == 0:
        spec.gid, spec.groups = gid, groups


def warnings(request: SubmitRequest, call: Call) -> list[str]:
    if "groups" not in request.inherit or os.geteuid() == 0 or call.caller.uid != os.geteuid():
        return []
    _, gid, groups = _credentials(call.fd)
    if gid == os.getegid() and set(groups) <= {gid, *os.getgroups()}:
        return []
    return ["the job gets the daemon's groups, which are not yours; only a root daemon can give it others"]


def _credentials(fd: int) -> tuple[int, int, list[int]]:
    with socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM) as sock:
        pid, _, gid = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return pid, gid, linux.peer_groups(sock)


def _read_process(pid: int, uid: int) -> _Process | None:
    """None if it has gone, is in another pid namespace, or has since run a program such as sudo."""
    try:
        with open(f"/proc/{pid}/limits") as file:
            rows = [line[26:].split() for line in file.readlines()[1:]]
        nice = os.getpriority(os.PRIO_PROCESS, pid)
        uids = status_field(pid, b"Uid").split()
    except OSError:
        return None
    if len(rows) < len(NAMES) or {int(each) for each in uids} != {uid}:
        return None
    return _Process({name: (_number(row[0]), _number(row[1])) for name, row in zip(NAMES, rows, strict=False)}, nice)


def _number(word: str) -> int:
    return UNLIMITED if word == "unlimited" else int(word)


def _require_within(chosen: dict[str, str], callers: Rlimits, granted: dict[str, str]) -> None:
    allowed = highest(granted)
    for name, amount in highest(chosen).items():
        most = max(callers[name][1], allowed.get(name, 0))
        if amount > most:
            fix = "an admin can raise that in limits.conf, or in jobs.rlimits"
            raise refusal("PermissionDenied", f"{name} {shown(amount)} is above your hard limit, {most}; {fix}")
