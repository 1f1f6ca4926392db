"""How busy the GPUs are. Asking a driver can take seconds or hang, so this is for a thread."""

import subprocess
from pathlib import Path

from msgspec import Struct

from instard.cgroups.files import read_words
from instard.gpus.stock import Stock

_NVIDIA_SMI = (
    "nvidia-smi",
    "--query-gpu=uuid,utilization.gpu,memory.used,memory.total",
    "--format=csv,noheader,nounits",
)
_DRM = Path("/sys/class/drm")
_PATIENCE_SECONDS = 30
_MEBIBYTE = 1 << 20


class Reading(Struct, frozen=True):
    percent: int | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None


def read(stock: Stock) -> dict[str, Reading]:
    """By key, for those whose driver tells."""
    gpus = stock.numbered | stock.bookable
    readings = {key: _read_amd(gpu.minor) for key, gpu in gpus.items() if gpu.vendor == "amd"}
    nvidia = {key: gpu for key, gpu in gpus.items() if gpu.vendor == "nvidia"}
    by_uuid = _ask_nvidia() if nvidia else {}
    # A UUID is unknown until the GPU is first used. nvidia-smi lists those that we may open, in the same order.
    in_order = dict(zip(nvidia, by_uuid, strict=True)) if len(nvidia) == len(by_uuid) else {}
    for key, gpu in nvidia.items():
        if reading := by_uuid.get(gpu.uuid or in_order.get(key, "")):
            readings[key] = reading
    return readings


def _number(text: str, unit: int = 1) -> int | None:
    """nvidia-smi says [N/A] for what a card does not measure."""
    return int(text) * unit if text.isdecimal() else None


def _ask_nvidia() -> dict[str, Reading]:
    try:
        said = subprocess.run(_NVIDIA_SMI, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    rows = (line.split(", ") for line in said.stdout.decode(errors="replace").splitlines())
    return {
        row[0]: Reading(_number(row[1]), _number(row[2], _MEBIBYTE), _number(row[3], _MEBIBYTE))
        for row in rows
        if len(row) == 4
    }


def _read_amd(minor: int) -> Reading:
    folder = str(_DRM / f"renderD{minor}/device")
    files = ("gpu_busy_percent", "mem_info_vram_used", "mem_info_vram_total")
    return Reading(*(_number("".join(read_words(folder, file))) for file in files))
