"""The slots of a cron expression. Only a config with a schedule imports this, as it loads."""

import functools
import warnings
import zoneinfo
from collections.abc import Iterator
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
        fields = _WORDS.get(text.strip(), text).split()
        self._minutely = " ".join(fields[-5:])
        self._zone = zone
        self.timezone = str(zone)
        self.after = functools.lru_cache(4)(self._after)
        if text.strip() == "@reboot":
            raise ValueError('@reboot is no time; use a service with ready = "exit"')
        try:
            self._seconds = sorted(CronSim(" ".join(fields), datetime.fromtimestamp(now, zone)).seconds)
            first = self.after(now)
        except (CronSimError, ValueError) as error:
            example = 'write minute, hour, day, month and weekday, as in "0 3 * * *"'
            if len(fields) > 5:
                example += ", with no user or command; a sixth field stands in front, for seconds"
            raise ValueError(f"{str(error).lower()}; {example}") from None
        if first is None:
            raise ValueError("that time never comes")

    def _minutes(self, when: float, *, reverse: bool = False) -> Iterator[float]:
        """cronsim keeps Debian's rules for daylight saving only with five fields, so we add the seconds ourselves."""
        return map(datetime.timestamp, CronSim(self._minutely, datetime.fromtimestamp(when, self._zone), reverse))

    def _after(self, when: float) -> float | None:
        # In the hour that comes twice, cronsim may give a time in the first pass, which is over.
        slots = (minute + second for minute in self._minutes(when - 60) for second in self._seconds)
        return next((slot for slot in slots if slot > when), None)

    def last_by(self, when: float) -> float | None:
        slots = (minute + self._seconds[0] for minute in self._minutes(int(when) + 1, reverse=True))
        slot = next((slot for slot in slots if slot <= when), None)
        while slot is not None and (later := self.after(slot)) is not None and later <= when:
            slot = later  # Going backwards, it can miss a time in an hour that is skipped or repeated.
        return slot
