"""GetLoad, against stand-ins for the drivers."""

import os
import time

import pytest

from tests.support.harness import until
from tests.support.standins import Drivers

pytestmark = pytest.mark.long

MIB = 1 << 20


def use(node):
    return {gpu.device: (gpu.busy, gpu.used_memory_bytes, gpu.memory_bytes) for gpu in node.client.get_load().gpus}


def test_the_host_is_measured(node):
    before = node.client.get_load()
    assert (before.host, before.cpus, before.gpus) == (os.uname().nodename, os.cpu_count(), [])
    assert 0 < before.used_memory_bytes < before.memory_bytes
    node.finished("python3 -c 'import time\nwhile time.process_time() < 0.3: pass'")
    assert node.client.get_load().cpu_seconds > before.cpu_seconds + 0.1


def test_each_reading_goes_to_its_own_gpu(idle):
    """The bus has NVIDIA's in another order than their minors, the first is not booked, and one has no UUID yet."""
    drivers = Drivers(idle)
    drivers.nvidia("1a", 2, "GPU-a")
    drivers.nvidia("1b", 1)
    drivers.nvidia("1c", 0, "GPU-c")
    drivers.nvidia_smi("echo GPU-a, 1, 10, 100; echo GPU-b, 2, 20, 100; echo 'GPU-c, [N/A], 30, 100'")
    drivers.amd(0, 0)
    drivers.amd(1, 128)
    for file, value in (("gpu_busy_percent", 40), ("mem_info_vram_used", 5), ("mem_info_vram_total", 8)):
        idle.write(drivers.root / "class/drm/renderD128/device" / file, f"{value}\n")
    node = drivers.start('[gpus]\ndevices = ["/dev/nvidia0", "/dev/nvidia1", "/dev/dri/renderD128"]\nenforce = false')
    expected = {
        "/dev/nvidia0": (None, 30 * MIB, 100 * MIB),
        "/dev/nvidia1": (0.02, 20 * MIB, 100 * MIB),
        "/dev/dri/renderD128": (0.4, 5, 8),
    }
    until(lambda: use(node) == expected)
    drivers.nvidia_smi("echo 'NVIDIA-SMI has failed, sorry'; exit 9")
    until(lambda: use(node) == {**expected, "/dev/nvidia0": (None,) * 3, "/dev/nvidia1": (None,) * 3})


def test_many_calls_share_a_reading(idle):
    drivers, calls = Drivers(idle), idle.dir / "calls"
    drivers.nvidia("1a", 0, "GPU-a")
    drivers.nvidia_smi(f"echo >>{calls}; echo GPU-a, 7, 1, 2")
    node = drivers.start("[gpus]\nenforce = false")
    began = time.monotonic()
    for _ in range(300):
        node.client.get_load()
    assert until(calls.exists) and len(calls.read_text()) <= time.monotonic() - began + 1


def test_a_driver_that_hangs_holds_up_nothing(idle):
    drivers = Drivers(idle)
    drivers.nvidia("1a", 0, "GPU-a")
    calls, hang = idle.dir / "calls", idle.write("hang", "")
    drivers.nvidia_smi(f"echo >>{calls}; while [ -e {hang} ]; do sleep 0.1; done; echo GPU-a, 7, 1, 2")
    node = drivers.start("[gpus]\nenforce = false")
    job = node.running(gpus=1)
    for _ in range(3):
        (gpu,) = node.client.get_load().gpus
        assert (gpu.job, gpu.user, gpu.busy) == (job.id, job.user, None)
    assert until(calls.exists) and calls.read_text() == "\n"
    former = node.status().pid
    node.client.reconfigure()
    until(lambda: ("instar-daemon", former) not in node.processes())
    hang.unlink()
    until(lambda: node.client.get_load().gpus[0].busy == 0.07)
