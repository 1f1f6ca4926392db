"""Wheels of this tree, and environments outside the checkout to install them in.

Dependencies come from the environment that runs the tests, so nothing is downloaded.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv

from instar import __version__
from tests.support.harness import ROOT
from tests.support.programs import lacks

# One released commit for each version of the stored formats.
RELEASES = {1: "b434bb6a07700da280885f8b4e90ffecdc5fe8b1"}


def check_out(commit, folder, repository=ROOT):
    if shutil.which("git"):
        archive = subprocess.run(["git", "archive", commit], cwd=repository, capture_output=True)
        problem = archive.returncode and archive.stderr.decode().strip()
    else:
        problem = "git is not installed"
    if problem:
        lacks(f"commit {commit[:7]} from the git history: {problem}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def copy_source(folder, version=__version__):
    for name in ("protocol", "supervisor"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    init = folder / "protocol/instar/__init__.py"
    init.write_text(init.read_text().replace(__version__, version))
    return folder


def build_wheel(source):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
    return next(source.glob("dist/*.whl"))


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        self.site = next(folder.glob("lib/python*/site-packages"))
        # A plain path, so the editable install of the checkout, a .pth file in there, stays inactive.
        (self.site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, what):
        options = ("--upgrade", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
        run(self.bin / "python", "-m", "pip", "install", *options, what, cwd="/")
        where = run(self.bin / "python", "-c", "import instard; print(instard.__file__)", cwd="/")
        assert where.startswith(str(self.site))
