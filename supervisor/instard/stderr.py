"""Our own log lines. A reader that has stalled costs lines, never a stall of ours."""

import os
import select
import time

_dropped = 0


def say(source: str, level: str, message: str) -> None:
    global _dropped
    if _dropped:
        message += f" ({_dropped} earlier lines were dropped: nobody was reading)"
    safe = "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in message)
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S%z")
    text = f"{stamp} {level:<7} {source}[{os.getpid()}]: {safe.rstrip()}".replace("\n", "\n    ")
    data = text.encode() + b"\n"
    try:
        # A pipe that polls as writable takes PIPE_BUF bytes without blocking, and no more.
        while data and select.select([], [2], [], 0)[1]:
            data = data[os.write(2, data[: select.PIPE_BUF]) :]
    except OSError:
        pass
    _dropped = _dropped + 1 if data else 0
