"""What each deploy did to a service, and which release a rollback goes back to."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from instard.config.services import Service as Settings
from instard.errors import refusal
from instard.model.plan import differences, needs_replacing
from instard.model.service import Target

# A rollback leaves these as they are: they are about the node and its other services, and not about the release.
_NOT_ROLLED_BACK = ("instances", "autostart", "after", "socket_mode", "trusted_proxies")
_SOCKETS = ("listen", "proxy")


class Cause(Struct, frozen=True):
    action: str
    user: str = "-"
    why: str | None = None


class Release(Struct, omit_defaults=True):
    """The store holds these, so a field is only ever added."""

    number: int  # That of its deploy.
    at: float | None
    user: str
    action: str
    cwd: str | None
    changes: list[str] = []
    verdict: str = "pending"
    message: str | None = None
    target: Target | None = None  # Kept for a rollback, unless it never was applied.


def begun(number: int, at: float, cause: Cause, live: Target | None, next: Target) -> Release:
    return Release(number, at, cause.user, cause.action, next.cwd, _changes(live, next), message=cause.why, target=next)


def _changes(live: Target | None, next: Target) -> list[str]:
    """Only names, as a value may be a secret."""
    if live is None:
        return []
    keys = differences(live.settings, next.settings)
    if live.cwd != next.cwd:
        keys.append("cwd")
    if live.count != next.count:
        keys.append("instances")
    return sorted(set(keys))


def has_same_processes(one: Target, other: Target) -> bool:
    return one.cwd == other.cwd and not needs_replacing(one.settings, other.settings)


def is_same(one: Target, other: Target) -> bool:
    """Whether a rollback from one to the other would change nothing."""
    return one.cwd == other.cwd and set(differences(one.settings, other.settings)) <= set(_NOT_ROLLED_BACK)


def is_left(release: Release, left: Target, new: Target) -> bool:
    """Whether a rollback takes it back. If that only undoes an edit in place, the code before the edit stays good."""
    target = release.target
    if target is None or target.release != left.release or is_same(left, new):
        return False
    return is_same(target, left) or not has_same_processes(left, new)


def previous_good(history: Sequence[Release], live: Target) -> Release | None:
    """The latest that is neither the live one, nor one that a rollback has left since."""
    left = [live]
    for release in reversed(history):
        if (target := release.target) and release.verdict == "taken_back":
            left.append(target)
        elif target and release.verdict == "applied" and target.wanted and not any(is_same(target, x) for x in left):
            return release
    return None


def choose(name: str, history: Sequence[Release], live: Target, number: int | None) -> Release:
    """The release for a rollback, or the refusal."""
    see = f"see `instar releases {name}`"
    if number is None:
        chosen = previous_good(history, live)
        problem = f"it has no earlier good release with another resolved cwd or other settings; {see}"
    else:
        chosen = next((release for release in history if release.number == number), None)
        problem = f"it has no release {number}; {see}"
    if chosen and chosen.target is None:
        problem = f"release {chosen.number} was never applied; {see}"
    elif chosen and chosen.target:
        keys = differences(chosen.target.settings, live.settings, _SOCKETS)
        if not keys:
            return chosen
        problem = f"release {chosen.number} had another {keys[0]}; put that in the config, and reconfigure"
    raise refusal("InvalidRequest", f"cannot roll {name} back: {problem}")


def go_back(live: Target, earlier: Target, release: int) -> Target:
    kept = {key: getattr(live.settings, key) for key in _NOT_ROLLED_BACK}
    settings: Settings = msgspec.structs.replace(earlier.settings, **kept)
    target = Target(release, settings, earlier.cwd, live.count, is_proven=True)
    target.left = [cwd for cwd in dict.fromkeys([*live.left, live.cwd]) if cwd]
    target.configured = None if live.as_configured == settings else live.as_configured
    return target
