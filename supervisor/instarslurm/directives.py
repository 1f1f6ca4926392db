"""The #SBATCH lines of a script."""

import re
from collections.abc import Iterator

from instarslurm.failure import BAD_OPTION, BadOption, Failure
from instarslurm.options import Given, Syntax, refusal

# Quotes hold spaces and #, and a backslash holds any character but a space.
_WORD = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\\S|\\|[^\s"'#\\])++"""
_QUOTING = r"""\\(.)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'"""


def text_of(script: bytes) -> str:
    from instar._files import decode_text

    try:
        return decode_text(script, "surrogateescape")
    except UnicodeError:
        raise Failure("the script is not text; save it as UTF-8") from None


def header(text: str) -> Iterator[tuple[int, str]]:
    """The numbered comments before the first command."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#"):
            yield number, line
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def read(text: str, syntax: Syntax) -> Given:
    words = []
    for number, line in header(text):
        if line.startswith("#SBATCH"):
            words += _words(line.removeprefix("#SBATCH"), number)
    if words and {"hetjob", "packjob"} & set(words):
        raise refusal("heterogeneous jobs", "submit each part by itself")
    try:
        return syntax.parse_options_only(words)
    except BadOption as error:
        raise BadOption(f"in an #SBATCH line, {error}") from None


def _words(line: str, number: int) -> list[str]:
    if not set(line) & set("\"'\\"):
        return line.partition("#")[0].split()
    words, rest = [], line.strip()
    while rest and not rest.startswith("#"):
        if (word := re.match(_WORD, rest)) is None:
            raise Failure(f"line {number} of the script has a quote that is not closed", BAD_OPTION)
        words.append(re.sub(_QUOTING, _unquoted, word[0]))
        rest = rest[word.end() :].lstrip()
    return words


def _unquoted(match: re.Match[str]) -> str:
    return match[1] or re.sub(r"\\(.)", r"\1", match[2] or match[3] or "")
