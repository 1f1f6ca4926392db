"""import supervisord."""

from __future__ import annotations

import argparse
import itertools
import json
import re
import shlex
import sys
import unicodedata
from typing import Any

from instar._channel import Channel
from instar._units import MAX_INSTANCES, parse_signal
from instar.text import printable
from instarctl.output import Failure, complain, print_json
from instarctl.supervisord_file import Section, read

_CARRIED = {
    *("command", "directory", "user", "environment", "umask", "numprocs", "numprocs_start", "autostart"),
    *("autorestart", "startsecs", "stopsignal", "stopwaitsecs", "process_name", "exitcodes"),
    *("stopasgroup", "killasgroup", "stdout_logfile", "stderr_logfile", "stdout_syslog", "stderr_syslog"),
    *("stdout_logfile_maxbytes", "stdout_logfile_backups", "stderr_logfile_maxbytes", "stderr_logfile_backups"),
}
_MAX_PROCESSES = 4096
_INHERITED = ("/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2", "/proc/1/fd/1", "/proc/1/fd/2")
_WHY_NOT = {
    "priority": 'services start together; where one needs another, add after = ["NAME"]',
    "startretries": "instar backs off and keeps trying; max_restarts makes it give up",
    "redirect_stderr": "`instar logs` shows both streams in order",
    "eventlistener": "write a plugin, or follow `instar events`",
    "fcgi-program": "it expects its socket on stdin, and instar passes sockets as LISTEN_FDS",
    "group": "there are no groups; name its services together, as in `instar restart a b`",
    "inet_http_server": "instar has no network listener for control; use ssh",
}
_SUPERVISORDS_OWN = ("supervisord", "supervisorctl", "unix_http_server", "rpcinterface")


def import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("format", choices=["supervisord"])
    parser.add_argument("file", metavar="FILE")


def import_(channel: Channel, options: argparse.Namespace) -> None:
    services, notes = convert(options.file)
    if options.json:
        print_json({"services": services, "notes": notes})
        return
    lines = [f"# Not carried over: {printable(note)}" for note in notes]
    for name, settings in services.items():
        lines += ["", f"[services.{name}]", *(f"{key} = {_toml(value)}" for key, value in settings.items())]
    sys.stdout.buffer.write("\n".join(lines).lstrip("\n").encode() + b"\n")
    if notes and not sys.stdout.isatty():
        complain("\n  ".join(["not carried over:", *map(printable, notes)]))


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (
            f"{key if re.fullmatch('[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(v)}" for key, v in value.items()
        )
        return f"{{ {', '.join(pairs)} }}"
    text = json.dumps(value, ensure_ascii=False)
    if re.search("[\ud800-\udfff]", text):
        raise Failure("a path or an environment variable is not UTF-8, which TOML cannot hold")
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def convert(path: str) -> tuple[dict[str, dict[str, Any]], list[str]]:
    (sections, notes), processes = read(path), 0
    main, groups, services = sections.get("supervisord", Section("", "")), dict[str, str](), dict[str, dict[str, Any]]()
    for title, section in sections.items():
        kind, _, name = title.partition(":")
        if kind == "group":
            groups |= {program.strip(): name for program in section.get("programs").split(",")}
        if kind != "program" and kind not in _SUPERVISORDS_OWN:
            notes.append(f"[{title}]: {_WHY_NOT.get(kind, 'supervisord has no such section')}")
    for title, section in sections.items():
        kind, _, program = (part.strip() for part in title.partition(":"))
        if kind == "program":
            for name, settings in _program(section, main, program, groups.get(program, program), notes).items():
                services[_free_name(name, services, notes)] = settings
            if (processes := processes + max(section.number("numprocs", 1), 1)) > _MAX_PROCESSES:
                raise section.error("numprocs", f"a file has at most {_MAX_PROCESSES} processes")
            for key in sorted(section.values.keys() - _CARRIED):
                notes.append(f"[{title}] {key}: {_WHY_NOT.get(key, 'instar has no such setting')}")
    if not services:
        raise Failure("\n".join([f"{path} has no [program:NAME] section", *notes]))
    notes.append("what supervisord itself inherited: a service gets only the variables and directory set here")
    return services, list(dict.fromkeys(notes))


def _free_name(wanted: str, taken: dict[str, Any], notes: list[str]) -> str:
    base = re.sub("[^A-Za-z0-9_-]", "-", unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode())
    base = (base if base[:1].isalpha() else f"s{base}")[:58]
    name = next(
        each for each in itertools.chain([base], (f"{base}-{n}" for n in itertools.count(2))) if each not in taken
    )
    if name != wanted:
        notes.append(f"the name {wanted}: it is now {name}")
    return name


def _program(section: Section, main: Section, name: str, group: str, notes: list[str]) -> dict[str, dict[str, Any]]:
    count, first = section.number("numprocs", 1, MAX_INSTANCES), section.number("numprocs_start", 0)
    each = {
        number: _process(section, main, notes, program_name=name, group_name=group, process_num=number, numprocs=count)
        for number in range(first, first + max(count, 1))
    }
    if all(settings == each[first] for settings in each.values()):
        return {name: each[first] | ({"instances": max(count, 0)} if count != 1 else {})}
    notes.append(f"[{section.name}] numprocs: its processes differ by process_num, so each is a service of its own")
    return {f"{name}-{number}": settings for number, settings in each.items()}


def _process(section: Section, main: Section, notes: list[str], **known: Any) -> dict[str, Any]:
    env = main.environment()
    known |= {f"ENV_{name}": value for name, value in env.items()}
    env |= section.environment(**known)
    known |= {f"ENV_{name}": value for name, value in env.items()}
    try:
        command = shlex.split(section.get("command", **known))
    except ValueError as error:
        raise section.error("command", str(error).lower()) from None
    if not command:
        raise section.error("command", "it is missing")
    try:
        stop_signal = section.get("stopsignal", "TERM").upper()
        parse_signal(stop_signal)
    except ValueError as error:
        raise section.error("stopsignal", str(error)) from None
    if any(word.partition("=")[0] in ("-b", "--bind") for word in command):
        notes.append(f"[{section.name}] binds its own port, so a deploy has a gap; replace that option with listen")
    restart, settle = "on-failure", section.number("startsecs", 1)
    if section.get("autorestart", "unexpected").lower() != "unexpected":
        restart = "always" if section.flag("autorestart", True) else "never"
    if restart == "on-failure" and section.get("exitcodes", "0") != "0":
        notes.append(f"[{section.name}] exitcodes: only 0 is a success")
    umask = section.get("umask") or main.get("umask")
    if umask and not re.fullmatch("(0o?)?[0-7]{1,3}", umask):
        raise section.error("umask", "expected octal digits, such as 022")
    settings = {
        "command": command,
        "cwd": section.get("directory", **known) or main.get("directory") or None,
        "user": section.get("user") or main.get("user") or None,
        "env": env or None,
        "umask": f"{int(umask, 8):03o}" if umask else None,
        "autostart": None if section.flag("autostart", True) else False,
        "restart": None if restart == "always" else restart,
        "settle": None if settle == 1 else f"{max(settle, 0)}s",
        "stop_signal": None if stop_signal == "TERM" else stop_signal,
        "stop_children": None if section.flag("stopasgroup", False) else False,
        "grace": None if (grace := section.number("stopwaitsecs", 10)) == 10 else f"{max(grace, 0)}s",
        **_logging(section, notes, known),
    }
    return {key: value for key, value in settings.items() if value is not None}


def _logging(section: Section, notes: list[str], known: dict[str, Any]) -> dict[str, str | None]:
    mode, size = None, 0
    for stream in ("stdout", "stderr"):
        path = section.get(f"{stream}_logfile", "AUTO", **known)
        if path in _INHERITED:
            mode = "inherit"
        elif path == "syslog" or section.flag(f"{stream}_syslog", False):
            mode = mode or "journal"
        elif path.upper() not in ("AUTO", "NONE", "/DEV/NULL"):
            notes.append(f"[{section.name}] {stream}_logfile: read it with `instar logs`")
        if text := section.get(key := f"{stream}_logfile_maxbytes"):
            if not (match := re.fullmatch(r"([0-9]{1,12})\s*(|KB|MB|GB)", text.upper())):
                raise section.error(key, "expected a size, such as 50MB")
            backups = max(section.number(f"{stream}_logfile_backups", 10, 1000), 0)
            size += int(match[1]) * 1024 ** ("", "KB", "MB", "GB").index(match[2]) * (backups + 1)
    return {"log": mode, "log_size": f"{min(max(size >> 20, 1), 1 << 30)}M" if size else None}
