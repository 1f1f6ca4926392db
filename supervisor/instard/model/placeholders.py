"""What a run fills in, in the names of its files and in its `run_env`."""

import re

from instard.model.job import Record

_NAMED = r"%\{(id|number|array|index|restarts|gpus)(?::([1-9]|10))?\}"
_IN_PATHS = re.compile(f"%%|%j|%a|{_NAMED}")
_IN_VARIABLES = re.compile(f"%%|{_NAMED}")
_SHORT = {"%j": "id", "%a": "index"}


def _value(name: str, record: Record) -> str:
    job = record.job
    own = job.id.partition(".")[0]
    if name == "id":
        return job.id
    if name == "number":
        return str(job.number or own)
    if name == "array":
        return own.partition("_")[0]
    if name == "index":
        return "" if job.array_index is None else str(job.array_index)
    if name == "restarts":
        return str(record.run.number - 1 or "")
    return record.run.gpu_env.get("CUDA_VISIBLE_DEVICES", "")


def _fill(syntax: re.Pattern[str], text: str, record: Record) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%"
        value = _value(match[1] or _SHORT[match[0]], record)
        return value and value.zfill(int(match[2] or 0))

    return syntax.sub(replacement, text) if "%" in text else text


def fill_path(pattern: str, record: Record) -> str:
    return _fill(_IN_PATHS, pattern, record)


def with_run_env(env: dict[str, str], run_env: dict[str, str], record: Record) -> dict[str, str]:
    """A variable that comes out empty is unset."""
    filled = {name: _fill(_IN_VARIABLES, text, record) for name, text in run_env.items()}
    return {name: value for name, value in (env | filled).items() if value or name not in filled}


def differs_by_task(pattern: str) -> bool:
    return any(match[0] in _SHORT or match[1] in ("id", "number", "index") for match in _IN_PATHS.finditer(pattern))


def has_named(pattern: str) -> bool:
    return any(match[1] for match in _IN_PATHS.finditer(pattern))
