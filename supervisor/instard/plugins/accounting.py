"""The plugin `accounting`: appends each finished job, array, task and step to a file, as one line of JSON."""

import os
from pathlib import Path

import msgspec
import trio

from instar.messages import Event
from instard.plugin import Context, SetupError

_RETRY_SECONDS = 5.0
_LONGEST_LINE = 4 << 20


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    path: str | None = None


class _Mark(msgspec.Struct, rename="camel"):
    cursor: int
    event_at: float


def setup(context: Context) -> None:
    options = msgspec.convert(dict(context.options), _Options)
    path = context.config_dir / options.path if options.path else context.state_dir / "jobs.jsonl"
    if options.path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise SetupError(f"cannot write to {path}; name a file in a folder that exists")
    last: _Mark | None = None

    async def record(event: Event) -> None:
        nonlocal last
        if event.job is None or event.job.finished_at is None:
            return
        line = {**msgspec.to_builtins(event.job), "cursor": event.cursor, "eventAt": event.at}
        while True:
            try:
                last = last or await trio.to_thread.run_sync(_last_mark, path)
                # After a crash some events come again. A new store starts its cursors afresh, but not the time.
                if event.cursor > last.cursor or event.at > last.event_at:
                    await trio.to_thread.run_sync(_append, path, msgspec.json.encode(line) + b"\n")
                return
            except OSError as error:
                context.log.error("cannot write %s: %s; trying again", path, error.strerror)
                await trio.sleep(_RETRY_SECONDS)

    context.on_event(record)


def _last_mark(path: Path) -> _Mark:
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_LINE, 0))
            return msgspec.json.decode(file.read().rstrip().rpartition(b"\n")[2], type=_Mark)
    except (FileNotFoundError, msgspec.DecodeError):
        return _Mark(0, 0)


def _append(path: Path, line: bytes) -> None:
    """Opened each time, so the file can be rotated. A line is written whole or not at all."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        if file.write(line) != len(line):
            file.truncate(size)
            raise OSError(0, "the disk is full")
