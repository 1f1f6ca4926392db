"""What a forked child does before it becomes the job.

Everything that a user can make slow or hostile happens here, with that user's rights and off the
keeper's loop: looking the user up, entering the directory, opening the output, finding the program.

Each page that Python touches here is copied, which is most of a launch's cost, and so is each page that an import has
left in the zygote. So this imports little, and the keeper works out beforehand what it can.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import fcntl
import marshal
import os
import pwd
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

CANNOT_RUN, NOT_FOUND = 126, 127
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LAUNCH_BYTES = 1 << 14  # Most launches take one read.


class _Failure(Exception):
    def __init__(self, message: str, code: int = CANNOT_RUN) -> None:
        self.message, self.code = message, code


def prepare() -> None:
    """In the zygote, for every child."""
    try:  # Only root may lower the score.
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"0")
    except OSError:
        pass
    try:  # The kernel narrows this to each child's cpuset.
        os.sched_setaffinity(0, range(max(os.cpu_count() or 1, os.sysconf("SC_NPROCESSORS_CONF"))))
    except OSError:
        pass


def become(gate: int, launch_file: int, cgroups: list[int], stdio: list[int]) -> NoReturn:
    """Exec the job, or write why not to `gate`. All our descriptors from 3 on close on exec.

    `stdio` becomes its descriptors from 0 on; any beyond the third are LISTEN_FDS.
    """
    step, detail = "set up", "its process"
    try:
        os.setsid()
        data = os.pread(launch_file, _LAUNCH_BYTES, 0)
        if len(data) == _LAUNCH_BYTES:
            data = os.pread(launch_file, os.fstat(launch_file).st_size, 0)
        program, user, (nice, nice_is_chosen, rlimits), place, take_terminal = marshal.loads(data)
        argv, env, names_itself = program
        uid, gid, groups, account = user
        umask, cwd, follows_pwd, outputs, truncation, makes_folders = place
        passed = len(stdio)
        if passed > 3:
            # Our descriptors move above the numbers that `stdio` will take, or dup2 could overwrite one of them.
            gate, *moved = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, passed) for fd in (gate, *stdio, *cgroups))
            stdio, cgroups = moved[:passed], moved[passed:]
            env.update(LISTEN_FDS=str(passed - 3), LISTEN_PID=str(os.getpid()))
        for target, fd in enumerate(stdio):
            os.dup2(fd, target)
        if take_terminal:
            fcntl.ioctl(0, take_terminal, 0)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        if not os.read(gate, 1):
            os._exit(CANNOT_RUN)  # The keeper died before it had recorded us.
        step, detail = "enter", "its cgroup"
        for fd in cgroups:
            os.write(fd, b"0")
        _set_nice(nice, is_chosen=nice_is_chosen)
        limits = _make_room(rlimits)
        step, detail = "become user", uid
        if not account:
            account = look_up(uid)
            env = {**account, **env}
        _become_user(uid, gid, groups, account)
        os.umask(umask)
        cwd = cwd or (env["HOME"] if os.path.isdir(env["HOME"]) else "/")
        step, detail = "enter the directory", cwd
        os.chdir(cwd)
        if follows_pwd and not _is_here(env["PWD"]):
            env["OLDPWD"], env["PWD"] = env["PWD"], cwd
        for target, path, name in outputs:
            step, detail = "open", f"{path} for its {name}"
            if makes_folders and path and not os.path.exists(os.path.dirname(path) or "."):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            _redirect(path, target, truncation)
        # This is last, since a small limit on files or memory would fail the other steps.
        step, detail = "set", "its resource limits"
        for number, pair in limits:
            resource.setrlimit(number, pair)
        step, detail = "pass on", "its arguments"
        _execute(argv, env, names_itself=names_itself)
    except _Failure as error:
        failure = error
    except BaseException as error:
        failure = _Failure(f"cannot {step} {detail}: {getattr(error, 'strerror', None) or error}")
    try:
        os.write(gate, bytes([failure.code]) + failure.message[:1000].encode(errors="surrogateescape"))
    finally:
        os._exit(failure.code)


def _set_nice(nice: int, *, is_chosen: bool) -> None:
    try:
        os.setpriority(os.PRIO_PROCESS, 0, nice)
    except PermissionError as error:
        if nice and is_chosen:  # Otherwise nothing was asked for, and a niced daemon without root can do no better.
            raise _Failure(f"cannot set niceness {nice}: {error.strerror}") from None


def _make_room(changes: list[tuple[Any, ...]]) -> list[tuple[int, tuple[int, int]]]:
    """Raise the hard limits while we may be root. `rlimits.changes` makes the list. Returns what is to be set."""
    limits = []
    for number, name, pair, present, fallback in changes:
        try:
            if present:
                resource.setrlimit(number, (present[0], pair[1]))
            limits.append((number, pair))
        except (ValueError, OSError):
            if fallback is None:
                raise _Failure(f"cannot raise its {name} limit above the keeper's own, {present[1]}") from None
            limits.append((number, fallback))
    return limits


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
    try:
        user = pwd.getpwuid(os.geteuid())
    except KeyError:
        return {}
    return {"gid": user.pw_gid, "groups": os.getgrouplist(user.pw_name, user.pw_gid)}


def _become_user(uid: int, gid: int | None, groups: list[int] | None, account: dict[str, str]) -> None:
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


def _redirect(path: str | None, target: int, truncation: int) -> None:
    """With no path, it goes where stdout does."""
    if path is None:
        os.dup2(1, target)
        return
    # Appending keeps two names for one file from overwriting each other.
    flags = os.O_WRONLY | os.O_CREAT | truncation | os.O_APPEND | os.O_NOCTTY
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
        try:
            with open(path, "rb") as file:
                line = file.readline(256)
        except OSError:
            pass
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
