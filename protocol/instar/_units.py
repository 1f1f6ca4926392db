"""Durations, sizes and signals as people write them, for the config and the command line alike."""

import re

UNLIMITED = float("inf")
MAX_SECONDS = 100 * 365 * 86400
MAX_BYTES = 2**62
MAX_INSTANCES = 1024
MAX_RETRIES = 1000
MAX_SCRIPT_BYTES = 1 << 20
_MAX_LENGTH = 64

_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_PART = _NUMBER + r" *(ms|[wdhms]) *"
_CLOCK = r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])"
_POWERS = "BKMGTP"


def parse_duration(text: str) -> float:
    """Seconds, or `UNLIMITED`. Raises ValueError, with the fix."""
    text = text.strip()
    if text == "unlimited":
        return UNLIMITED
    if text == "0":
        return 0.0
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a duration has at most {_MAX_LENGTH} characters")
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} has no unit: write {text}s for seconds or {text}m for minutes")
    if match := re.fullmatch(r"([0-9]+):([0-9]+)", text):
        left, right = int(match[1]), int(match[2])
        raise ValueError(f"{text} is ambiguous: write {left}m{right}s or {left}h{right}m")
    if match := re.fullmatch(_CLOCK, text):
        days, hours, minutes, rest = (int(part or 0) for part in match.groups())
        seconds = float(days * 86400 + hours * 3600 + minutes * 60 + rest)
    elif re.fullmatch(f"(?:{_PART})+", text):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
    else:
        raise ValueError(f"{text!r} is not a duration: write 90s, 5m, 1h30m, 2d, 01:30:00 or unlimited")
    if seconds > MAX_SECONDS:
        raise ValueError(f"{text} is more than 100 years: write unlimited")
    return seconds


def parse_size(text: str) -> int:
    """Bytes. Raises ValueError, with the fix."""
    text = text.strip()
    if text == "0":
        return 0
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a size has at most {_MAX_LENGTH} characters")
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} has no unit: write {text}M for mebibytes or {text}B for bytes")
    match = re.fullmatch(_NUMBER + r" *(B|[KMGTP](?:I?B)?)", text.upper())
    if not match:
        raise ValueError(f"{text!r} is not a size: write 512M or 1.5GiB")
    size = int(float(match[1]) * 1024 ** _POWERS.index(match[2][0]))
    if size > MAX_BYTES:
        raise ValueError(f"{text} is more than 4096P")
    return size


def parse_signal(text: str) -> int:
    import signal  # Slow to import, and few commands need it.

    name = "SIG" + text.upper().removeprefix("SIG")
    if name in signal.Signals.__members__:
        return int(signal.Signals[name])
    if text.isdecimal() and len(text) < 3 and 0 < int(text) <= signal.SIGRTMAX:
        return int(text)
    raise ValueError(f"{text!r} is not a signal: write a name such as TERM or USR1, or a number from 1 to 64")


def format_duration(seconds: float) -> str:
    """The two largest units, in a form that `parse_duration` reads."""
    if seconds == UNLIMITED:
        return "unlimited"
    if 0 < seconds < 0.9995:
        return f"{max(seconds * 1000, 0.01):.3g}ms"
    if seconds < 10:
        return f"{max(seconds, 0):.3g}s"
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, int(_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def format_size(size: float) -> str:
    power = 0
    while size >= 1024 and power < len(_POWERS) - 1:
        size, power = size / 1024, power + 1
    return f"{round(size, 1):g}{_POWERS[power]}"
