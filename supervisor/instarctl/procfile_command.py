"""The command of a Procfile's line, as the words of a service.

foreman writes the values of its variables into the line, even between single quotes. It then runs it with /bin/sh if it
needs a shell. Here the shell reads the variables itself, so a value stays text and no secret gets into the config.
"""

import re
import subprocess
from collections.abc import Collection

SHELL = "/bin/sh"

_NEEDS_SHELL = re.compile(r"""[*?{}\[\]<>()~&|\\$;'`"#]""")
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
# Only substitutions with nothing nested in them are followed. Any other leaves the line as it is written.
_DOLLAR = r"""\$\{[^{}'"`\\(]*\}|\$\([^()'"`\\]*\)|\$(?![({'])"""
_PIECE = re.compile(rf"""[<>]&?|[^ \t'"`\\$;&|()<>]+|\\.|'[^']*'|"(?:[^"`\\$]|\\.|{_DOLLAR})*+"|{_DOLLAR}""")
_TOKEN = re.compile(rf"(?P<blank>[ \t]+|#.*)|(?P<word>(?:{_PIECE.pattern})++)|&&|\|\||[;&|()]")
# After one of these the shell may have more to do, or a name may be one of its functions.
_KEEP_SHELL = {
    *("!", "{", "}", ".", "alias", "case", "command", "do", "done", "elif", "else", "esac", "eval", "exec", "fi"),
    *("for", "if", "source", "then", "trap", "until", "while"),
}
_ONLY_IN_SHELL = _KEEP_SHELL | {
    *(":", "bg", "break", "cd", "continue", "exit", "export", "fc", "fg", "getopts", "hash", "jobs", "read"),
    *("readonly", "return", "set", "shift", "times", "type", "ulimit", "umask", "unalias", "unset", "wait"),
}
_BUILT_IN = _ONLY_IN_SHELL | {"[", "echo", "false", "kill", "printf", "pwd", "test", "true"}


def words_of(line: str, variables: Collection[str]) -> list[str]:
    """`variables` are those that foreman would write into it. Raises ValueError."""
    words = re.split("[ \t]+", line)
    if not _NEEDS_SHELL.search(line) and not _ASSIGNMENT.match(line) and words[0] not in _ONLY_IN_SHELL:
        return words
    _check_syntax(line)
    tokens = _tokens(line)
    program = _last_program(tokens)
    if program:
        line = f"{line[: program.start()]}exec {line[program.start() :]}"
    return [SHELL, "-c", _outside_single_quotes(line, variables)]


def _check_syntax(line: str) -> None:
    checked = subprocess.run([SHELL, "-n"], input=line.encode(), env={}, capture_output=True, check=False)
    if checked.returncode:
        said = checked.stderr.decode(errors="replace").partition("\n")[0].split(": ", 2)[-1][:200]
        raise ValueError(f"{SHELL} cannot read the command: {said}; correct it, or if it needs bash, use bash -c '...'")


def _tokens(line: str) -> list[re.Match[str]]:
    """Words and operators, or none if the line is beyond us."""
    tokens, position = [], 0
    while position < len(line):
        token = _TOKEN.match(line, position)
        if token is None:
            return []
        if not token["blank"]:
            tokens.append(token)
        position = token.end()
    return tokens


def _last_program(tokens: list[re.Match[str]]) -> re.Match[str] | None:
    """The word before which `exec` changes nothing but that the shell is gone: in `a && b && c`, it is c."""
    program = None
    for token in tokens:
        if token[0] in ("&&", ";"):
            program = None
        elif not token["word"]:
            return None
        elif program is None and not _ASSIGNMENT.match(token[0]):
            if token[0] in _KEEP_SHELL or re.match(r"-|[0-9]*[<>]", token[0]):
                return None
            program = token
    return None if program is None or program[0] in _BUILT_IN else program


def _outside_single_quotes(line: str, variables: Collection[str]) -> str:
    def variable(match: re.Match[str]) -> str:
        return f"'\"{match[0]}\"'" if match[1] in variables else match[0]

    def piece(match: re.Match[str]) -> str:
        return re.sub(r"\$([A-Za-z_][A-Za-z0-9_]*)", variable, match[0]) if match[0].startswith("'") else match[0]

    for token in reversed(_tokens(line)):
        line = line[: token.start()] + _PIECE.sub(piece, token[0]) + line[token.end() :]
    return line
