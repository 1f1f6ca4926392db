"""import supervisord. Each key and each default behaviour of supervisord is carried over, or named in a note."""

from __future__ import annotations

import re
import unicodedata
from typing import Any

from instar._units import MAX_INSTANCES
from instarctl.output import Failure
from instarctl.supervisord_file import Section, read
from instarctl.supervisord_program import Inherited, inherited_from, settings_of

_CARRIED = {
    "command",
    "directory",
    "user",
    "environment",
    "umask",
    "numprocs",
    "numprocs_start",
    "process_name",
    "autostart",
    "autorestart",
    "startsecs",
    "startretries",
    "exitcodes",
    "stopsignal",
    "stopwaitsecs",
    "stopasgroup",
    "redirect_stderr",
    "stdout_logfile",
    "stderr_logfile",
    "stdout_syslog",
    "stderr_syslog",
    "stdout_logfile_maxbytes",
    "stdout_logfile_backups",
    "stderr_logfile_maxbytes",
    "stderr_logfile_backups",
}
_CARRIED_FROM_MAIN = {"environment", "user", "directory", "umask", "minfds", "minprocs", "nodaemon"}
_MAX_PROCESSES = 4096
_PROCESS_NAME = "SUPERVISOR_PROCESS_NAME"
_WHY_NOT_KEY = {
    "priority": 'services start and stop together; where one needs another, add after = ["NAME"]',
    "killasgroup": "SIGKILL always reaches every process of a service",
    "serverurl": "there is no XML-RPC server, and no SUPERVISOR_SERVER_URL",
    "strip_ansi": "output is kept as it was written",
    **dict.fromkeys(("childlogdir", "nocleanup"), "logs are kept in instard's state folder; use `instar logs`"),
    **dict.fromkeys(
        ("stdout_capture_maxbytes", "stderr_capture_maxbytes", "stdout_events_enabled", "stderr_events_enabled"),
        "output makes no events; follow it with `instar logs -f`",
    ),
    **dict.fromkeys(
        ("logfile", "logfile_maxbytes", "logfile_backups", "loglevel", "pidfile", "identifier", "silent"),
        "it concerns supervisord itself, and no program",
    ),
}
_WHY_NOT_SECTION = {
    "eventlistener": "write a plugin, or follow `instar events`",
    "fcgi-program": "it expects its socket on stdin, and instar passes sockets as LISTEN_FDS",
    "group": "there are no groups; name its services together, as in `instar restart a b`",
    "inet_http_server": "instar has no network listener for control, and sets no SUPERVISOR_SERVER_URL; use ssh",
    "unix_http_server": "instard has its own socket, which [access] opens to users, and sets no SUPERVISOR_SERVER_URL",
    "rpcinterface": "there is no XML-RPC; a plugin can add methods",
    "supervisorctl": "the `instar` command needs no settings",
    "ctlplugin": "the `instar` command has no plugins",
}
# How instar and supervisord differ, whatever the file says.
_ALWAYS = (
    "what supervisord itself inherited: its variables (PATH too), directory, umask and limits; set what is needed here",
    "stdin: it is /dev/null, not a pipe that stays open, so a program that reads it sees its end at once",
    "child processes: those that outlive their program are killed, as if with killasgroup; supervisord leaves them",
    "the order of starts and stops: services start and stop together, unless after = [...] orders them",
)
_RETRIES = "the pauses between failed starts: they double from 1s; a crash after a good start counts as the first"


def convert(path: str) -> tuple[dict[str, dict[str, Any]], list[str]]:
    sections, notes = read(path)
    main = sections.pop("supervisord", Section("supervisord", path))
    inherited = inherited_from(main, notes)
    _note_other_keys(main, _CARRIED_FROM_MAIN, notes)
    programs: list[tuple[str, Section]] = []
    groups: dict[str, list[str]] = {}
    for title, section in sections.items():
        kind, colon, name = (text.strip() for text in title.partition(":"))
        if kind == "program" and colon:
            programs.append((name, section))
            continue
        notes.append(f"[{title}]: {_WHY_NOT_SECTION.get(kind, 'supervisord has no such section')}")
        if kind == "group":
            for program in section.knowing(inherited.env).get("programs").split(","):
                groups.setdefault(program.strip(), []).append(name)
    services: dict[str, dict[str, Any]] = {}
    processes = 0
    for program, section in programs:
        for group in groups.get(program, [program]):  # supervisord runs it once for each group that names it.
            member = section.knowing(inherited.env, program_name=program, group_name=group)
            count = max(member.number("numprocs", 1), 0)
            processes += max(count, 1)
            if count > MAX_INSTANCES or processes > _MAX_PROCESSES:
                limits = f"a program has at most {MAX_INSTANCES} processes, and a file at most {_MAX_PROCESSES}"
                raise section.error("numprocs", limits)
            for name, settings in _services(member, inherited, program, count, notes).items():
                services[_free_name(name, services, notes)] = settings
        _note_other_keys(section, _CARRIED, notes)
    if not services:
        raise Failure("\n".join([f"{path} has no [program:NAME] section", *notes]))
    if any("max_restarts" in settings for settings in services.values()):
        notes.append(_RETRIES)
    return services, list(dict.fromkeys([*notes, *_ALWAYS]))


def _note_other_keys(section: Section, carried: set[str], notes: list[str]) -> None:
    for key in sorted(section.values.keys() - carried):
        notes.append(section.note(key, _WHY_NOT_KEY.get(key, "supervisord has no such setting here")))


def _free_name(wanted: str, taken: dict[str, Any], notes: list[str]) -> str:
    base = re.sub("[^A-Za-z0-9_-]", "-", unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode())
    base = (base if base[:1].isalpha() else f"s{base}")[:58]
    name = base
    number = 1
    while name in taken:
        number += 1
        name = f"{base}-{number}"
    if name != wanted:
        notes.append(f"the name {wanted}: it is now {name}")
    return name


def _services(
    section: Section, inherited: Inherited, name: str, count: int, notes: list[str]
) -> dict[str, dict[str, Any]]:
    first = section.number("numprocs_start", 0)
    each = {n: settings_of(section, inherited, n, count, notes) for n in range(first, first + max(count, 1))}
    if count == 1:
        return {name: _with_log_size(each[first], 1)}
    common = _without_process_name(each[first])
    written = (section.values.get(key, ("", ""))[0] for key in ("command", "environment"))
    uses_name = count > 1 and (_PROCESS_NAME in inherited.env or any(_PROCESS_NAME in text for text in written))
    if uses_name or any(_without_process_name(settings) != common for settings in each.values()):
        notes.append(section.note("numprocs", "its processes differ by process_num, so each is a service of its own"))
        return {f"{name}-{number}": _with_log_size(settings, 1) for number, settings in each.items()}
    instead = "instances get no SUPERVISOR_PROCESS_NAME; INSTAR_SERVICE_INDEX tells them apart, and counts from 0"
    notes.append(section.note("process_name", instead))
    return {name: _with_log_size(common, count) | {"instances": count}}


def _without_process_name(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"env": {key: value for key, value in settings["env"].items() if key != _PROCESS_NAME}}


def _with_log_size(settings: dict[str, Any], instances: int) -> dict[str, Any]:
    """The instances of a service share one log."""
    if "log_size" not in settings:
        return settings
    mebibytes = (settings["log_size"] * instances + (1 << 20) - 1) >> 20
    return settings | {"log_size": f"{min(max(mebibytes, 1), 1 << 30)}M"}
