"""A root daemon runs only what no other user can replace."""

import os
import stat

from instard.errors import LoadError

_MAX_LINKS = 40


def require_trusted(path: str) -> None:
    """Check every step to `path`, through symlinks, as far as it exists."""
    if os.geteuid() != 0:
        return
    pending = os.path.join(os.getcwd(), path).split("/")[::-1]
    here, links = "/", 0
    while pending:
        step = os.path.normpath(os.path.join(here, pending.pop()))
        try:
            info = os.lstat(step)
        except (FileNotFoundError, NotADirectoryError):
            return  # Whatever appears here later is checked when it is read.
        if info.st_uid != 0:
            raise _untrusted(path, f"{step} belongs to uid {info.st_uid}", f"chown -h root {step}")
        if stat.S_ISLNK(info.st_mode):
            links += 1
            if links > _MAX_LINKS:
                return  # The kernel refuses to open such a path, and the caller reports that.
            target = os.readlink(step)
            pending += target.split("/")[::-1]
            if target.startswith("/"):
                here = "/"
            continue
        # In a sticky folder others can add entries, but cannot replace root's.
        if _others_can_write(step, info) and not (stat.S_ISDIR(info.st_mode) and info.st_mode & stat.S_ISVTX):
            raise _untrusted(path, f"other users can write to {step}", f"chmod go-w {step}")
        here = step


def _others_can_write(path: str, info: os.stat_result) -> bool:
    if stat.S_ISCHR(info.st_mode):
        return False  # This allows --config /dev/null.
    if info.st_mode & stat.S_IWOTH:
        return True
    if not info.st_mode & stat.S_IWGRP:
        return False
    try:
        return info.st_gid != 0 or "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


def _untrusted(path: str, cause: str, fix: str) -> LoadError:
    return LoadError("untrusted", f"refusing to use {path} as root: {cause}; move it, or run: {fix}")
