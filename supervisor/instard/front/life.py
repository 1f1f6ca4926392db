"""The front's way into an archive of its code, at its start and at each upgrade. exec keeps its pid and its locks.

Arguments: VERSION+DIGEST STATE_FD, then the command line that it was started with, for `ps`.
"""

import faulthandler
import gc
import json
import os
import socket
import sys
import time

from instard import linux
from instard.front import files
from instard.front.watch import State, Upgrade, Watch, block_signals
from instard.stderr import say

SELF_CHECK = "--self-check"
_PROGRAM = "import sys; sys.path.insert(0, sys.argv.pop(1)); import instard.front.life as f; sys.exit(f.main())"
_CHECK_SECONDS = 60


def command(python: str, archive: int, *arguments: str) -> list[str]:
    """Running the archive as a script would import more."""
    return [python, "-I", "-S", "-c", _PROGRAM, f"/proc/self/fd/{archive}", *arguments]


def identity_of(pid: int) -> str | None:
    """None for a front of the first release, which runs from the disk."""
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")
    return words[6] if words[1:4] == ["-I", "-S", "-c"] and words[5].startswith("/proc/self/fd/") else None


def enter(state: State, upgrade: Upgrade, words: list[str]) -> None:
    """Returns only by raising OSError. Signals must be blocked."""
    with open(linux.memory_file("instar-front-state"), "w+") as file:
        json.dump(vars(state), file)
        file.seek(0)
        try:
            for fd in (*state.fds(), upgrade.archive, file.fileno()):
                os.set_inheritable(fd, True)
            arguments = upgrade.identity, str(file.fileno()), *words
            os.execv(upgrade.python, command(upgrade.python, upgrade.archive, *arguments))
        finally:
            _close_on_exec(state)


def _close_on_exec(state: State) -> None:
    for fd in state.fds():
        os.set_inheritable(fd, False)


def main() -> int:
    if sys.argv[1] == SELF_CHECK:
        return _self_check()
    linux.set_process_name("instard")
    faulthandler.enable(2, all_threads=False)
    os.set_inheritable(int(os.path.basename(sys.path[0])), False)
    with open(int(sys.argv[2])) as file:
        state = State(json.load(file))
    _close_on_exec(state)
    gc.collect()
    linux.release_free_memory()
    watch = Watch(state)
    while isinstance(end := watch.run(), Upgrade):
        try:
            enter(state, end, sys.argv[3:])
        except OSError as error:
            say("front", "error", f"cannot run {end.python}: {error.strerror}; my code stays as it is")
            os.close(end.archive)
    if not state.is_displaced:
        files.remove(state.boot["run_dir"])
    return end


def _self_check() -> int:
    """Takes a state through an upgrade's encoding, and then through the life of a daemon that stops."""
    block_signals()
    state = State.fresh({"log": ""}, socket.socket(socket.AF_UNIX).detach(), {}, -1)
    state = State(json.loads(json.dumps(vars(state))))
    state.deadline, state.daemon = time.monotonic() + _CHECK_SECONDS, os.fork()
    if not state.daemon:
        for op in ("reopens", "serving", "alive", "stopping"):
            os.write(state.daemons_end, json.dumps({"op": op, "pid": os.getpid(), "within": 30, "status": 7}).encode())
        os._exit(0)
    assert Watch(state).run() == 7 and state.has_served, vars(state)
    return 0
