"""The commands of hooks and of the wrapper."""

import os
import shutil

from instard.keeper.child import DEFAULT_PATH
from instard.trust import require_trusted


def require_words(command: object) -> list[str]:
    if not isinstance(command, list) or not command or not all(isinstance(w, str) and "\0" not in w for w in command):
        raise ValueError('expected a list of words, such as ["./check", "--fast"]; no shell is involved')
    if not command[0]:
        raise ValueError("the program's name is empty")
    return command


def resolve_command(command: object, folder: str) -> list[str]:
    """Makes the program's path absolute, and each argument that starts with ./ or ../. Raises ValueError."""
    command = require_words(command)
    words = [
        os.path.abspath(os.path.join(folder, word)) if word.startswith(("./", "../")) else word for word in command
    ]
    program = os.path.join(folder, words[0]) if "/" in words[0] else words[0]
    if (found := shutil.which(program, path=DEFAULT_PATH)) is None:
        problem = "is not executable; use chmod +x" if os.path.isfile(os.path.join("/", program)) else "was not found"
        raise ValueError(f"{program} {problem}")
    require_trusted(found)
    script = next((word for word in words[1:] if not word.startswith("-")), "")  # As in python3 -u ./hook.py
    if os.path.isabs(script) and os.path.isfile(script):
        require_trusted(script)
    return [found, *words[1:]]
