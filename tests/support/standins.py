"""GPU drivers made of plain files, which a daemon sees in a mount namespace of its own."""

import os
import stat
import subprocess

import pytest

# It runs in the new namespace. A driver's folder cannot be made in procfs or sysfs, so its parent is covered.
_ENTER = """
set -e
mount --rbind "$0/dev" /dev
mount --bind "$0/driver" /proc/driver
mount --bind "$0/class" /sys/class
exec "$@"
"""


def require_namespaces():
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs root, and namespaces of its own")


class Drivers:
    def __init__(self, node):
        require_namespaces()
        if not os.path.isdir("/proc/driver"):
            pytest.skip("this kernel has no /proc/driver to cover")
        self.node, self.root = node, node.top / "drivers"
        for folder in ("dev/dri", "driver", "class"):
            (self.root / folder).mkdir(parents=True)
        for name in ("null", "zero", "urandom"):
            os.mknod(self.root / "dev" / name, stat.S_IFCHR | 0o666, os.stat(f"/dev/{name}").st_rdev)

    def start(self, config="", *prefix):
        self.node.configure(config)
        return self.node.start("unshare", "--mount", "sh", "-c", _ENTER, self.root, *prefix)

    def nvidia_smi(self, script):
        """It stands in for that program. The first call must come before the start."""
        self.node.write(self.root / "bin/nvidia-smi", f"#!/bin/sh\n{script}\n", 0o755)
        self.node.env["PATH"] = f"{self.root}/bin:{os.environ['PATH']}"

    def mknod(self, name, major, minor):
        os.mknod(self.root / "dev" / name, stat.S_IFCHR | 0o666, os.makedev(major, minor))

    def nvidia(self, bus, minor, uuid="GPU-????????-????", with_node=True):
        text = f"Model: \t\t A100\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
        self.node.write(self.root / f"driver/nvidia/gpus/0000:{bus}:00.0/information", text)
        if with_node:
            self.mknod(f"nvidia{minor}", 195, minor)

    def amd(self, number, minor, unique_id=0):
        """A minor of 0 makes a CPU's node."""
        text = f"simd_count {minor and 416}\ndrm_render_minor {minor}\nunique_id {unique_id}\n"
        self.node.write(self.root / f"class/kfd/kfd/topology/nodes/{number}/properties", text)
        self.node.write(self.root / f"class/kfd/kfd/topology/nodes/{number}/gpu_id", f"{minor}\n")
        if minor:
            self.mknod(f"dri/renderD{minor}", 226, minor)
        else:
            self.mknod("kfd", 240, 0)
