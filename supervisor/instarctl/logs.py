"""logs."""

from __future__ import annotations

import argparse
import binascii
import os
import re
import time

from instar._stdio import prefixed, write_all
from instar.errors import InstarError
from instar.text import printable, to_wire
from instarctl import values
from instarctl.output import UsageError, complain, print_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from instar._channel import Channel


_LONGEST_LINE = 1 << 16
_LINE_WAIT_SECONDS = 0.4  # How long the start of a line waits for its rest.
_MOST_IDS = 64
_CAPPED = "its log is capped"
# A descriptor of ours, the id of the job whose output goes there, and its name if that comes before each line.
_Writer = tuple[int, str, str | None]


def logs_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="go on until the job ends")
    add(
        "--stderr",
        action="store_true",
        help="write only stderr. Without this, one job gives its stdout, "
        "and a service or several ids give both streams",
    )
    add("-n", "--tail", type=values.number(int, 0), metavar="N", help="start N lines from the end of each")
    add("--since", type=values.past_moment, metavar="WHEN", help="start at this time: 10m (ago), or 2030-01-31T09:00")
    add("--until", type=values.past_moment, metavar="WHEN", help="stop at this time, even with --follow")
    add("-g", "--grep", type=_pattern, metavar="PATTERN", help="only the lines that match this regular expression")
    add("--run", type=values.number(int, 1), metavar="N", help="only that run of a job; by default all")
    add("-t", "--timestamps", action="store_true", help="put the time before each line")
    add(
        "ids",
        nargs="+",
        type=to_wire,
        metavar="ID",
        help="jobs, services, instances or schedules; several are merged by time",
    )


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        problem = f"this is no regular expression: {error}; write \\ before a character that stands for itself"
        raise argparse.ArgumentTypeError(printable(problem)) from None


def logs(channel: Channel, options: argparse.Namespace) -> int:
    id, *also = dict.fromkeys(options.ids)
    if len(also) >= _MOST_IDS:
        raise UsageError(f"at most {_MOST_IDS} logs can be merged")
    if options.until is not None and options.until < (options.since or 0):
        raise UsageError("--until is before --since; a duration counts back from now")
    if options.stderr:
        stream = "stderr"
    elif also or id[:1].isalpha():
        stream = "both"
    else:
        stream = "stdout"
    asked = {
        "id": id,
        "also": also or None,
        "stream": stream,
        "follow": options.follow,
        "tail": options.tail,
        "sinceAt": options.since,
        "untilAt": options.until,
        "timestamps": options.timestamps,
        "run": options.run,
    }
    gaps = copy_logs(channel, as_json=options.json, as_lines=options.is_relayed, grep=options.grep, **asked)
    return int(any(reason != _CAPPED for reason in gaps))


def copy_logs(
    channel: Channel, *, as_json: bool, as_lines: bool = False, grep: re.Pattern[str] | None = None, **request: Any
) -> list[str]:
    """Returns the reason for each gap. `as_lines` is for a reader that shows nothing before a newline."""
    ids = [request["id"], *(request.get("also") or ())]
    gaps = []
    printer = _Printer(ids, as_lines=as_lines, has_stamps=bool(request.get("timestamps")))
    try:
        for chunk in _matches(channel, grep, request) if grep else channel.stream("Logs", **request):
            if chunk.get("gap"):
                gaps.append(chunk.get("reason") or _CAPPED)
            if as_json:
                if chunk["data"] or chunk["gap"]:
                    print_json(chunk)
            elif chunk.get("gap"):
                id = chunk.get("source") or ids[0]
                what = f"older output of {id} is gone" if gaps[-1] == _CAPPED else f"output of {id} is missing here"
                printer.interject(f"{what}, as {gaps[-1]}")
            elif chunk.get("data"):
                fd = 2 if chunk["stream"] == "stderr" and request["stream"] == "both" else 1
                printer.add((fd, chunk["id"], chunk.get("writer")), binascii.a2b_base64(chunk["data"]), chunk["at"])
            if request["follow"] and not grep:
                channel.wake_at = printer.show_overdue(chunk.get("at"))
    except InstarError:
        printer.show_pending()
        raise
    printer.show_pending()
    return gaps


def _matches(channel: Channel, pattern: re.Pattern[str], parameters: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from instar._search import Search

    search = Search(pattern, parameters)
    for request in search.requests():
        for reply in channel.stream("Logs", **request):
            yield from search.take(reply)
        yield from search.finish()


class _Printer:
    """Where several write, as a service's instances do, an unfinished line waits, or another could cut into it."""

    def __init__(self, ids: list[str], *, as_lines: bool, has_stamps: bool) -> None:
        self._waits_for_lines = len(ids) > 1 or ids[0][:1].isalpha() or as_lines
        self._width = max(len(f"{id}:0" if id[:1].isalpha() and ":" not in id else id) for id in ids)
        self._as_lines = as_lines
        self._has_stamps = has_stamps
        self._file = {1: 1, 2: 1 if os.path.sameopenfile(1, 2) else 2}
        self._in_line: dict[int, _Writer] = {}  # The writer that has left each file in the middle of a line.
        # Each writer's unfinished line, when that was written, and when it is due to be shown.
        self._pending: dict[_Writer, tuple[bytes, float, float]] = {}

    def add(self, writer: _Writer, data: bytes, at: float) -> None:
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

    def _show(self, writer: _Writer, data: bytes, at: float) -> None:
        if not data:
            return
        fd = writer[0]
        if self._as_lines:  # ClusterShell also drops whatever comes before a carriage return.
            data = b"".join(line + b"\n" for line in data.splitlines())
        before = self._in_line.pop(self._file[fd], None)
        if before and before != writer and self._waits_for_lines:
            write_all(before[0], b"\n")
            before = None
        write_all(fd, prefixed(data, self._prefix(writer[2], at), before is not None))
        if not data.endswith(b"\n"):
            self._in_line[self._file[fd]] = writer

    def _prefix(self, name: str | None, at: float) -> bytes:
        prefix = ""
        if name:
            self._width = max(self._width, len(name))
            prefix = f"{printable(name):<{self._width}} | "
        if self._has_stamps:
            prefix += time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(at % 1 * 1000):03}%z ", time.localtime(at))
        return prefix.encode()
