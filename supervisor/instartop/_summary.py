"""The top of the screen: the node, what is booked and used of it, by whom, and the last reconfigure."""

import collections
import time
from collections.abc import Callable

from msgspec import Struct
from rich.cells import cell_len

from instar import messages as m
from instartop import _text as text
from instartop._mirror import Mirror
from instartop._text import BAD, BOLD, CALM, FAINT, GOOD, WARY, Line, span

_GPU_WIDTH = 39
_MOST_NAMED = 20


class _Share(Struct):
    used: float | None = None  # None where nothing could be measured.
    booked: float = 0.0

    def add(self, used: float | None, booked: float | None) -> None:
        if used is not None:
            self.used = (self.used or 0) + used
        self.booked += booked or 0


def summary(mirror: Mirror, place: str, width: int, *, gpu_lines: int) -> list[Line]:
    status = mirror.status
    cpus, memory = _shares(mirror)
    total, free = status.total, status.free
    lines = [
        _title(mirror, place, width),
        _gauge("CPUs", cpus, total.cpus - free.cpus, total.cpus, text.cpus, width),
        _gauge("Memory", memory, total.memory_bytes - free.memory_bytes, total.memory_bytes, text.size, width),
        *_gpus(mirror, width, gpu_lines),
        *_last_reconfigure(mirror, width),
    ]
    troubles = [each for each in (status.drained, *status.problems) if each]
    if troubles:
        lines.append([span("Note   ", BOLD), span("; ".join(troubles), WARY)])
    return lines


def _title(mirror: Mirror, place: str, width: int) -> Line:
    load, rate = mirror.load, mirror.host_meter.rate
    right = ""
    if load:
        busy = "" if rate is None else f"CPU {min(rate / load.cpus, 1):.0%}, "
        right = f"whole host: {busy}memory {load.used_memory_bytes / load.memory_bytes:.0%}"
    name = text.cut(load.host if load else place, width // 3)
    left = f"  instar {mirror.status.version}  "
    if cell_len(name + left + right) > width:
        left = "  "
    if cell_len(name + left + right) > width:
        right = right.removeprefix("whole host: ")
    return [span(name, BOLD), span(left), span(text.cell(right, width - cell_len(name + left), right=True))]


def _shares(mirror: Mirror) -> tuple[dict[str, _Share], dict[str, _Share]]:
    """Of the CPUs and of the memory, by user. Services have limits, but book neither."""
    cpus, memory = collections.defaultdict[str, _Share](_Share), collections.defaultdict[str, _Share](_Share)
    for entry in mirror.entries.values():
        if entry.holds_resources:
            job = entry.job
            who, limits = ("services", m.Limits()) if job.service else (job.user, job.limits)
            cpus[who].add(entry.cpus, limits.cpus)
            memory[who].add(entry.memory, limits.memory_bytes)
    return cpus, memory


def _bar(used: float, booked: float, total: float, width: int) -> Line:
    solid, shaded = (min(round(width * amount / total), width) if total else 0 for amount in (used, booked))
    shaded = max(shaded - solid, 0)
    return [span("█" * solid, GOOD), span("▒" * shaded, CALM), span("·" * (width - solid - shaded), FAINT)]


def _gauge(
    label: str, shares: dict[str, _Share], booked: float, total: float, show: Callable[[float], str], width: int
) -> Line:
    measured = [share.used for share in shares.values() if share.used is not None]
    used = sum(measured) if measured or not shares else None
    largest = sorted(shares.items(), key=lambda item: (-item[1].booked, -(item[1].used or 0), item[0]))
    whom = [
        f"{who} {text.used_of(share.used, share.booked, show, unknown='?')}"
        for who, share in largest[:_MOST_NAMED]
        if share.booked or share.used is not None
    ]
    figures = f" {'?' if used is None else show(used):>4} used {show(booked):>4} booked of {show(total):<4}  "
    bar = _bar(used or 0, booked, total, width // 8)
    return [span(f"{label:<7}", BOLD), *bar, span(figures), span(", ".join(whom))]


def _gpus(mirror: Mirror, width: int, most_lines: int) -> list[Line]:
    status = mirror.status
    gpus = mirror.load.gpus if mirror.load else _gpus_of_jobs(mirror)
    if not gpus and not status.total.gpus:
        return []
    shares = collections.defaultdict[str, _Share](_Share)
    for gpu in gpus:
        holder = gpu.service or gpu.user
        if holder or gpu.busy:
            shares[holder or "not booked"].add(gpu.busy, 1 if holder else 0)
    gauge = _gauge("GPUs", shares, status.total.gpus - status.free.gpus, status.total.gpus, text.cpus, width)
    across = max(width // _GPU_WIDTH, 1)
    cells = [_gpu_cell(gpu) for gpu in gpus]
    if len(cells) > across * most_lines:
        shown = across * most_lines - 1
        cells[shown:] = [[span(f" and {len(cells) - shown} more", FAINT)]]
    rows = (cells[first : first + across] for first in range(0, len(cells), across))
    return [gauge, *([piece for each in row for piece in text.fit(each, width // across)] for row in rows)]


def _gpus_of_jobs(mirror: Mirror) -> list[m.GpuLoad]:
    """All that a daemon without GetLoad tells."""
    jobs = [entry.job for entry in mirror.entries.values() if entry.holds_resources]
    gpus = [m.GpuLoad(device, job.id, job.user, job.service) for job in jobs for device in job.gpu_devices]
    return sorted(gpus, key=lambda gpu: gpu.device)


def _gpu_cell(gpu: m.GpuLoad) -> Line:
    figures = ""
    if gpu.busy is not None:
        figures += f"{gpu.busy:>4.0%} "
    if gpu.used_memory_bytes is not None and gpu.memory_bytes:
        figures += f"{text.size(gpu.used_memory_bytes):>4}/{text.size(gpu.memory_bytes)} "
    holder = f"service {gpu.service}" if gpu.service else gpu.job and f"job {gpu.job}, {gpu.user}"
    name = span(f" {gpu.device.rpartition('/')[2]:<7} ", FAINT)
    return [name, span(figures), span(holder) if holder else span("free", GOOD)]


def _last_reconfigure(mirror: Mirror, width: int) -> list[Line]:
    line = [span("Config ", BOLD), span(f"generation {mirror.status.generation}")]
    if not mirror.attempts:
        return [line]
    latest = mirror.attempts[-1]
    reconfigures = [each for each in mirror.attempts if each.trigger not in ("start", "restart")]
    if latest.trigger == "restart":
        line.append(span(f"; daemon restarted {_ago(latest)}", WARY))
    elif latest.trigger == "start" and reconfigures:
        line.append(span(f"; daemon started {_ago(latest)}"))
    if not reconfigures:
        return [line]
    last, what = reconfigures[-1], "reconfigure"
    if last is not latest:  # Each start has made a generation of its own since.
        what = f"generation {last.generation}" if last.verdict == "applied" else "earlier reconfigure"
    verdict = "under way, begun" if last.verdict == "pending" else last.verdict.replace("_", " ")
    by = "" if last.user == "-" else f" by {last.user}"
    line += [span(f"; {what} "), span(verdict, text.style_of(last.verdict)), span(f" {_ago(last)}{by}")]
    if last.verdict != "rolled_back":
        keys = ", ".join(change.key for change in last.changes)
        return [[*line, span(f": {keys}" if keys else "")]]
    cause = text.first_line(last.message)
    whole = [*line, span(f": {cause}", BAD)]
    if sum(piece.cell_length for piece in whole) <= width:
        return [whole]
    return [line, [span("Cause  ", BOLD), span(text.with_pointer(cause, "instar history", width - 7), BAD)]]


def _ago(attempt: m.Attempt) -> str:
    return f"{text.age(max(time.time() - attempt.started_at, 0))} ago"
