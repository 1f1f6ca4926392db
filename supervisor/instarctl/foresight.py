"""What would fail a job when it starts, perhaps days from now. We look with the submitter's own rights."""

from __future__ import annotations

import binascii
import contextlib
import os
import re

from instar.text import from_wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "csh", "tcsh")
_HEAD_BYTES = 1 << 16
_DESCRIPTOR = re.compile(r"(?:^|=)(/(?:dev|proc/self)/fd/(?:[3-9]|[1-9][0-9]+))$")


def obstacles(request: dict[str, Any]) -> Iterator[str]:
    cwd = _native(request["cwd"])
    if not os.path.isdir(cwd):
        yield f"there is no directory {cwd}"
        return
    if not os.access(cwd, os.X_OK):
        yield f"you cannot enter the directory {cwd}"
        return
    for pattern in dict.fromkeys((request["output"], request["error"])):
        if pattern and (obstacle := _why_not_writable(cwd, _native(pattern))):
            yield obstacle
    if request.get("script") or "{" in request["command"][0]:  # A value of a sweep may name the program.
        return
    program = _native(request["command"][0])
    search_path = (request["baseEnv"] | request["env"]).get("PATH")
    if "/" in program and not os.path.isfile(os.path.join(cwd, program)):
        yield f"there is no program {program}"
    elif "/" in program and not os.access(os.path.join(cwd, program), os.X_OK):
        yield f"{program} is not executable; use chmod +x"
    elif "/" not in program and search_path is not None:
        folders = _native(search_path).split(":")
        if not any(os.access(os.path.join(cwd, folder, program), os.X_OK) for folder in folders):
            yield f"there is no program {program} in PATH"


def _why_not_writable(cwd: str, pattern: str) -> str | None:
    """The folder of a name with %j or %a in it is checked up to the first of those."""
    fixed = re.match(r"(?:%%|%(?![aj{])|[^%])*", pattern)
    assert fixed
    path = os.path.join(cwd, fixed[0].replace("%%", "%"))
    folder = os.path.dirname(path)
    rest = pattern[fixed.end() :]
    if not rest and os.path.isdir(path):
        return f"{pattern} is a directory"
    if not rest and os.path.exists(path):
        return None if os.access(path, os.W_OK) else f"you cannot write to {pattern}"
    if not os.path.isdir(folder):
        return f"there is no directory {folder} for {pattern}"
    if "/" in rest:
        return f"nothing makes the directory of {pattern}" if "%j" in os.path.dirname(rest) else None
    return None if os.access(folder, os.W_OK | os.X_OK) else f"you cannot make {pattern} in {folder}"


def lost_descriptors(request: dict[str, Any]) -> Iterator[str]:
    for word in (*request["command"], request.get("output"), request.get("error")):
        if match := _DESCRIPTOR.search(word or ""):
            yield f"{match[1]} is not open in the job; put <(...) and other redirections inside bash -c '...'"


def unused_values(request: dict[str, Any]) -> Iterator[str]:
    """The job may read its variables, so these are only warnings."""
    names, command = [axis["name"] for axis in request.get("sweep") or ()], " ".join(request["command"])
    if request.get("each") and not request.get("script") and not re.search(r"\{\}|INSTAR_ITEM", command):
        yield "the command has no {}, so it gets each item only as the variable INSTAR_ITEM"
    for found in dict.fromkeys(re.findall(r"(?<!\$)\{([\w./#]+)\}", command) if names or request.get("each") else ()):
        is_misspelt = found not in names and found.lower() in map(str.lower, names)
        if is_misspelt or found in (".", "/", "//", "/.", "#"):  # Those are GNU parallel's.
            yield f"{{{found}}} is no placeholder here, and stays as it is"


def directives(request: dict[str, Any]) -> Iterator[str]:
    """The script is the one that was copied, the program, or the file that is given to a shell."""
    command, head = request["command"], binascii.a2b_base64(request.get("script") or "")
    name = command[1] if os.path.basename(command[0]) in _SHELLS and command[1:] and not head else command[0]
    path = os.path.join(_native(request.get("cwd") or ""), _native(name))
    if not head and request.get("cwd") and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    if b"#SBATCH" in head and re.search(rb"(?:^|[\r\n])#SBATCH\b", head[:_HEAD_BYTES]):
        yield f"the #SBATCH lines of {name} have no effect here; `instar slurm sbatch` reads them"


def _native(text: str) -> str:
    return os.fsdecode(from_wire(text))
