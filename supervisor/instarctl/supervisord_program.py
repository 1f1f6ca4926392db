"""One process of a [program:NAME] as the settings of a service, with a note for each way in which they differ."""

import contextlib
import functools
import os
import pwd
import re
import shlex
from dataclasses import dataclass
from typing import Any

from instar._units import MAX_SECONDS, parse_signal
from instarctl.supervisord_file import Section

_DEFAULT_FILES = 1024  # The soft limit of a service, and supervisord's default minfds.
_OWN_STREAMS = {
    "stdout": ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "/proc/1/fd/1"),
    "stderr": ("/dev/stderr", "/dev/fd/2", "/proc/self/fd/2", "/proc/1/fd/2"),
}


@dataclass
class Inherited:
    """What [supervisord] gives every program."""

    env: dict[str, str]
    user: str | None
    directory: str | None
    umask: str | None
    rlimits: dict[str, str]


def inherited_from(main: Section, notes: list[str]) -> Inherited:
    directory = os.path.expanduser(main.get("directory")) or None
    umask = main.umask()
    nodaemon = main.flag("nodaemon", False)
    for key, value in (("directory", directory), ("umask", umask)):
        if value and nodaemon:
            notes.append(main.note(key, "supervisord ignores it under nodaemon, so no service gets it"))
        elif value:
            notes.append(main.note(key, "services get it, though supervisord ignores it if it is started with -n"))
    if nodaemon:
        directory = umask = None
    elif directory:
        directory = _absolute(directory, None, main, notes)
    return Inherited(main.environment(), main.get("user") or None, directory, umask, _rlimits(main, notes))


def _rlimits(main: Section, notes: list[str]) -> dict[str, str]:
    """minfds and minprocs only ever raise a soft limit."""
    rlimits = {}
    files = main.number("minfds", _DEFAULT_FILES)
    processes = main.number("minprocs", 0)
    if files > _DEFAULT_FILES:
        rlimits["nofile"] = f"{min(files, 2**31)}:"
    default_processes = 0
    with contextlib.suppress(OSError), open("/proc/sys/kernel/threads-max") as file:
        default_processes = int(file.read()) // 2
    if processes > default_processes:
        rlimits["nproc"] = f"{min(processes, 2**31)}:"
    elif processes > 0:
        notes.append(main.note("minprocs", "not needed, as a service's default limit is higher on this machine"))
    return rlimits


def _absolute(path: str, base: str | None, section: Section, notes: list[str]) -> str:
    if os.path.isabs(path):
        return path
    if base is None:
        base = os.getcwd()
        notes.append(f"[{section.name}] has a path relative to where supervisord starts; that is taken to be {base}")
    return os.path.normpath(os.path.join(base, path))


def settings_of(section: Section, inherited: Inherited, number: int, count: int, notes: list[str]) -> dict[str, Any]:
    # Only some keys can expand the process's number and its own environment.
    process = section.knowing({}, process_num=number, numprocs=count)
    env = process.environment()
    process = process.knowing(env)
    command = _command(process, notes)
    own = {
        "SUPERVISOR_ENABLED": "1",
        "SUPERVISOR_GROUP_NAME": section.known["group_name"],
        "SUPERVISOR_PROCESS_NAME": process.get("process_name", str(section.known["program_name"])),
    }
    env = inherited.env | env
    redirects = section.flag("redirect_stderr", False)
    settings = {
        "command": command,
        "cwd": _directory(process, command[0], inherited, notes),
        "user": _user(section, inherited, env, notes),
        "env": own | env,
        "umask": section.umask() or inherited.umask,
        "rlimits": inherited.rlimits or None,
        "autostart": None if section.flag("autostart", True) else False,
        **_restarting(section, notes),
        **_stopping(section, notes),
        "redirect_stderr": redirects or None,
        **_logging(process, ("stdout",) if redirects else ("stdout", "stderr"), notes),
    }
    return {key: value for key, value in settings.items() if value is not None}


_split = functools.lru_cache(maxsize=1)(shlex.split)  # The processes of a program mostly share the text.


def _command(section: Section, notes: list[str]) -> list[str]:
    try:
        command = _split(section.get("command"))
    except ValueError as error:
        raise section.error("command", str(error).lower()) from None
    if not command or not command[0]:
        raise section.error("command", "it is missing")
    # A server must be written to take a passed socket, which an option such as --bind says nothing about.
    program = os.path.basename(command[0])
    if re.fullmatch(r"python[0-9.]*", program) and len(command) > 1:
        program = command[2] if command[1] == "-m" and len(command) > 2 else os.path.basename(command[1])
    if program == "gunicorn":
        advice = 'gunicorn binds its own port, so a deploy has a gap; give it that address with listen = ["HOST:PORT"]'
        notes.append(f"[{section.name}] {advice}")
    return command


def _directory(section: Section, program: str, inherited: Inherited, notes: list[str]) -> str | None:
    directory = section.get("directory") or inherited.directory
    if not directory and "/" in program and not os.path.isabs(program):
        directory = "."
    if not directory:
        return None
    directory = _absolute(directory, inherited.directory, section, notes)
    if not os.path.isdir(directory):
        notes.append(section.note("directory", f"instard refuses the config until {directory} exists"))
    return directory


def _user(section: Section, inherited: Inherited, env: dict[str, str], notes: list[str]) -> str | None:
    user = section.get("user") or inherited.user
    if user is None:
        return None
    try:
        if user.isdecimal():
            pwd.getpwuid(int(user))
        else:
            pwd.getpwnam(user)
    except (KeyError, ValueError, OverflowError):
        notes.append(section.note("user", f"instard refuses the config until there is a user {user}"))
    if unset := [name for name in ("HOME", "USER", "LOGNAME") if name not in env]:
        notes.append(section.note("user", f"it gets the {', '.join(unset)} of {user}; supervisord passes on its own"))
    return user


def _seconds(section: Section, key: str, default: int) -> int:
    return min(max(section.number(key, default), 0), MAX_SECONDS)


def _restarting(section: Section, notes: list[str]) -> dict[str, Any]:
    settle = _seconds(section, "startsecs", 1)
    retries = min(max(section.number("startretries", 3), 0), 2**31)
    try:
        expected = {int(code) for code in section.get("exitcodes", "0").split(",") if code}
    except ValueError:
        raise section.error("exitcodes", "expected numbers, such as 0,2") from None
    if section.get("autorestart", "unexpected").lower() == "unexpected":
        restart = "on-failure" if expected else "always"
    else:
        restart = "always" if section.flag("autorestart", True) else "never"
    if restart == "on-failure" and expected != {0}:
        notes.append(
            section.note(
                "exitcodes", "only 0 is a success, so every other status leads to a restart, or fails a deploy"
            )
        )
    if settle and retries and restart != "always":
        how = "an exit" if restart == "never" else "an exit with status 0"
        notes.append(section.note("startsecs", f"{how} within {settle}s is final; supervisord starts it again"))
    if restart == "never":
        return {"restart": restart, "settle": None if settle == 1 else f"{settle}s"}
    if settle and not retries:
        # max_restarts = 0 would also leave it down when it fails after a good start.
        notes.append(section.note("startretries", "a failed start is tried once more"))
    return {
        "restart": None if restart == "always" else restart,
        "settle": None if settle == 1 else f"{settle}s",
        "restart_window": f"{settle}s",
        "max_restarts": max(retries, 1) if settle else None,  # With startsecs=0 every start is a good one.
        "backoff": "1s",
    }


def _stopping(section: Section, notes: list[str]) -> dict[str, Any]:
    signal = section.get("stopsignal", "TERM").upper()
    with contextlib.suppress(ValueError):
        signal = str(int(signal))
    if signal == "0":
        signal = "CONT"
        notes.append(section.note("stopsignal", "a stop always sends a signal, so it is CONT"))
    try:
        parse_signal(signal)
    except ValueError as error:
        raise section.error("stopsignal", str(error)) from None
    as_group = section.flag("stopasgroup", False)
    grace = _seconds(section, "stopwaitsecs", 10)
    if as_group:
        notes.append(section.note("stopasgroup", "the signal also reaches children that left the process group"))
    return {
        "stop_signal": None if signal == "TERM" else signal,
        "stop_children": None if as_group else False,
        "grace": None if grace == 10 else f"{grace}s",
    }


def _logging(section: Section, streams: tuple[str, ...], notes: list[str]) -> dict[str, Any]:
    """`log_size` is in bytes, and for one process."""
    forwarded: dict[str, str] = {}
    size = 0
    for stream in streams:
        key = f"{stream}_logfile"
        path = section.get_twice_expanded(key, "AUTO")
        if path.lower() == "syslog" or section.flag(f"{stream}_syslog", False):
            forwarded[stream] = "journal"
        if any(path in paths for paths in _OWN_STREAMS.values()):
            if stream in forwarded:
                notes.append(section.note(f"{stream}_syslog", "a log is forwarded to one place, here instard's output"))
            if path not in _OWN_STREAMS[stream]:
                notes.append(section.note(key, f"it goes to instard's {stream}; redirect_stderr joins the streams"))
            forwarded[stream] = "inherit"
        elif path.lower() in ("none", "off", "/dev/null"):
            notes.append(section.note(key, "instar keeps this output all the same"))
        elif path.lower() != "syslog":
            if path.lower() != "auto":
                notes.append(section.note(key, "read it with `instar logs`"))
            each = section.size(f"{key}_maxbytes", "50MB")
            if each <= 0:
                notes.append(section.note(f"{key}_maxbytes", "a log always has a cap; log_size sets it"))
                each = 50 << 20
            size += each * (max(section.number(f"{key}_backups", 10), 0) + 1)
    if "inherit" in forwarded.values():
        mode = "inherit"
    elif forwarded:
        mode = "journal"
    else:
        mode = None
    for stream in streams:
        if mode and forwarded.get(stream) != mode:
            notes.append(section.note(f"{stream}_logfile", f'log = "{mode}" forwards both streams, so this one too'))
    return {"log": mode, "log_size": size or None}
