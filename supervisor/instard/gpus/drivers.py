"""What the drivers say: which GPUs there are, in the order in which CUDA and ROCm number them."""

import os
import re
from pathlib import Path

from instard.cgroups.devices import DRM_MAJOR, NVIDIA_MAJOR
from instard.cgroups.files import read_words
from instard.plugin import Gpu

NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")
AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_NVIDIA_MODPROBE = "/usr/bin/nvidia-modprobe"


def discover(folder: Path) -> list[Gpu]:
    """NVIDIA's. The folders are named by PCI address, which is CUDA's order under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    gpus: list[Gpu] = []
    for path in sorted(folder.glob("*/information")):
        try:
            text = path.read_text(errors="replace")
        except OSError:
            continue
        minor = re.search(r"(?m)^Device Minor:\s+(\d+)", text)
        match = re.search(r"(?m)^GPU UUID:\s+(GPU-[0-9a-f-]+)\s*$", text)  # It is ??? until the GPU is first used.
        if minor and not re.search(r"(?m)^(GPU Excluded|Blacklisted):\s+Yes", text):
            uuid = match[1] if match else None
            gpus.append(Gpu(f"/dev/nvidia{minor[1]}", NVIDIA_MAJOR, int(minor[1]), len(gpus), uuid, "nvidia"))
    return gpus


def discover_amd(folder: Path) -> list[Gpu]:
    """ROCm goes by the number of the topology's node. The kernel hides a node whose device our cgroup may not open."""
    gpus: list[Gpu] = []
    for number in sorted(int(name) for name in entries(folder) if name.isdigit()):
        words = read_words(str(folder), f"{number}/properties")
        values = {key: int(value) for key, value in zip(words[::2], words[1::2], strict=False) if value.isdigit()}
        if minor := values.get("drm_render_minor"):  # A CPU's node has 0.
            uuid = f"GPU-{values['unique_id']:016x}" if values.get("unique_id") else None
            gpus.append(Gpu(f"/dev/dri/renderD{minor}", DRM_MAJOR, minor, len(gpus), uuid, "amd"))
    return gpus


def nvidia_nodes() -> list[Gpu]:
    """For a sandbox that has the nodes but hides the driver's files. The order of the minors is a guess at the bus."""
    matches = (re.fullmatch(r"nvidia([0-9]+)", name) for name in entries(Path("/dev")))
    minors = sorted(int(match[1]) for match in matches if match)
    return [
        Gpu(f"/dev/nvidia{minor}", NVIDIA_MAJOR, minor, index, None, "nvidia") for index, minor in enumerate(minors)
    ]


def why_closed(gpu: Gpu) -> str | None:
    """access(2) asks the devices cgroup too. Opening the node would wake the GPU, which can take seconds."""
    if not os.path.exists(gpu.name):
        return None if gpu.vendor == "nvidia" and _cuda_makes_nodes() else "it does not exist"
    if not os.access(gpu.name, os.R_OK | os.W_OK):
        return "instard may not open it"
    if gpu.vendor == "amd" and not os.access("/dev/kfd", os.R_OK | os.W_OK):
        return "ROCm needs /dev/kfd too, which instard cannot open"
    return None


def _cuda_makes_nodes() -> bool:
    """On a host, CUDA has nvidia-modprobe make them on first use. A container's /dev is a plain tmpfs."""
    if not os.path.exists(_NVIDIA_MODPROBE):
        return False
    mounts = Path("/proc/self/mounts").read_text(errors="replace")
    return re.findall(r"(?m)^\S+ /dev (\S+)", mounts)[-1:] == ["devtmpfs"]


def entries(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
