"""Resource limits that were chosen for a job: their form for the keeper, and whether it can set them."""

import contextlib
import math
import os

from instar._rlimits import format_amount, parse_rlimit
from instard.errors import refusal
from instard.keeper.rlimits import UNLIMITED, own

_CAP_SYS_RESOURCE = 24


def status_field(pid: int, field: bytes) -> bytes:
    with open(f"/proc/{pid}/status", "rb") as file:
        return file.read().partition(b"\n" + field + b":")[2].partition(b"\n")[0]


def for_keeper(chosen: dict[str, str]) -> dict[str, tuple[int, int | None]]:
    limits = {}
    for name, text in chosen.items():
        soft, hard = parse_rlimit(name, text)
        limits[name] = int(min(soft, UNLIMITED)), None if hard is None else int(min(hard, UNLIMITED))
    return limits


def highest(chosen: dict[str, str]) -> dict[str, int]:
    return {name: soft if hard is None else hard for name, (soft, hard) in for_keeper(chosen).items()}


def shown(amount: int) -> str:
    return format_amount(math.inf if amount == UNLIMITED else amount)


def require_settable(chosen: dict[str, str]) -> None:
    try:
        needed = highest(chosen)
    except ValueError as error:
        raise refusal("InvalidRequest", str(error)) from None
    for name, amount in needed.items():
        most = own(name)[1]
        if amount > most and not int(status_field(os.getpid(), b"CapEff"), 16) >> _CAP_SYS_RESOURCE & 1:
            fix = f"start instard with a higher one, as Limit{name.upper()}= in its unit does"
            message = f"cannot set {name} to {shown(amount)}: the daemon's own hard limit is {most}; {fix}"
            raise refusal("NotEnforceable", message)
    if "nofile" in needed:
        with contextlib.suppress(OSError), open("/proc/sys/fs/nr_open") as file:
            most = int(file.read())
            if needed["nofile"] > most:
                message = f"cannot set nofile to {shown(needed['nofile'])}: the sysctl fs.nr_open is {most}"
                raise refusal("NotEnforceable", message)
