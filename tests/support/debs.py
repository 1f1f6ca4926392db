"""Debian packages of this tree, and newer or broken ones made from them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from instar import __version__
from tests.support.harness import ROOT

SITE = "usr/lib/instar/unpacked/site"
CAUSE = "this build is broken"
FAULT = f"\nraise RuntimeError({CAUSE!r})\n"


def make_deb(folder, *options):
    command = [sys.executable, ROOT / "tools/make_deb.py", "--output", folder, "--compression", "none", *options]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return Path(built.stdout.strip())


class Builds:
    """Each has no extras, and comes with its bytecode, which spares every install the compiling."""

    def __init__(self, folder, python, *options):
        self._folder, self._base = folder, folder / "base"
        package = make_deb(folder, "--extras", "none", *options)
        subprocess.run(["dpkg-deb", "--raw-extract", package, self._base], check=True)
        subprocess.run([*python, "-m", "compileall", "-q", self._base / SITE], check=True)

    def make(self, version, *, is_broken=False, appended=(), replaced=()):
        """The last two give text by paths in the package. A broken build's daemon cannot be imported."""
        tree, package = self._folder / "tree", self._folder / f"{version}.deb"
        subprocess.run(["cp", "-al", self._base, tree], check=True)

        def edit(name, change):
            text = (tree / name).read_text()
            (tree / name).unlink()  # It is a hard link to the base.
            (tree / name).write_text(change(text))
            shutil.copymode(self._base / name, tree / name)

        edit("DEBIAN/control", lambda text: re.sub(r"(?m)^Version: .*", f"Version: {version}", text))
        edit(f"{SITE}/instar/__init__.py", lambda text: text.replace(__version__, version))
        for name, tail in {**dict(appended), **({f"{SITE}/instard/store/jobs.py": FAULT} if is_broken else {})}.items():
            edit(name, lambda text, tail=tail: text + tail)
        for name, whole in dict(replaced).items():
            edit(name, lambda _, whole=whole: whole)
        subprocess.check_output(["dpkg-deb", "--root-owner-group", "-Znone", "--build", tree, package])
        shutil.rmtree(tree)
        return package
