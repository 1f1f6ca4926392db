"""Boots a guest with real systemd and pure cgroup v2 twice, and runs pytest in it each time."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT

VM = Path(__file__).with_name("vm")
GUEST_PYTHON = "3.13"  # Debian trixie's.


def make_share(share):
    """The guest has no network, so it gets a tree with everything installed."""
    tree = share / "tree"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tree / "site"]
    pip += ["--python-version", GUEST_PYTHON, "--only-binary=:all:", "--constraint", ROOT / "requirements-dev.txt"]
    wanted = "h11 jeepney msgspec prometheus-client trio pytest pytest-timeout pytest-trio"
    installed = subprocess.run([*pip, *wanted.split()], capture_output=True, text=True)
    assert installed.returncode == 0, installed.stderr
    for package in ("protocol/instar", "supervisor/instard", "supervisor/instarctl"):
        shutil.copytree(ROOT / package, tree / "site" / Path(package).name)
    for name in ("tests", "deploy", "examples"):
        shutil.copytree(ROOT / name, tree / name)
    shutil.copy(ROOT / "pyproject.toml", tree)
    subprocess.run(["tar", "-C", tree, "--exclude=__pycache__", "-cf", share / "tree.tar", "."], check=True)
    shutil.copy(Path(__file__).with_name("guest.sh"), share)


@pytest.mark.timeout(2400)
def test_in_the_guest(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("VM_SUITE", "trixie")
    monkeypatch.setenv("VM_TIMEOUT", "1800")  # Against a hang. Emulation takes 5 to 14 minutes, by the host.
    monkeypatch.setenv("VM_MEMORY", "1536")
    subprocess.run([VM, "build"], check=True)
    make_share(tmp_path)
    with capfd.disabled():
        status = subprocess.run([VM, "run", tmp_path, "bash guest.sh"]).returncode
    if status:  # Briefly, so that the end of a log shows what failed in there.
        pytest.fail(f"the guest exited with {status}; its own report is above", pytrace=False)
    assert (tmp_path / "passed").read_text().split() == ["1", "2"]
