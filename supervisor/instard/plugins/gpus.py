"""The built-in plugin that offers GPUs: those in `[gpus] devices`, or else those of NVIDIA's driver."""

import os
import re
import stat
from pathlib import Path

from instard.plugin import Context, Gpu

NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")
_NVIDIA_MAJOR = 195


def setup(context: Context) -> None:
    known = discover(NVIDIA_GPUS)
    listed = context.options["devices"]
    for gpu in known if listed is None else [_describe(path, index, known) for index, path in enumerate(listed)]:
        context.add_gpu(gpu)


def discover(folder: Path) -> list[Gpu]:
    """The folders are named by PCI address, which is CUDA's order under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    gpus: list[Gpu] = []
    for path in sorted(folder.glob("*/information")):
        try:
            text = path.read_text(errors="replace")
        except OSError:
            continue
        minor = re.search(r"(?m)^Device Minor:\s+(\d+)", text)
        uuid = re.search(r"(?m)^GPU UUID:\s+(GPU-[0-9a-f-]+)\s*$", text)  # It is ??? until the GPU is first used.
        if minor and not re.search(r"(?m)^(GPU Excluded|Blacklisted):\s+Yes", text):
            gpus.append(
                Gpu(f"/dev/nvidia{minor[1]}", _NVIDIA_MAJOR, int(minor[1]), len(gpus), uuid[1] if uuid else None)
            )
    return gpus


def _describe(path: str, position: int, known: list[Gpu]) -> Gpu:
    for gpu in known:
        if gpu.name == os.path.realpath(path):
            return gpu
    try:
        info = os.stat(path)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    if not stat.S_ISCHR(info.st_mode):
        raise ValueError(f"{path} is not a character device")
    return Gpu(path, os.major(info.st_rdev), os.minor(info.st_rdev), position)
