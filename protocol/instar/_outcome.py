"""The exit status that stands for a finished job."""

_TIMED_OUT, _UNKNOWN = 124, 125
_BY_STATE = {"cancelled": 128 + 15, "oom": 128 + 9}


def exit_status(state: str, exit_code: int | None, signal: int | None) -> int:
    """Never 0 unless it succeeded, also if it exited 0 on SIGTERM or outlived a child's OOM."""
    if state in ("succeeded", "timeout", "lost"):
        return {"succeeded": 0, "timeout": _TIMED_OUT, "lost": _UNKNOWN}[state]
    return 128 + signal if signal else exit_code or _BY_STATE.get(state, _UNKNOWN)
