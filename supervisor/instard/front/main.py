"""The `instard` command line, and the files that make an instance."""

import argparse
import contextlib
import faulthandler
import os
import socket
import sys
import time
from collections.abc import Callable

from instar import __version__
from instar._places import SOCKET_NAME, SYSTEM_RUN_DIR, ShortAddress, user_run_dirs, xdg_dir
from instard import linux
from instard.errors import LoadError
from instard.front import PROTOCOL
from instard.front.watch import Watch, block_signals, daemon_command
from instard.trust import require_trusted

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
    linux.set_process_name("instard")  # Under `python -m`, the name would be Python's.
    on_serving = _detach(str(boot["log"])) if detach else lambda: None
    block_signals()
    _lock(os.path.join(state_dir, "instance.lock"), state_dir)
    _lock(os.path.join(run_dir, "instard.lock"), run_dir)
    socket_path = os.path.join(run_dir, SOCKET_NAME)
    pidfile = os.path.join(run_dir, "instard.pid")
    try:
        with open(pidfile + ".new", "w") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(f"{os.getpid()}\n")
        os.replace(pidfile + ".new", pidfile)
        return Watch(boot, _listen(socket_path), on_serving).run()
    finally:
        for path in (pidfile, socket_path):
            with contextlib.suppress(OSError):
                os.unlink(path)


def _lock(path: str, folder: str) -> None:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    give_up = time.monotonic() + _LOCK_WAIT_SECONDS
    while (holder := linux.try_lock(fd)) is not None:
        if time.monotonic() > give_up:
            raise StartError(
                f"already running in {folder} as pid {holder}; use `instar reconfigure` or `instar shutdown`"
            )
        time.sleep(0.02)


def _listen(path: str) -> socket.socket:
    """The front holds the listener too, so that callers queue up while a crashed daemon restarts."""
    draft = path + ".new"  # Scripts wait for the path, so it must not appear while it would refuse them.
    for stale in (path, draft):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(stale)
    listener = socket.socket(socket.AF_UNIX)
    with ShortAddress(draft) as address:
        listener.bind(address)
    os.chmod(draft, 0o666 if os.geteuid() == 0 else 0o600)  # A root daemon checks each call instead.
    listener.listen(4096)
    os.replace(draft, path)
    return listener


def _detach(log_path: str) -> Callable[[], None]:
    """Returns only in the forked process. The parent exits once a daemon serves, or shows the log if none does."""
    log = os.open(log_path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    start = os.fstat(log).st_size
    ready, announce = os.pipe()
    if os.fork():
        os.close(announce)
        if os.read(ready, 1):
            os._exit(0)
        os.write(2, os.pread(log, 1 << 16, start) or b"instard: died before it served\n")
        os._exit(1)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.closerange(3, announce)  # Whoever started us may be waiting for the end of a pipe.
    linux.close_from(announce + 1)

    def on_serving() -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(announce, b"1")
        os.close(announce)

    return on_serving
