"""The names of output files, such as slurm-%A_%3a.out."""

import os
import re

from instarslurm.failure import Failure
from instarslurm.hosts import NODE
from instarslurm.options import Given

NO_INDEX = "4294967294"  # What %a is outside an array.
_NUMBERS = "AaJjnst"


def fill(pattern: str, known: dict[str, str], later: dict[str, str] | None = None) -> str:
    """With `later`, the result is a pattern for the daemon, which has a name for each of those letters."""
    known = {"N": NODE, "n": "0", "%": "%", **known}

    def literal(text: str) -> str:
        return text if later is None else text.replace("%", "%%")

    def replacement(match: re.Match[str]) -> str:
        width, letter = min(int(match[1] or 0), 10), match[2]
        if later and letter in later:
            return f"%{{{later[letter]}:{width}}}" if width else f"%{{{later[letter]}}}"
        if letter not in known:
            return literal(match[0])
        number, dot, step = known[letter].partition(".")
        return literal(number.zfill(width) + dot + step if letter in _NUMBERS and number.isdigit() else known[letter])

    if "\\" in pattern:  # A backslash turns the symbols off.
        return literal(pattern.replace("\\", ""))
    return re.sub(r"(?s)%([0-9]{0,9})(.?)", replacement, pattern)


def for_batch(pattern: str, name: str, user: str, *, is_array: bool) -> str:
    known = {"a": NO_INDEX, "s": "batch", "t": "0", "u": user, "x": name}
    later = {"j": "number", "J": "number", "A": "array"} | ({"a": "index"} if is_array else {})
    return os.devnull if pattern.lower() == "none" else fill(pattern, known, later)


def appends(given: Given) -> bool:
    mode = given.get("open-mode", "truncate").lower()
    if not mode or not ("append".startswith(mode) or "truncate".startswith(mode)):
        raise Failure(f"--open-mode takes append or truncate, not {mode!r}")
    return mode.startswith("a")


def require_no_shell_word(pattern: str, cwd: str) -> None:
    """Or we would make a folder called ~ or $HOME."""
    folder = os.path.dirname(pattern)
    if (folder.startswith("~") or "$" in folder) and not os.path.isdir(os.path.join(cwd, folder)):
        raise Failure(f"no shell reads the name {pattern}, so ~ and $ mean nothing there; write the path out")
