"""Boots a guest with real systemd and pure cgroup v2 three times, and runs pytest in it each time."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.debs import Builds
from tests.support.harness import ROOT

VM = Path(__file__).with_name("vm")
GUEST_PYTHON = "3.13"  # Debian trixie's.
WANTED = "h11 jeepney msgspec prometheus-client trio pytest pytest-timeout pytest-trio"


def compile_for_the_guest(folder):
    """Emulation would take twenty times as long. Unchecked, as no source changes in there."""
    options = ["-q", "--invalidation-mode", "unchecked-hash"]
    subprocess.run([VM, "python", "-m", "compileall", *options, folder], check=True)


def dependencies():
    """Installed and compiled once for each set of pins, beside the image."""
    pins = ROOT / "requirements-dev.txt"
    key = hashlib.sha256(f"{GUEST_PYTHON} {WANTED} {pins.read_text()}".encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "instar-vm")
    archive = cache / f"site-{key}.tar"
    if not archive.exists():
        with tempfile.TemporaryDirectory(dir=cache) as work:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", f"{work}/site"]
            pip += ["--python-version", GUEST_PYTHON, "--only-binary=:all:", "--constraint", pins]
            installed = subprocess.run([*pip, *WANTED.split()], capture_output=True, text=True)
            assert installed.returncode == 0, installed.stderr
            shutil.rmtree(f"{work}/site/trio/_tests")
            compile_for_the_guest(f"{work}/site")
            subprocess.run(["tar", "-cf", "site.tar", "site"], cwd=work, check=True)
            os.replace(f"{work}/site.tar", archive)
    return archive


def make_share(share):
    """The guest has no network, so it gets a tree with everything installed."""
    tree, no_bytecode = share / "tree", shutil.ignore_patterns("__pycache__")
    for package in ("protocol/instar", "supervisor/instard", "supervisor/instarctl", "supervisor/instarslurm"):
        shutil.copytree(ROOT / package, tree / "site" / Path(package).name, ignore=no_bytecode)
    compile_for_the_guest(tree / "site")
    for name in ("tests", "deploy", "examples"):
        shutil.copytree(ROOT / name, tree / name, ignore=no_bytecode)
    shutil.copy(ROOT / "pyproject.toml", tree)
    shutil.copy(dependencies(), share / "tree.tar")
    subprocess.run(["tar", "-C", tree, "-rf", share / "tree.tar", "."], check=True)
    shutil.copy(Path(__file__).with_name("guest.sh"), share)


def make_packages(work, share):
    builds = Builds(work, [VM, "python"], "--python", GUEST_PYTHON)
    for name, version, is_broken in (("old", "1.0", False), ("new", "2.0", False), ("broken", "3.0", True)):
        shutil.move(builds.make(version, is_broken=is_broken), share / f"{name}.deb")


@pytest.mark.timeout(3600)
def test_in_the_guest(tmp_path, tmp_path_factory, monkeypatch, capfd):
    only = os.environ.get("INSTAR_TEST_GUEST_FILE", "")
    monkeypatch.setenv("VM_SUITE", "trixie")
    monkeypatch.setenv("VM_TIMEOUT", "3000")  # Against a hang. Emulation takes 5 to 26 minutes, by the host.
    monkeypatch.setenv("VM_MEMORY", "1536")
    subprocess.run([VM, "build"], check=True)
    make_share(tmp_path)
    make_packages(tmp_path_factory.mktemp("packages"), tmp_path)
    with capfd.disabled():
        status = subprocess.run([VM, "run", tmp_path, f"bash guest.sh {shlex.quote(only)}"]).returncode
    if status:  # Briefly, so that the end of a log shows what failed in there.
        pytest.fail(f"the guest exited with {status}; its own report is above", pytrace=False)
    assert (tmp_path / "passed").read_text().split() == (["1"] if only else ["1", "2", "3"])
