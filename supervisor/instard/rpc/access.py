"""Who may do what. The kernel tells us a caller's uid; groups come from the account database."""

import grp
import os
import pwd
import time

import trio
from msgspec import Struct

from instard.config.load import Document
from instard.config.model import Access, Rpc
from instard.errors import refusal

# The account database may be across a network, so an active user is looked up again off the loop.
_FRESH_SECONDS = 5.0
_STALE_SECONDS = 60.0
_KEPT_FOR_ADMINS = 32
_FDS_OF_OUR_OWN = 320


class Caller(Struct, frozen=True):
    uid: int
    name: str
    is_user: bool
    is_admin: bool

    def require_owner(self, uid: int, action: str) -> None:
        if uid != self.uid and not self.is_admin:
            raise refusal("PermissionDenied", f"only its owner or an admin may {action}")

    def require_admin(self, action: str) -> None:
        if not self.is_admin:
            raise refusal("PermissionDenied", f"only an admin may {action}; see [access] admins in the config")


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name.encode(errors="replace").decode()
    except KeyError:
        return str(uid)


def uid_named(name: str) -> int:
    """By its name or its number. Raises ValueError."""
    try:
        return (pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)).pw_uid
    except (KeyError, ValueError, OverflowError):
        raise ValueError(f"there is no user {name!r}") from None


def uid_to_run_as(user: str | None) -> int:
    """For a service or a schedule. Raises ValueError."""
    uid = os.geteuid() if user is None else uid_named(user)
    if os.geteuid() not in (0, uid):
        raise ValueError(f"only a daemon that runs as root can run it as {user}")
    return uid


def check_access(access: Access, document: Document) -> None:
    for key in ("users", "admins"):
        for name in getattr(access, key):
            if os.geteuid() != 0 and name != user_name(os.geteuid()):
                raise document.error(("access", key), "only a daemon that runs as root can serve other users")


def unknown_names(access: Access) -> list[str]:
    """Not an error: at boot, the directory service may be later than we are."""
    unknown = []
    for name in {*access.users, *access.admins} - {"*"}:
        try:
            grp.getgrnam(name[1:]) if name.startswith("@") else pwd.getpwnam(name)
        except KeyError:
            unknown.append(name)
    return sorted(unknown)


class Gate:
    def __init__(self, access: Access, limits: Rpc, fd_limit: int) -> None:
        self._access = access
        self.limits = limits
        self._total = max(min(limits.max_connections, fd_limit - _FDS_OF_OUR_OWN), 8)
        self._refreshing: set[int] = set()
        self._known: dict[int, tuple[float, Caller]] = {
            uid: (float("inf"), Caller(uid, user_name(uid), True, True)) for uid in (0, os.geteuid())
        }

    def identify(self, uid: int) -> Caller:
        since, caller = self._known.get(uid, (0.0, None))
        age = time.monotonic() - since
        if caller is None or age > _STALE_SECONDS:
            return self._refresh(uid)
        if age > _FRESH_SECONDS and uid not in self._refreshing:
            self._refreshing.add(uid)
            trio.lowlevel.start_thread_soon(lambda: self._refresh(uid), lambda _: self._refreshing.discard(uid))
        return caller

    def is_admin(self, uid: int) -> bool:
        """-1 is a caller that the kernel cannot name."""
        return uid >= 0 and self.identify(uid).is_admin

    def _refresh(self, uid: int) -> Caller:
        caller = self._look_up(uid)
        self._known[uid] = (time.monotonic(), caller)
        return caller

    def _look_up(self, uid: int) -> Caller:
        try:
            user = pwd.getpwuid(uid)
        except KeyError:
            return Caller(uid, str(uid), False, False)
        gids = set(os.getgrouplist(user.pw_name, user.pw_gid))

        def is_among(names: list[str]) -> bool:
            return any(name in ("*", user.pw_name) or _gid(name) in gids for name in names)

        is_admin = is_among(self._access.admins)
        return Caller(uid, user_name(uid), is_admin or is_among(self._access.users), is_admin)

    def require_user(self, caller: Caller) -> None:
        if not caller.is_user:
            message = f"{caller.name} may not use this daemon; an admin can add them to [access] users"
            raise refusal("PermissionDenied", message)

    def admit(self, uid: int, own: int, everyones: int) -> None:
        """Raises if one more connection is one too many."""
        caller = self.identify(uid)
        self.require_user(caller)
        if own >= self.limits.max_connections_per_user and not caller.is_admin:
            message = f"{caller.name} has {own} connections open, the most that rpc.max_connections_per_user allows"
            raise refusal("LimitExceeded", message)
        if everyones >= self._total - (0 if caller.is_admin else min(_KEPT_FOR_ADMINS, self._total // 4)):
            message = f"the daemon has {everyones} connections open; see rpc.max_connections and ulimit -Hn"
            raise refusal("LimitExceeded", message)


def _gid(name: str) -> int | None:
    try:
        return grp.getgrnam(name[1:]).gr_gid if name.startswith("@") else None
    except KeyError:
        return None
