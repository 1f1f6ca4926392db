"""The `instard` command line, and the start of an instance."""

import argparse
import faulthandler
import os
import sys
import time

from instar import __version__
from instar._places import SYSTEM_RUN_DIR, user_run_dirs, xdg_dir
from instard import linux
from instard.errors import LoadError
from instard.front import PROTOCOL, files, life
from instard.front.code import FrontCode
from instard.front.watch import State, Upgrade, block_signals, daemon_command
from instard.trust import require_trusted

_FULL_BYTES = 1 << 20
_LOCK_WAIT_SECONDS = 1.0  # A front that has just been told to stop may still hold the lock.


class StartError(Exception):
    pass


def main() -> int:
    options = _parser().parse_args()
    try:
        _open_standard_fds()
        faulthandler.enable(2, all_threads=False)
        boot = _boot(options)
        if options.check:
            os.execv(sys.executable, daemon_command({**boot, "mode": "check"}))
        return _start(boot, detach=options.detach)
    except (StartError, LoadError) as error:
        print(f"instard: {error}", file=sys.stderr)
    except OSError as error:
        where = f" {error.filename}" if error.filename else ""
        print(f"instard: cannot use{where}: {error.strerror}; choose a folder with --dir", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="instard",
        allow_abbrev=False,
        description="Run the instar daemon. SIGHUP reconfigures; SIGTERM stops it and leaves jobs running; "
        "SIGUSR1 reopens its log.",
        epilog="example: instard --detach --dir ./node",
    )
    parser.add_argument("--config", metavar="FILE", help="default: instar.toml in DIR or the config folder")
    parser.add_argument("--dir", help="keep the socket, the store and the logs here (or set INSTAR_DIR)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--detach", action="store_true", help="return once the daemon serves")
    mode.add_argument("--check", action="store_true", help="load the config and plugins; change nothing")
    parser.add_argument("--version", action="version", version=f"instard {__version__}")
    return parser


def _open_standard_fds() -> None:
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _boot(options: argparse.Namespace) -> dict[str, object]:
    """What every generation is told. Symlinks stay unresolved, so that flipping one is an upgrade."""
    if folder := options.dir or os.environ.get("INSTAR_DIR"):
        config_dir = run_dir = os.path.abspath(folder)
        state_dir = os.path.join(run_dir, "state")
    elif os.geteuid() == 0:
        config_dir = "/etc/instar"
        run_dir = SYSTEM_RUN_DIR
        state_dir = "/var/lib/instar"
    else:
        config_dir = xdg_dir("XDG_CONFIG_HOME", "~/.config")
        run_dir = user_run_dirs()[0]
        state_dir = xdg_dir("XDG_STATE_HOME", "~/.local/state")
    if path := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = ":".join(map(os.path.abspath, path.split(":")))
    return {
        "python": _interpreter(),
        "config": os.path.abspath(options.config or os.path.join(config_dir, "instar.toml")),
        "config_required": bool(options.config),
        "run_dir": run_dir,
        "state_dir": state_dir,
        "log": os.path.join(state_dir, "instard.log") if options.detach else "",
        "front_version": __version__,
        "front_protocol": PROTOCOL,
    }


def _interpreter() -> str:
    """For `current/bin/instard` this is `current/bin/python`, although the #! line names the release itself."""
    folder = os.path.dirname(os.path.abspath(sys.argv[0]))
    beside = os.path.join(folder, "python")
    same_folder = os.path.realpath(folder) == os.path.realpath(os.path.dirname(sys.executable))
    if same_folder and os.path.exists(beside) and os.path.samefile(beside, sys.executable):
        return beside
    return sys.executable


def _start(boot: dict[str, object], *, detach: bool) -> int:
    run_dir, state_dir = str(boot["run_dir"]), str(boot["state_dir"])
    require_trusted(run_dir)
    require_trusted(state_dir)
    os.umask(0o022)
    os.makedirs(state_dir, 0o700, exist_ok=True)
    os.makedirs(run_dir, exist_ok=True)
    os.chmod(state_dir, 0o700)
    os.umask(0o077)
    os.chdir("/")
    announce = _detach(str(boot["log"])) if detach else -1
    block_signals()
    locks: dict[str, int] = {}
    for path in files.lock_paths(state_dir, run_dir):
        _lock(path, locks)
    try:
        files.write_pidfile(run_dir)
        state, code = State.fresh(boot, files.listen(run_dir).detach(), locks, announce), FrontCode()
        with code.archive() as archive:  # There it needs a third less memory than here.
            life.enter(state, Upgrade(code.python, archive, code.identity), sys.argv)
    finally:
        files.remove(run_dir)
    return 1


def _lock(path: str, locks: dict[str, int]) -> None:
    give_up = time.monotonic() + _LOCK_WAIT_SECONDS
    while (holder := files.try_lock(path, locks)) is not None:
        if time.monotonic() > give_up:
            where = f"in {os.path.dirname(path)} as pid {holder}"
            raise StartError(f"already running {where}; use `instar reconfigure` or `instar shutdown`")
        time.sleep(0.02)


def _detach(log_path: str) -> int:
    """Returns only in the forked process, with a pipe. The parent exits once that has a byte, or else shows the log."""
    log = os.open(log_path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    start = os.fstat(log).st_size
    ready, announce = os.pipe()
    if os.fork():
        os.close(announce)
        if os.read(ready, 1):
            os._exit(0)
        os.write(2, os.pread(log, 1 << 16, start) or b"instard: died before it served\n")
        if linux.disk_space(folder := os.path.dirname(log_path))[1] < _FULL_BYTES:
            os.write(2, os.fsencode(f"instard: the disk of {folder} is full; delete some of {folder}/logs\n"))
        os._exit(1)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.closerange(3, announce)  # Whoever started us may be waiting for the end of a pipe.
    linux.close_from(announce + 1)
    return announce
