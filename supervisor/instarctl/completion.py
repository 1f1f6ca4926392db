"""completion. The scripts only call this command for their candidates, so they stay right after an upgrade."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import signal

from instar._channel import Channel
from instar._places import find_socket
from instar.errors import InstarError
from instar.messages import ACTIVE_STATES, FINAL_STATES
from instarctl.commands import ALIASES, COMMANDS, PRIVATE
from instarctl.main import command_parser

_SCRIPTS = {
    "bash": """\
_instar() {
    local IFS=$'\\n'
    COMPREPLY=($(instar completion bash -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null))
}
complete -o default -F _instar instar""",
    "zsh": """\
_instar() {
    local -a found=(${(f)"$(instar completion zsh -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
(( $+functions[compdef] )) || { autoload -U compinit && compinit }
compdef _instar instar""",
    "fish": """\
function __instar
    set -l word (commandline -ct)
    instar completion fish -- (commandline -opc)[2..] "$word" 2>/dev/null | grep .; or __fish_complete_path "$word"
end
complete -c instar -f -a '(__instar)'""",
}
_TAKE_A_SERVICE = ("logs", "show", "pids", "signal", "suspend", "resume")


def completion_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=_SCRIPTS)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def completion(channel: Channel, options: argparse.Namespace) -> None:
    if not options.words:
        print(_SCRIPTS[options.shell])
        return
    *before, word = options.words
    for candidate in _candidates(before, word):
        if candidate.startswith(word):
            print(candidate)


def _candidates(before: list[str], word: str) -> list[str]:
    name = next((ALIASES.get(each, each) for each in before if each in COMMANDS or each in ALIASES), None)
    if name is None:
        if before and before[-1] in ("--dir", "--socket"):
            return []
        return [each for each in COMMANDS if each not in PRIVATE]
    if "--" in before:
        return []
    actions = command_parser(name)[1]._actions
    options = {option: action for action in actions for option in action.option_strings}
    if (action := options.get(before[-1])) and action.nargs != 0:
        wanted = [action]
    elif word.startswith("-"):
        return [option for option in options if option.startswith("--") and options[option].help != argparse.SUPPRESS]
    else:
        wanted = [action for action in actions if not action.option_strings]
    found = [str(choice) for action in wanted for choice in action.choices or ()]
    kinds = {action.metavar for action in wanted}
    given = dict(itertools.pairwise(before))
    path = find_socket(*(os.path.expanduser(given.get(option, "")) for option in ("--socket", "--dir")))
    if "SIG" in kinds and before[-1] == name:
        found += (each.name[3:] for each in signal.Signals)
    if "STATE" in kinds:
        found += ACTIVE_STATES
        found += FINAL_STATES
    with contextlib.suppress(InstarError), contextlib.closing(Channel(path, 0)) as channel:
        if kinds & {"ID", "JOB"}:
            found += (
                job["id"] for job in channel.call("ListJobs", all=name in ("logs", "show", "rerun"), limit=1000)["jobs"]
            )
        if "SERVICE" in kinds or ("ID" in kinds and name in _TAKE_A_SERVICE):
            found += (service["name"] for service in channel.call("ListServices")["services"])
        if name in ("start", "logs"):
            found += (schedule["name"] for schedule in channel.call("ListSchedules")["schedules"])
    return found
