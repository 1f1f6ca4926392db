"""The exit status that stands for a finished job."""

_TIMED_OUT = 124
_UNKNOWN = 125
_FIXED = {"succeeded": 0, "timeout": _TIMED_OUT, "lost": _UNKNOWN}
_FALLBACK = {"cancelled": 128 + 15, "oom": 128 + 9}


def exit_status(state: str, exit_code: int | None, signal: int | None) -> int:
    """Never 0 unless it succeeded, also if it exited 0 on SIGTERM or outlived a child's OOM."""
    if state in _FIXED:
        return _FIXED[state]
    if signal:
        return 128 + signal
    return exit_code or _FALLBACK.get(state, _UNKNOWN)
