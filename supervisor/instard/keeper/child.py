"""What a forked child does before it becomes the job.

Everything that a user can make slow or hostile happens here, with that user's rights and off the
keeper's loop: looking the user up, entering the directory, opening the output, finding the program.

Each page that Python touches here is copied, which is most of a launch's cost. So this uses `_signal`,
without the enums that `signal` wraps around it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import errno
import fcntl
import itertools
import json
import os
import pwd
import termios

from instard import linux
from instard.keeper import rlimits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

CANNOT_RUN, NOT_FOUND = 126, 127
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_EVERY_CPU = range(max(os.cpu_count() or 1, os.sysconf("SC_NPROCESSORS_CONF")))


class _Failure(Exception):
    def __init__(self, message: str, code: int = CANNOT_RUN) -> None:
        self.message, self.code = message, code


def become(launch: dict[str, Any], cgroups: list[int], stdio: list[int], gate: int, reset: set[int]) -> NoReturn:
    """Exec the job, or write why not to `gate`. All signals are blocked on entry.

    `stdio` becomes its descriptors from 0 on; any beyond the third are LISTEN_FDS.
    """
    step = "set up its process"
    try:
        os.setsid()
        passed = len(stdio)
        listen_env = {}
        if passed > 3:
            # Our descriptors move above the numbers that `stdio` will take, or dup2 could overwrite one of them.
            gate, *moved = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, passed) for fd in (gate, *stdio, *cgroups))
            stdio, cgroups = moved[:passed], moved[passed:]
            listen_env = {"LISTEN_FDS": str(passed - 3), "LISTEN_PID": str(os.getpid())}
        for target, fd in enumerate(stdio):
            os.dup2(fd, target)
        if launch.get("terminal"):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        # We close the keeper's sockets before we enter the cgroup, since a frozen one would keep them open.
        kept = sorted([passed - 1, gate, *cgroups])
        for low, high in itertools.pairwise(kept):
            os.closerange(low + 1, high)
        linux.close_from(kept[-1] + 1)
        _shed_inheritance(reset)
        if not os.read(gate, 1):
            os._exit(CANNOT_RUN)  # The keeper died before it had recorded us.
        step = "enter its cgroup"
        for fd in cgroups:
            os.write(fd, b"0")
        step = "set up its process"
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, _EVERY_CPU)  # The kernel narrows this to the cpuset.
        step = f"set niceness {launch['nice']}"
        _set_nice(launch["nice"], is_chosen=not launch.get("nice_is_inherited"))
        limits = rlimits.make_room(launch)
        step = f"become user {launch['uid']}"
        account = launch.get("account") or look_up(launch["uid"])
        _become_user(launch, account)
        env = {"PATH": DEFAULT_PATH, **account, **launch["env"], **listen_env}
        os.umask(launch["umask"])
        cwd = launch["cwd"] or (env["HOME"] if os.path.isdir(env["HOME"]) else "/")
        step = f"enter the directory {cwd}"
        os.chdir(cwd)
        in_step = launch.get("in_step", ())
        if "PWD" in in_step and not _is_here(env["PWD"]):
            env["OLDPWD"], env["PWD"] = env["PWD"], cwd
        for target, name in ((1, "output"), (2, "error")):
            if path := launch[name]:
                step = f"open {path} for its {name}"
                _redirect(path, target, share=name == "error" and path in (launch["output"], "/dev/stdout"))
        step = "set its resource limits"
        rlimits.apply(limits)
        step = "pass on its arguments"
        _execute(launch["argv"], env, names_itself="_" in in_step)
    except rlimits.CannotRaise as error:
        failure = _Failure(str(error))
    except _Failure as error:
        failure = error
    except BaseException as error:
        failure = _Failure(f"cannot {step}: {getattr(error, 'strerror', None) or error}")
    try:
        os.write(gate, json.dumps({"message": failure.message[:1000], "code": failure.code}).encode())
    finally:
        os._exit(failure.code)


def _shed_inheritance(reset: set[int]) -> None:
    _signal.set_wakeup_fd(-1)
    for signum in reset:
        _signal.signal(signum, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    with contextlib.suppress(OSError):  # Only root may lower the score.
        fd = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(fd, b"0")


def _set_nice(nice: int, *, is_chosen: bool) -> None:
    try:
        os.setpriority(os.PRIO_PROCESS, 0, nice)
    except PermissionError:
        if nice and is_chosen:  # Otherwise nothing was asked for, and a niced daemon without root can do no better.
            raise


def look_up(uid: int) -> dict[str, str]:
    """The variables that describe the account."""
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        if uid != os.geteuid():
            raise _Failure(f"cannot become user {uid}: there is no such account") from None
        return {"HOME": "/"}
    return {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}


def own_groups() -> dict[str, Any]:
    """The fields of a launch that give a child the groups of our own account, and spare it the look-up."""
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.geteuid())
        return {"gid": user.pw_gid, "groups": os.getgrouplist(user.pw_name, user.pw_gid)}
    return {}


def _become_user(launch: dict[str, Any], account: dict[str, str]) -> None:
    uid, gid, groups = launch["uid"], launch.get("gid"), launch.get("groups")
    if os.geteuid() != 0 and uid == os.geteuid():
        return
    if gid is None and "USER" in account:
        gid = pwd.getpwuid(uid).pw_gid
        groups = os.getgrouplist(account["USER"], gid)
    try:
        if gid is not None:
            os.setgroups(groups or [])
            os.setgid(gid)
    except OSError:
        if uid != 0:  # The root of a user namespace may be denied this, and gains nothing by keeping its groups.
            raise
    if uid != 0:
        os.setuid(uid)


def _is_here(path: str) -> bool:
    try:
        return path.startswith("/") and os.path.samefile(path, ".")
    except OSError:
        return False


def _redirect(path: str, target: int, *, share: bool) -> None:
    if share:
        os.dup2(1, target)
        return
    # Appending keeps two names for one file from overwriting each other.
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_NOCTTY
    os.dup2(os.open(path, flags, 0o666), target)


def _execute(argv: list[str], env: dict[str, str], *, names_itself: bool) -> NoReturn:
    name = argv[0]
    paths = [name] if "/" in name else [f"{folder or '.'}/{name}" for folder in env["PATH"].split(":")]
    failure = _Failure(f"cannot run {name}: not found" + ("" if "/" in name else " in PATH"), NOT_FOUND)
    for path in paths:
        if "/" in name or os.access(path, os.F_OK):
            if names_itself:
                env["_"] = path
            try:
                os.execve(path, argv, env)
            except OSError as error:
                if os.path.exists(path) or error.errno != errno.ENOENT:
                    failure = _Failure(f"cannot run {path}: {_explain(path, error)}")
                if error.errno != errno.EACCES:
                    break
    raise failure


def _explain(path: str, error: OSError) -> str:
    if os.path.isdir(path):
        return "it is a directory"
    if error.errno == errno.EACCES and os.path.isfile(path) and not os.access(path, os.X_OK):
        return "it is not executable; use chmod +x"
    line = b""
    if error.errno in (errno.ENOENT, errno.ENOEXEC):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            line = file.readline(256)
    if line.startswith(b"#!") and line.endswith(b"\r\n"):
        return "its #! line ends in CRLF; convert the file with dos2unix"
    if line.startswith(b"\xef\xbb\xbf#!"):
        return "a byte order mark comes before its #! line; save it as UTF-8 without one"
    if error.errno == errno.ENOENT:
        interpreter = os.fsdecode(line[2:].strip()) if line.startswith(b"#!") else "(the dynamic loader)"
        return f"its interpreter {interpreter} does not exist"
    if error.errno == errno.ENOEXEC:
        return "it is neither a program for this machine nor a script; start it with a line such as #!/bin/sh"
    return error.strerror or str(error)
