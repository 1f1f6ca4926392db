"""Slurm's ways to write a number, a duration, a size, a signal and a moment."""

import math
import os
import re
import signal
import time

from instarslurm.failure import BAD_OPTION, Failure
from instarslurm.options import Given

MIB = 1 << 20
_UNITS = "KMGT"
_STAMP = os.environ["SLURM_TIME_FORMAT"] if "%" in os.environ.get("SLURM_TIME_FORMAT", "") else "%Y-%m-%dT%H:%M:%S"
_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_STEPS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m/%d/%Y", "%m.%d.%y", "%m%d%y", "%m/%d", "%m.%d", "%m%d")


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


def count(given: Given, name: str, least: int = 1) -> int | None:
    if name not in given:
        return None
    if not is_number(text := given[name].strip()) or int(text) < least:
        raise Failure(f"--{name} takes a whole number from {least} on, not {text!r}")
    return int(text)


def time_limit(text: str) -> float:
    """In seconds, rounded up to whole minutes. It is infinite for no limit."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return math.inf
    days, dash, clock = text.rpartition("-")
    fields = clock.split(":")
    if len(fields) > 3 or not all(map(is_number, [*fields, days] if dash else fields)):
        forms = "MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]"
        raise Failure(f"{text!r} is no time limit; write {forms}", BAD_OPTION)
    units = (3600, 60, 1) if dash or len(fields) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(int(field) * unit for field, unit in zip(fields, units, strict=False))
    return -(-seconds // 60) * 60 or math.inf


def mebibytes(text: str) -> int:
    number = text.upper().removesuffix("B").removesuffix("I")
    unit = number[-1:] if number[-1:].isalpha() else "M"
    if unit not in _UNITS or not is_number(digits := number.removesuffix(unit)):
        raise Failure(f"{text!r} is no amount of memory; write a whole number, with K, M, G or T after it", BAD_OPTION)
    return -(-(int(digits) << 10 * _UNITS.index(unit)) // 1024)


def signal_number(text: str) -> int:
    if is_number(text) and 1 <= int(text) <= signal.SIGRTMAX:
        return int(text)
    try:
        return int(signal.Signals["SIG" + text.upper().removeprefix("SIG")])
    except KeyError:
        raise Failure(f"{text!r} is no signal; write a name such as USR1, or a number") from None


def moment(text: str, *, is_past: bool = False) -> float:
    """Unix time. A time of day is its next occurrence, or today's if `is_past`."""
    now, word = time.time(), text.strip().lower()
    if offset := re.fullmatch(r"now(?:([+-][0-9]{1,9}) ?([a-z]*))?", word):
        steps = [seconds for unit, seconds in _STEPS.items() if unit.startswith(offset[2] or "s")]
        if steps:
            return now + int(offset[1] or 0) * steps[0]
    try:
        return _on_the_calendar(word, now, is_past)
    except (ValueError, OverflowError):
        raise Failure(f"{text!r} is no time; write now+2hours, 18:00, tomorrow or 2030-01-31T09:00") from None


def _on_the_calendar(word: str, now: float, is_past: bool) -> float:
    clock = re.search(r"(?:^|[t -])([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))? ?([ap]m)?$", word)
    date, hour, minute, second = word, 0, 0, 0
    if clock:
        date, hour, minute, second = word[: clock.start()], int(clock[1]), int(clock[2]), int(clock[3] or 0)
        hour = hour % 12 + (12 if clock[4] == "pm" else 0) if clock[4] else hour
    elif word in _HOURS:
        date, hour = "", _HOURS[word]
    if not word or hour > 24 or minute > 59 or second > 59:
        raise ValueError(word)
    year, month, day = time.localtime(now)[:3]
    has_year = True
    if date == "tomorrow":
        day += 1
    elif date not in ("", "today"):
        year, month, day, has_year = _date(date, year)
    at = time.mktime((year, month, day, hour, minute, second, 0, 0, -1))
    if at < now and not is_past and not date:
        return time.mktime((year, month, day + 1, hour, minute, second, 0, 0, -1))
    if not has_year and (at > now if is_past else at < now - 86400):
        return time.mktime((year + (-1 if is_past else 1), month, day, hour, minute, second, 0, 0, -1))
    return at


def _date(text: str, this_year: int) -> tuple[int, int, int, bool]:
    for form in _DATES:
        has_year = "y" in form.lower()
        if text.isdigit() and len(text) != len(form):  # strptime would read 1231 as 1 February 2031.
            continue
        try:
            found = time.strptime(text, form) if has_year else time.strptime(f"{text} {this_year}", f"{form} %Y")
        except ValueError:
            continue
        return found.tm_year, found.tm_mon, found.tm_mday, has_year
    raise ValueError(text)


def duration(seconds: float | None, *, is_short: bool = False) -> str:
    """As 01:02:03 or 1-00:00:00. The short form has no leading zeros, as in 2:03."""
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}-{hours % 24:02}:{minute:02}:{second:02}"
    if not is_short:
        return f"{hours:02}:{minute:02}:{second:02}"
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def size(amount: int, unit: str | None = None) -> str:
    """Bytes in that unit, or in the largest of which they are a whole number, from M on."""
    if unit:
        scaled = amount / 1024 ** ("KMGTP".index(unit) + 1)
        return f"{scaled:.0f}{unit}" if scaled.is_integer() else f"{scaled:.2f}{unit}"
    amount, place = -(-amount // MIB), 1
    while amount and amount % 1024 == 0 and place < len(_UNITS) - 1:
        amount, place = amount // 1024, place + 1
    return f"{amount}{_UNITS[place]}" if amount else "0"


def stamp(at: float | None, unknown: str = "Unknown") -> str:
    return unknown if at is None else time.strftime(_STAMP, time.localtime(at))
