"""The slots of a cron expression. Only a config with a schedule imports this, as it loads."""

import functools
import warnings
import zoneinfo
from datetime import datetime

import tzlocal
from cronsim import CronSim, CronSimError

_WORDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def zone_named(name: str | None) -> zoneinfo.ZoneInfo:
    """By default, the node's. Raises ValueError."""
    try:
        with warnings.catch_warnings(action="ignore"):  # A node that has no zone is on UTC.
            return zoneinfo.ZoneInfo(name) if name else tzlocal.get_localzone()
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        problem = f"there is no time zone {name!r}" if name else "cannot tell this node's time zone"
        raise ValueError(
            f'{problem}; write a timezone such as "Europe/Paris", which needs the package tzdata'
        ) from None


class Cron:
    def __init__(self, text: str, zone: zoneinfo.ZoneInfo, now: float) -> None:
        """Raises ValueError."""
        self._text = _WORDS.get(text.strip(), " ".join(text.split()))
        self._zone = zone
        self.timezone = str(zone)
        self.after = functools.lru_cache(4)(self._after)
        if text.strip() == "@reboot":
            raise ValueError('@reboot is no time; use a service with ready = "exit"')
        try:
            first = self.after(now)
        except (CronSimError, ValueError) as error:
            example = 'write minute, hour, day, month and weekday, as in "0 3 * * *"'
            raise ValueError(f"{str(error).lower()}; {example}") from None
        if first is None:
            raise ValueError("that time never comes")

    def _after(self, when: float) -> float | None:
        # In the hour that comes twice, cronsim may give a time in the first pass, which is over.
        times = CronSim(self._text, datetime.fromtimestamp(when, self._zone))
        return next((slot for slot in map(datetime.timestamp, times) if slot > when), None)

    def last_by(self, when: float) -> float | None:
        times = CronSim(self._text, datetime.fromtimestamp(int(when) + 1, self._zone), reverse=True)
        slot = next((slot for slot in map(datetime.timestamp, times) if slot <= when), None)
        while slot is not None and (later := self.after(slot)) is not None and later <= when:
            slot = later  # Going backwards, it can miss a time in an hour that is skipped or repeated.
        return slot
