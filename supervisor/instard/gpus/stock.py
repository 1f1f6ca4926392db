"""Which GPUs the queue may book: what the drivers and the plugins offer, as `[gpus]` and `jobs.deny_devices` allow."""

import contextlib
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from instard.cgroups import devices
from instard.gpus import drivers
from instard.plugin import Gpu


class Stock(Struct, frozen=True):
    """A key is a device's numbers, as in "c 195:0", which stay the same when the config is reordered."""

    bookable: dict[str, Gpu] = {}
    numbered: dict[str, Gpu] = {}  # All that a driver has and jobs could open, bookable or not, in its order.
    denied: dict[str, Gpu] = {}
    awaited: dict[str, str] = {}  # For each path that would be bookable: why it is not.
    awaited_keys: list[str] = []  # Of those, where the numbers are known, so that they are fenced before they come.


def key_of(gpu: Gpu) -> str:
    return f"c {gpu.major}:{gpu.minor}"


def survey(listed: Sequence[str] | None, deny: Sequence[str], offered: Mapping[str, Gpu]) -> Stock:
    """`offered` are the plugins' GPUs, which we take on trust."""
    nvidia, amd = drivers.discover(drivers.NVIDIA_GPUS), drivers.discover_amd(drivers.AMD_NODES)
    known = [*(nvidia or drivers.nvidia_nodes()), *amd]
    closed = {key_of(gpu): why for gpu in known if (why := drivers.why_closed(gpu))}
    numbered = {key_of(gpu): gpu for gpu in known if key_of(gpu) not in closed}
    wanted: list[Gpu] = []
    awaited: dict[str, str] = {}
    if listed is None:
        # Beside NVIDIA's cards, AMD's is mostly the processor's own graphics, which nobody means by --gpus.
        wanted += nvidia if numbered.keys() & map(key_of, nvidia) else [*nvidia, *amd]
    for position, path in enumerate(listed or ()):
        try:
            wanted.append(_describe(path, position, known))
        except OSError as error:
            awaited[path] = "it does not exist" if isinstance(error, FileNotFoundError) else str(error.strerror)

    denied_keys, denied_paths = _keys(deny), {os.path.realpath(path) for path in deny}
    everything = {key_of(gpu): gpu for gpu in (*known, *wanted)} | dict(offered)
    denied = {key: gpu for key, gpu in everything.items() if key in denied_keys or gpu.name in denied_paths}
    awaited = {path: why for path, why in awaited.items() if os.path.realpath(path) not in denied_paths}
    awaited_keys, bookable = _keys(list(awaited)), {}
    for gpu in wanted:
        key = key_of(gpu)
        if key in closed and key not in denied:
            awaited[gpu.name] = closed[key]
            awaited_keys.append(key)
        elif key not in denied:
            bookable[key] = gpu
    bookable |= {key: gpu for key, gpu in offered.items() if key not in denied}
    return Stock(bookable, numbered, denied, awaited, [key for key in awaited_keys if key not in bookable])


def fingerprint(paths: Sequence[str]) -> object:
    """Differs when a survey might. It reads no file of a driver's, as that wakes a sleeping GPU."""
    nodes = [f"/dev/{name}" for name in drivers.entries(Path("/dev")) if name.startswith(("nvidia", "kfd"))]
    nodes += (f"/dev/dri/{name}" for name in drivers.entries(Path("/dev/dri")))
    access = [(path, os.path.exists(path), os.access(path, os.R_OK | os.W_OK)) for path in (*paths, *nodes)]
    return sorted(drivers.NVIDIA_GPUS.glob("*/information")), sorted(drivers.AMD_NODES.glob("*/properties")), access


def _keys(paths: Sequence[str]) -> list[str]:
    keys = []
    for path in paths:
        with contextlib.suppress(OSError):
            keys += ["{} {}:{}".format(*device) for device in devices.identify([path])]
    return keys


def _describe(path: str, position: int, known: list[Gpu]) -> Gpu:
    for gpu in known:
        if gpu.name == os.path.realpath(path):
            return gpu
    info = os.stat(path)
    if not stat.S_ISCHR(info.st_mode):
        raise OSError(0, "it is not a character device")
    plain = Gpu(path, os.major(info.st_rdev), os.minor(info.st_rdev), position)
    if not os.access(path, os.R_OK):
        raise OSError(0, "instard may not open it")
    return next((gpu for gpu in known if key_of(gpu) == key_of(plain)), plain)


def check_listed(listed: Sequence[str]) -> None:
    """Raises ValueError for what no waiting would mend."""
    seen = set()
    for path in listed:
        if os.path.exists(path) and not stat.S_ISCHR(os.stat(path).st_mode):
            raise ValueError(f"{path} is not a character device")
        for key in _keys([path]):
            if key in seen:
                raise ValueError(f"{path} is the device {key}, which is registered twice")
            seen.add(key)
