"""Arrays over values: `--sweep` and `--each`. A task's index picks one value on each axis, the last fastest."""

import math
import os
import re
from collections.abc import Iterable

import msgspec

from instar.messages import Axis, Job
from instard.errors import refusal
from instard.model.arrays import MAX_TASKS

Axes = list[tuple[str, list[str]]]  # The name of a variable, and its values.
ITEM = "INSTAR_ITEM"
_MAX_VALUES = 4096
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w*)\}")  # ${lr} is a shell's, which finds the variable.
_PLAIN = re.compile(r"[\w.,:/@%+=-]+")  # No shell gives these characters a meaning inside a word.
_SHELLS = ("sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh")


def axes_of(sweep: list[Axis], each: list[str] | None) -> Axes:
    axes = [] if each is None else [(ITEM, each)]
    for name, values in map(msgspec.structs.astuple, sweep):
        if name in dict(axes):
            raise refusal("InvalidRequest", f"{name} is swept twice; put its values together, as in {name}=1,2")
        axes.append((name, values))
        if not re.fullmatch(r"(?!INSTAR_)[A-Za-z_][A-Za-z0-9_]*", name):
            rule = "letters, digits and _, and starts with neither a digit nor INSTAR_"
            raise refusal("InvalidRequest", f"{name!r} cannot be swept: the name of a variable has {rule}")
    for name, values in axes:
        what = "--each" if name == ITEM else f"--sweep {name}"
        if not values:
            raise refusal("InvalidRequest", f"{what} has no values, so there would be no task")
    if sum(len(name) + max(map(len, values)) for name, values in axes) > _MAX_VALUES:
        raise refusal(
            "LimitExceeded", f"the values of one task, with their names, have at most {_MAX_VALUES} characters"
        )
    if count(axes) > MAX_TASKS:
        raise refusal("LimitExceeded", f"an array has at most {MAX_TASKS} tasks, not {count(axes)}")
    return axes


def count(axes: Axes) -> int:
    return math.prod(len(values) for _, values in axes)


def values_at(axes: Axes, index: int) -> dict[str, str]:
    chosen = []
    for name, values in reversed(axes):
        index, place = divmod(index, len(values))
        chosen.append((name, values[place]))
    return dict(reversed(chosen))


def fill(array: Job, variables: dict[str, str]) -> list[str]:
    """Its command, in one pass, so that a value is never searched for placeholders. A script keeps its name."""
    fixed, words = array.command[: array.script], array.command[array.script :]
    return fixed + [_PLACEHOLDER.sub(lambda found: variables.get(found[1] or ITEM, found[0]), word) for word in words]


def most_added(command: list[str], axes: Axes) -> int:
    """At most so many characters come into a task's command."""
    longest = {name: max(map(len, values)) for name, values in axes}
    return sum(longest.get(name or ITEM, 0) for name in _PLACEHOLDER.findall(" ".join(command)))


def has_placeholder(words: list[str], axes: Axes) -> bool:
    return any((name or ITEM) in dict(axes) for name in _PLACEHOLDER.findall(" ".join(words)))


def mean_size(axes: Axes) -> int:
    """The characters of a task's variables."""
    return sum(len(name) + sum(map(len, values)) // len(values) for name, values in axes)


def require_no_shell_reads(command: list[str], axes: Axes) -> None:
    """A value inside the text of `sh -c` is code, unless it has only plain characters."""
    by_name = dict(axes)
    for name in {found or ITEM for code in _shell_code(command) for found in _PLACEHOLDER.findall(code)}:
        if odd := [value for value in by_name.get(name, ()) if not _PLAIN.fullmatch(value)][:1]:
            placeholder = "{}" if name == ITEM else f"{{{name}}}"
            problem = f"a shell would read {odd[0][:40]!r} as code"
            raise refusal("InvalidRequest", f'{problem}; in the text after -c, write "${name}" for {placeholder}')


def _shell_code(command: list[str]) -> Iterable[str]:
    has_shell = has_option = False
    for before, word in zip(["", *command], command, strict=False):
        if has_option and not word.startswith(("-", "+")) and not re.fullmatch(r"[-+][a-z]*[oO]", before):
            yield word
            has_shell = has_option = False
        has_option |= has_shell and bool(re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*|--command", word))
        has_shell |= os.path.basename(word) in _SHELLS
