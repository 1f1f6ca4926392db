"""The values of options, as argparse types, and the limit options that three commands share."""

from __future__ import annotations

import argparse
import re

from instar._units import MAX_SECONDS, UNLIMITED, parse_duration, parse_signal, parse_size
from instar.text import printable, to_wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def check(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(printable(str(error))) from None

    return check


def _finite(text: str) -> float:
    if (seconds := parse_duration(text)) == UNLIMITED:
        raise ValueError("this cannot be unlimited")
    return seconds


def _past_moment(text: str) -> float:
    import datetime
    import time

    if text.count("-") < 2 and text[:1].isdigit():
        return max(time.time() - _finite(text), 0)
    try:
        return max(datetime.datetime.fromisoformat(text).timestamp(), 0)
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{text!r} is not a time: write 10m, 2030-01-31 or 2030-01-31T09:00") from None


def _begin(text: str) -> dict[str, float]:
    """A duration is sent as it is, so that a retry with the same key is the same request."""
    import datetime
    import time

    try:
        if text == "now":
            return {"beginSeconds": 0}
        if re.fullmatch(r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2})?", text):
            now = datetime.datetime.now()
            today = datetime.datetime.combine(now, datetime.time.fromisoformat(text.zfill(len(text) // 3 * 3 + 2)))
            return {"beginAt": (today if today > now else today + datetime.timedelta(1)).timestamp()}
        if text.count("-") < 2:
            return {"beginSeconds": _finite(text.removeprefix("now").removeprefix("+"))}
        when = datetime.datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{text!r} is not a time: write a delay such as 2h, or 18:00, or 2030-01-31T09:00") from None
    if when > time.time() + MAX_SECONDS:
        raise ValueError(f"{text} is over 100 years away; use --hold")
    return {"beginAt": max(when, 0)}


def _axis(text: str) -> tuple[str, list[str]]:
    name, listed = _pair(text)
    axis = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listed)]
    if not all(axis):
        raise ValueError(f"{text!r} has an empty value; write NAME=A,B, and \\, for a comma in a value")
    return name, axis


def _array_limit(text: str) -> int:
    if not re.fullmatch(r"%?[1-9][0-9]{0,6}", text):
        raise ValueError(f"expected how many tasks run at once, as in %4, not {text!r}")
    return int(text.removeprefix("%"))


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError(f"expected NAME=VALUE, not {text!r}")
    return to_wire(name), to_wire(value)


def _warning(text: str) -> tuple[int, float]:
    signal, at, lead = text.partition("@")
    if not at:
        raise ValueError(f"expected a signal and how long before the time limit, as in USR1@5m, not {text!r}")
    return parse_signal(signal), _finite(lead)


def _rlimit(text: str) -> tuple[str, str]:
    from instar._rlimits import parse_rlimit

    name, value = _pair(text)
    name = name.lower()
    parse_rlimit(name, value)
    return name, value


def number(kind: type[int] | type[float], least: float, most: float = 2**62) -> Callable[[str], Any]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
            if least <= value <= most:
                return value
        except ValueError:
            pass
        bounds = f"from {least} to {most}" if most < 2**62 else f"of {least} or more"
        raise ValueError(f"expected a {'whole ' if kind is int else ''}number {bounds}, not {text!r}")

    return _checked(parse)


duration = _checked(parse_duration)
finite_duration = _checked(_finite)
past_moment = _checked(_past_moment)
begin = _checked(_begin)
axis = _checked(_axis)
array_limit = _checked(_array_limit)
size = _checked(parse_size)
pair = _checked(_pair)
rlimit = _checked(_rlimit)
signal_number = _checked(parse_signal)
warning = _checked(_warning)


def add_limits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("limits").add_argument
    add("--time", type=duration, metavar="D", help="end it after this long: 90s, 1h30m, 2d, unlimited")
    add("--memory", type=size, metavar="SIZE", help="memory to book and cap it to: 512M, 1.5GiB")
    add("--swap", type=size, metavar="SIZE", help="swap that it may use on top of --memory; default: 0")
    add("--cpus", type=number(float, 0.01, 10**6), metavar="N", help="CPUs to book and cap it to; fractions too")
    add("--cpuset", type=to_wire, metavar="LIST", help="run on these CPUs only: 0-3,8")
    add(
        "--max-pids",
        "--pids",
        type=number(int, 1, 4194304),
        metavar="N",
        help="the most processes and threads it may have",
    )
    add(
        "--priority",
        type=number(int, -(10**6), 10**6),
        metavar="N",
        help="a higher one starts first; only admins raise it",
    )


def limits(options: argparse.Namespace) -> dict[str, Any]:
    time_limit = {"unlimitedTime": True} if options.time == UNLIMITED else {"timeSeconds": options.time}
    asked = {
        **time_limit,
        "memoryBytes": options.memory,
        "swapBytes": options.swap,
        "cpus": options.cpus,
        "cpuset": options.cpuset,
        "maxPids": options.max_pids,
        "priority": options.priority,
    }
    return {name: value for name, value in asked.items() if value is not None}
