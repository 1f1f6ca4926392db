"""logs."""

from __future__ import annotations

import argparse
import binascii
import os
import select
import time

from instar.text import to_wire
from instarctl import values
from instarctl.output import complain, print_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel


_LONGEST_LINE = 1 << 16


def logs_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="go on until the job ends")
    add("--stderr", action="store_true", help="its stderr alone; by default a job's stdout, and both of a service")
    add("-n", "--tail", type=values.number(int, 0), metavar="N", help="start N lines from the end")
    add("--since", type=values.past_moment, metavar="WHEN", help="such as 10m, or 2030-01-31T09:00")
    add("-t", "--timestamps", action="store_true", help="put the time before each line")
    add("id", type=to_wire, metavar="ID")


def logs(channel: Channel, options: argparse.Namespace) -> None:
    stream = "stderr" if options.stderr else "both" if options.id[:1].isalpha() else "stdout"
    asked = {"follow": options.follow, "tail": options.tail, "sinceAt": options.since, "timestamps": options.timestamps}
    copy_logs(channel, as_json=options.json, id=options.id, stream=stream, **asked)


def copy_logs(channel: Channel, *, as_json: bool, **request: Any) -> bool:
    """Whether nothing was missing."""
    is_whole, in_line = True, dict[int, bool]()
    is_shared, partial = request["id"][:1].isalpha(), dict[tuple[int, str], tuple[bytes, float]]()

    def show(fd: int, data: bytes, at: float) -> None:
        if data:
            write_all(fd, _stamped(data, at, in_line.get(fd, False)) if request.get("timestamps") else data)
            in_line[fd] = not data.endswith(b"\n")

    for chunk in channel.stream("Logs", **request):
        is_whole &= not chunk["gap"]
        if as_json:
            if chunk["data"] or chunk["gap"]:
                print_json(chunk)
        elif chunk["gap"]:
            complain(f"older output of {request['id']} is gone, as its log is capped")
            partial.clear()
        elif data := binascii.a2b_base64(chunk["data"]):
            fd = 2 if chunk["stream"] == "stderr" and request["stream"] == "both" else 1
            if is_shared:  # Whole lines, so that one instance does not cut into another's.
                data = partial.pop((fd, chunk["id"]), (b"", 0))[0] + data
                if len(rest := data.rpartition(b"\n")[2]) < _LONGEST_LINE and rest:
                    data, partial[fd, chunk["id"]] = data[: -len(rest)], (rest, chunk["at"])
            show(fd, data, chunk["at"])
    for (fd, _), (data, at) in partial.items():
        show(fd, data, at)
    return is_whole


def _stamped(data: bytes, at: float, in_line: bool) -> bytes:
    stamp = time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(at % 1 * 1000):03}%z ", time.localtime(at)).encode()
    return (b"" if in_line else stamp) + data[:-1].replace(b"\n", b"\n" + stamp) + data[-1:]


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
