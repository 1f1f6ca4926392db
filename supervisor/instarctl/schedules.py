"""schedules, and starting one by hand."""

from __future__ import annotations

import argparse

from instar.errors import CallError
from instarctl.output import moment, print_json, print_table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel


def schedules(channel: Channel, options: argparse.Namespace) -> None:
    reply = channel.call("ListSchedules")
    if options.json:
        print_json(reply)
    else:
        heads = ("NAME", "CRON", "TIMEZONE", "NEXT", "LAST", "JOB", "STATE", "SKIPPED")
        print_table(heads, map(_row, reply["schedules"]), fit=False)


def _row(each: dict[str, Any]) -> tuple[object, ...]:
    times = (when and moment(when) for when in (each["nextAt"], each["lastAt"]))
    return each["name"], each["cron"], each["timezone"], *times, each["lastId"], each["lastState"], each["skipped"]


def schedules_among(channel: Channel, names: list[str]) -> list[str]:
    try:
        known = {each["name"] for each in channel.call("ListSchedules")["schedules"]}
    except CallError as error:
        if not error.name.endswith(".MethodNotFound"):
            raise
        return []  # The first release has none.
    return [name for name in dict.fromkeys(names) if name in known]


def start_schedule(channel: Channel, name: str, *, as_json: bool) -> None:
    reply = channel.call("StartSchedule", name=name)
    if as_json:
        print_json(reply)
    else:
        print(reply["id"], flush=True)
