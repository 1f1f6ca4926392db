"""import procfile. Each process type becomes a service."""

import os
import re
from typing import Any

from instarctl.output import Failure
from instarctl.procfile_command import words_of
from instarctl.procfile_file import ProcessType, error_at, folder_of, read, read_env

MAX_PORT = 65535
_DEFAULT_PORT = 5000
_PORT_STEP = 100  # Between process types, as under foreman.
_ONE_OFF = ("console", "rake", "shell")
_ALWAYS = "services get neither your shell's PATH and variables nor your user; set env and user where they need them"


def convert(path: str, port: int | None = None) -> tuple[dict[str, dict[str, Any]], list[str]]:
    types = sorted(read(path), key=lambda each: each.name != "web")  # The first has the port itself.
    folder = folder_of(path)
    env_file = os.path.join(folder, ".env")
    has_env_file = os.path.isfile(env_file)  # A folder of that name is a virtualenv.
    env = read_env(env_file) if has_env_file else {}
    port = port or _port_in(env, env_file)
    has_release = any(each.name == "release" for each in types)
    services: dict[str, dict[str, Any]] = {}
    notes: list[str] = []
    for place, each in enumerate(types):
        settings: dict[str, Any] = {"command": _command(path, each, env), "cwd": folder}
        if has_env_file:
            settings["env_files"] = [env_file]
        if own := _variables(each, port + place * _PORT_STEP):
            settings["env"] = own
        if has_release and each.name != "release":
            settings["after"] = ["release"]
        services[each.name] = settings | _role(each.name, port, notes)
        if re.search(r"\b(celery|rq|rqworker)\b", each.command):
            notes.append(f"{each.name}: for it to finish its tasks, set stop_children = false and a long grace")
    if has_env_file and os.path.islink(folder) and not os.path.islink(env_file):
        notes.append(f"{env_file} is in a release, but only a reconfigure reads it; move it out, and change env_files")
    if not has_env_file and os.path.islink(env_file) and not os.path.exists(env_file):
        notes.append(f"{env_file} is a link that leads nowhere, so it is not in env_files")
    return services, [*notes, _ALWAYS]


def _port_in(env: dict[str, str], env_file: str) -> int:
    text = env.get("PORT") or str(_DEFAULT_PORT)
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) <= MAX_PORT:
        raise Failure(f"{env_file}: PORT is not a number from 1 to {MAX_PORT}; correct it, or give --port")
    return int(text)


def _command(path: str, process: ProcessType, env: dict[str, str]) -> list[str]:
    if process.name == "web" and "{port}" in process.command:
        problem = "behind the proxy, {port} would be replaced by the instance's port; write $PORT, or use another name"
        raise error_at(path, process.line, problem)
    try:
        return words_of(process.command, {*env, "PORT", "PS"})
    except ValueError as error:
        raise error_at(path, process.line, str(error)) from None


def _variables(process: ProcessType, port: int) -> dict[str, str]:
    """Those that foreman sets. Without a PORT of its own, a process could take web's from the .env."""
    variables = {}
    if process.name != "web" and port <= MAX_PORT:
        variables["PORT"] = str(port)
    if re.search(r"\$\{?PS\b", process.command):
        variables["PS"] = f"{process.name}.1"
    return variables


def _role(name: str, port: int, notes: list[str]) -> dict[str, Any]:
    if name == "web":
        notes.append(f"web: the proxy takes port {port} on every address; each instance must listen on its own $PORT")
        return {"listen": [f"0.0.0.0:{port}"], "proxy": "http"}
    if name == "release":
        notes.append("release: the others start once it has exited 0, and `instar restart --all` runs it first")
        return {"ready": "exit", "ready_timeout": "10m"}
    if name in _ONE_OFF:
        notes.append(
            f"{name}: it is a one-off, so it is not started; run one with `instar run --pty --as web -- COMMAND`"
        )
        return {"autostart": False}
    return {}
