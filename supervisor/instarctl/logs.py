"""logs."""

from __future__ import annotations

import argparse
import binascii
import os
import select
import time

from instar.errors import InstarError
from instar.text import to_wire
from instarctl import values
from instarctl.output import complain, print_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel


_LONGEST_LINE = 1 << 16
_LINE_WAIT_SECONDS = 0.4  # How long the start of a line waits for its rest.
_CAPPED = "its log is capped"


def logs_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="go on until the job ends")
    add("--stderr", action="store_true", help="its stderr alone; by default a job's stdout, and both of a service")
    add("-n", "--tail", type=values.number(int, 0), metavar="N", help="start N lines from the end")
    add("--since", type=values.past_moment, metavar="WHEN", help="such as 10m, or 2030-01-31T09:00")
    add("-t", "--timestamps", action="store_true", help="put the time before each line")
    add("id", type=to_wire, metavar="ID")


def logs(channel: Channel, options: argparse.Namespace) -> int:
    if options.stderr:
        stream = "stderr"
    elif options.id[:1].isalpha():
        stream = "both"
    else:
        stream = "stdout"
    asked = {"follow": options.follow, "tail": options.tail, "sinceAt": options.since, "timestamps": options.timestamps}
    gaps = copy_logs(channel, as_json=options.json, as_lines=options.is_relayed, id=options.id, stream=stream, **asked)
    return int(any(reason != _CAPPED for reason in gaps))


def copy_logs(channel: Channel, *, as_json: bool, as_lines: bool = False, **request: Any) -> list[str]:
    """Returns the reason for each gap. `as_lines` is for a reader that shows nothing before a newline."""
    id = request["id"]
    gaps = []
    printer = _Printer(is_shared=id[:1].isalpha(), as_lines=as_lines, has_stamps=bool(request.get("timestamps")))
    try:
        for chunk in channel.stream("Logs", **request):
            if chunk.get("gap"):
                gaps.append(chunk.get("reason") or _CAPPED)
            if as_json:
                if chunk["data"] or chunk["gap"]:
                    print_json(chunk)
            elif chunk.get("gap"):
                what = f"older output of {id} is gone" if gaps[-1] == _CAPPED else f"output of {id} is missing here"
                printer.interject(f"{what}, as {gaps[-1]}")
            elif chunk.get("data"):
                fd = 2 if chunk["stream"] == "stderr" and request["stream"] == "both" else 1
                printer.add((fd, chunk["id"]), binascii.a2b_base64(chunk["data"]), chunk["at"])
            if request["follow"]:
                channel.wake_at = printer.show_overdue(chunk.get("at"))
    except InstarError:
        printer.show_pending()
        raise
    printer.show_pending()
    return gaps


class _Printer:
    """A service's instances share its log, so an unfinished line waits a moment, or another could cut into it.

    A writer is a descriptor of ours and the id of the instance whose output goes there.
    """

    def __init__(self, *, is_shared: bool, as_lines: bool, has_stamps: bool) -> None:
        self._waits_for_lines = is_shared or as_lines
        self._as_lines = as_lines
        self._has_stamps = has_stamps
        self._file = {1: 1, 2: 1 if os.path.sameopenfile(1, 2) else 2}
        self._in_line: dict[int, tuple[int, str]] = {}  # The writer that has left each file in the middle of a line.
        # Each writer's unfinished line, when that was written, and when it is due to be shown.
        self._pending: dict[tuple[int, str], tuple[bytes, float, float]] = {}

    def add(self, writer: tuple[int, str], data: bytes, at: float) -> None:
        if not self._waits_for_lines:
            self._show(writer, data, at)
            return
        pending, pending_at, due = self._pending.pop(writer, (b"", at, time.monotonic() + _LINE_WAIT_SECONDS))
        lines, newline, rest = (pending + data).rpartition(b"\n")
        if newline:
            self._show(writer, lines + newline, at)
            pending_at = at
            due = time.monotonic() + _LINE_WAIT_SECONDS
        if len(rest) >= _LONGEST_LINE or self._in_line.get(self._file[writer[0]]) == writer:
            self._show(writer, rest, pending_at)
        elif rest:
            self._pending[writer] = (rest, pending_at, due)

    def show_overdue(self, read_up_to: float | None) -> float | None:
        """Returns when the next line is due. While we are behind the log, the rest of a line may be on its way."""
        for writer, (data, at, due) in list(self._pending.items()):
            if due <= time.monotonic() and (read_up_to is None or read_up_to > at + _LINE_WAIT_SECONDS):
                del self._pending[writer]
                self._show(writer, data, at)
        return min((due for _, _, due in self._pending.values()), default=None)

    def show_pending(self) -> None:
        for writer, (data, at, _) in self._pending.items():
            self._show(writer, data, at)
        self._pending.clear()

    def interject(self, message: str) -> None:
        self.show_pending()
        for file in list(self._in_line):
            # In a file of its own, a job's stdout stays as it was written.
            if self._waits_for_lines or file == self._file[2]:
                write_all(self._in_line.pop(file)[0], b"\r\n" if os.isatty(file) else b"\n")
        complain(message)
        if os.isatty(2):
            write_all(2, b"\r")  # The terminal may be in raw mode.

    def _show(self, writer: tuple[int, str], data: bytes, at: float) -> None:
        if not data:
            return
        fd = writer[0]
        if self._as_lines:  # ClusterShell also drops whatever comes before a carriage return.
            data = b"".join(line + b"\n" for line in data.splitlines())
        before = self._in_line.pop(self._file[fd], None)
        if before and before != writer and self._waits_for_lines:
            write_all(before[0], b"\n")
            before = None
        write_all(fd, _stamped(data, at, before is not None) if self._has_stamps else data)
        if not data.endswith(b"\n"):
            self._in_line[self._file[fd]] = writer


def _stamped(data: bytes, at: float, in_line: bool) -> bytes:
    stamp = time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(at % 1 * 1000):03}%z ", time.localtime(at)).encode()
    return (b"" if in_line else stamp) + data[:-1].replace(b"\n", b"\n" + stamp) + data[-1:]


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
