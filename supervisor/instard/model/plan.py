"""What a config means for the services that there are."""

from collections.abc import Iterator, Mapping

from instar.messages import Change, Limits
from instard.config.services import Service as Settings
from instard.model.service import Service, Target

# A change to one of these needs new processes. Any other takes effect on those that run.
_IDENTITY = (
    "command",
    "cwd",
    "user",
    "env",
    "listen",
    "umask",
    "nice",
    "gpus",
    "log_size",
    "notifies",
    "is_probed",
    "rlimits",
    "redirect_stderr",
    "proxy",
)


def differences(old: Settings, new: Settings, keys: tuple[str, ...] = Settings.__struct_fields__) -> list[str]:
    return [key for key in keys if getattr(old, key) != getattr(new, key)]


def needs_replacing(old: Settings, new: Settings) -> bool:
    return bool(differences(old, new, _IDENTITY)) or (old.ready == "exit") != (new.ready == "exit")


def limits_of(settings: Settings) -> Limits:
    swap = None if settings.memory is None else settings.swap or 0
    return Limits(settings.memory, swap, settings.cpus, settings.cpuset, settings.max_pids)


class Plan:
    """Made during the load. What is configured changes only with a verdict, so it is true until this generation's."""

    def __init__(self, config: Mapping[str, Settings], stored: list[Service]) -> None:
        self.config = config
        self._live = {service.name: service.live for service in stored if service.live}
        self.names = [name for name in sorted({*config, *self._live}) if self._differs(name)]
        self.cwds: dict[str, str | None] = {}  # Whoever makes the plan resolves these.

    def _differs(self, name: str) -> bool:
        """A rollback holds until the service is edited."""
        live = self._live.get(name)
        return live is None or live.as_configured != self.config.get(name)

    def target(self, name: str, live: Target | None, release: int) -> Target | None:
        if (settings := self.config.get(name)) is None:
            return None
        if live is None:
            stopped_by = None if settings.autostart else "autostart = false"
            return Target(release, settings, self.cwds[name], settings.instances, stopped_by)
        count = live.count if settings.instances == live.settings.instances else settings.instances
        if not needs_replacing(live.settings, settings):
            return Target(live.release, settings, live.cwd, count, live.stopped_by, left=live.left)
        if self._is_held(name, live):
            return Target(release, settings, live.cwd, count, live.stopped_by, left=live.left)
        return Target(release, settings, self.cwds[name], count, live.stopped_by)

    def _is_held(self, name: str, live: Target) -> bool:
        return self.config[name].cwd == live.settings.cwd and live.holds_against(self.cwds[name])

    def why_not(self, name: str) -> str | None:
        """An env file inside a link to the release that was rolled back would bring that one's values back."""
        live, settings = self._live.get(name), self.config.get(name)
        if not (live and settings and self._is_held(name, live)):
            return None
        inside = [path for path in settings.env_files if path.startswith(f"{settings.cwd}/")]
        if not inside or settings.env == live.as_configured.env:
            return None
        return f"{inside[0]} is that of a release that was rolled back; point {settings.cwd} at {live.cwd}"

    def to_start(self) -> dict[str, Settings]:
        """The changed services that are to have instances."""
        targets = {name: self.target(name, self._live.get(name), 0) for name in self.names}
        return {name: target.settings for name, target in targets.items() if target and target.wanted}

    def changes(self) -> Iterator[Change]:
        for name in self.names:
            live, new = self._live.get(name), self.config.get(name)
            if live and new:
                kind = "replace" if needs_replacing(live.settings, new) and live.wanted else "update"
                how = {"update": "no restart", "replace": "with no gap" if new.overlaps else "with a gap"}[kind]
                keys = ", ".join(differences(live.settings, new) or differences(live.configured or new, new))
                yield Change(kind, f"services.{name}", None, f"{keys} changed; {how}")
            elif new:
                yield Change("start" if new.autostart else "update", f"services.{name}", None, "it is new")
            else:
                yield Change("stop", f"services.{name}", None, "it is no longer in the config")
