"""The one delegated scope in which the keeper and all work live, so that our service can restart."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterable
from typing import Any

from jeepney import DBusAddress, DBusErrorResponse, MatchRule, Properties, message_bus, new_method_call
from jeepney.io.blocking import DBusConnection, open_dbus_connection
from jeepney.wrappers import unwrap_msg

from instard.backend import Site
from instard.cgroups.files import read_words
from instard.cgroups.site import V2, leaf_name, mounts

_MANAGER = DBusAddress("/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager")
_TIMEOUT_SECONDS = 20.0
_NO_TASK_LIMIT = ("TasksMax", ("t", 2**64 - 1))  # The default would cap all jobs together.
# A shutdown takes these away only once the jobs have ended. network-online.target is left out, since at boot the
# scope's start would wait for it.
_AFTER = ["basic.target", "network.target", "nss-user-lookup.target", "remote-fs.target"]
_STOP_MARGIN_SECONDS = 10
_LEAST_STOP_SECONDS = 90  # systemd's usual default.
_MOST_STOP_SECONDS = 365 * 86400

_stop_seconds = _LEAST_STOP_SECONDS


class ScopeError(Exception):
    pass


def is_running() -> bool:
    # In a pid namespace of our own, systemd would take our pids for other processes.
    same_pids = os.readlink("/proc/self") == str(os.getpid()) and read_words("/proc/1", "comm") in (["systemd"], [])
    return os.path.isdir("/run/systemd/system") and same_pids


def bus_address() -> str | None:
    if not is_running():
        return None
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    path = "/run/dbus/system_bus_socket" if os.geteuid() == 0 else f"{runtime}/bus"
    return f"unix:path={path}" if os.path.exists(path) else None


def expected_site(own: Site) -> Site:
    """The cgroup whose controllers the scope would be given, for use before the scope exists."""
    if not (found := mounts().get(V2)):
        return own
    uid = os.geteuid()
    base = found[0][1] + (f"/user.slice/user-{uid}.slice/user@{uid}.service" if uid else "")
    return Site(own.name, {**own.cgroups, V2: base}, own.own_pids)


def allow_for(graces: Iterable[float]) -> None:
    """Choose how long the scope's processes get between the SIGTERM and the SIGKILL of a shutdown."""
    global _stop_seconds
    needed = math.ceil(max(graces)) + _STOP_MARGIN_SECONDS
    _stop_seconds = min(max(needed, _LEAST_STOP_SECONDS), _MOST_STOP_SECONDS)


def enter_scope(address: str, name: str, pid: int) -> None:
    """Blocks until `pid` is in the scope. That exists already if an earlier keeper left jobs there."""
    try:
        with open_dbus_connection(address, auth_timeout=_TIMEOUT_SECONDS) as bus:
            give_up = time.monotonic() + _TIMEOUT_SECONDS
            while True:
                try:
                    return _start(bus, name, pid)
                except DBusErrorResponse as error:
                    if not error.name.endswith(".UnitExists"):
                        raise
                try:
                    return _attach(bus, name, pid)
                except DBusErrorResponse:
                    if time.monotonic() > give_up:
                        raise
                time.sleep(0.1)  # The scope fell empty, and systemd is removing it.
    except (DBusErrorResponse, OSError, ValueError) as error:
        raise ScopeError(str(error) or type(error).__name__) from None


def refresh_scope(name: str) -> None:
    """Have systemd hand down controllers that it withheld earlier. A daemon-reload alone does not."""
    if address := bus_address():
        with (
            contextlib.suppress(DBusErrorResponse, OSError, ValueError),
            open_dbus_connection(address, auth_timeout=_TIMEOUT_SECONDS) as bus,
        ):
            _call(bus, "SetUnitProperties", "sba(sv)", f"{name}.scope", True, [_NO_TASK_LIMIT])
            _call(bus, "GetUnit", "s", f"{name}.scope")  # systemd acts after its first reply, and before this one.


def refit_scope(address: str, name: str) -> bool:
    """Update a scope that was made for shorter graces, or by the first release. Returns whether it had to change.

    SetUnitProperties refuses both settings once a scope runs, so this takes a drop-in and a daemon-reload.
    """
    try:
        with open_dbus_connection(address, auth_timeout=_TIMEOUT_SECONDS) as bus:
            (path,) = _call(bus, "GetUnit", "s", f"{name}.scope")
            seconds = _get(bus, path, "Scope", "TimeoutStopUSec") // 10**6
            if seconds >= _stop_seconds and set(_AFTER) <= set(_get(bus, path, "Unit", "After")):
                return False
            folder = _get(bus, path, "Unit", "FragmentPath") + ".d"  # systemd removes it with the scope.
            os.makedirs(folder, exist_ok=True)
            os.chmod(folder, 0o755)
            with open(os.path.join(folder, "40-shutdown.conf"), "w") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(f"[Unit]\nAfter={' '.join(_AFTER)}\n")
                if seconds < _stop_seconds:
                    file.write(f"[Scope]\nTimeoutStopSec={_stop_seconds}\n")
            _call(bus, "Reload", "")
    except (DBusErrorResponse, OSError, ValueError) as error:
        raise ScopeError(str(error) or type(error).__name__) from None
    return True


def _get(bus: DBusConnection, path: str, interface: str, name: str) -> Any:
    unit = DBusAddress(path, _MANAGER.bus_name, f"org.freedesktop.systemd1.{interface}")
    ((_, value),) = unwrap_msg(bus.send_and_get_reply(Properties(unit).get(name), timeout=_TIMEOUT_SECONDS))
    return value


def _call(bus: DBusConnection, method: str, signature: str, *arguments: object) -> Any:
    message = new_method_call(_MANAGER, method, signature or None, arguments)
    return unwrap_msg(bus.send_and_get_reply(message, timeout=_TIMEOUT_SECONDS))


def _start(bus: DBusConnection, name: str, pid: int) -> None:
    properties = [
        ("Description", ("s", "instar jobs")),
        ("PIDs", ("au", [pid])),
        ("Delegate", ("b", True)),
        _NO_TASK_LIMIT,
        ("CollectMode", ("s", "inactive-or-failed")),
        ("Before", ("as", _our_services())),  # So a shutdown stops us first, and we start no job into it.
        ("After", ("as", _AFTER)),
        ("TimeoutStopUSec", ("t", _stop_seconds * 10**6)),
        ("OOMPolicy", ("s", "continue")),  # Otherwise one job's OOM kill would end them all.
    ]
    rule = MatchRule(type="signal", interface=_MANAGER.interface, member="JobRemoved", path=_MANAGER.object_path)
    bus.send_and_get_reply(message_bus.AddMatch(rule), timeout=_TIMEOUT_SECONDS)
    with bus.filter(rule, bufsize=1024) as removed:
        try:
            (job,) = _call(bus, "StartTransientUnit", "ssa(sv)a(sa(sv))", f"{name}.scope", "fail", properties, [])
        except DBusErrorResponse as error:
            if "OOMPolicy" not in str(error):  # Scopes have none, and need none, in an older systemd.
                raise
            (job,) = _call(bus, "StartTransientUnit", "ssa(sv)a(sa(sv))", f"{name}.scope", "fail", properties[:-1], [])
        while True:  # The reply comes before the process has moved.
            _, path, _, result = bus.recv_until_filtered(removed, timeout=_TIMEOUT_SECONDS).body
            if path == job:
                break
    if result != "done":
        raise ScopeError(f"starting {name}.scope ended with {result!r}")


def _our_services() -> list[str]:
    units = re.findall(r"/([^/@]+(?:@[^/]*)?\.service)(?=/|$)", " ".join(read_words("/proc/self", "cgroup")[-1:]))
    return [unit for unit in units[-1:] if not unit.startswith("user@")]


def _attach(bus: DBusConnection, name: str, pid: int) -> None:
    try:
        _call(bus, "AttachProcessesToUnit", "ssau", f"{name}.scope", f"/{leaf_name(name)}", [pid])
    except DBusErrorResponse:  # There is no leaf on cgroup v1.
        _call(bus, "AttachProcessesToUnit", "ssau", f"{name}.scope", "", [pid])
