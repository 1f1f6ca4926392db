"""Running our commands as other users, who may not be able to read this checkout or this Python."""

import importlib.util
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.harness import PATIENCE

_PACKAGES = (
    "instar instarctl instarslurm instard trio msgspec prometheus_client h11 jeepney attr attrs sortedcontainers"
)
_PACKAGES += " outcome sniffio idna"
_ENTRY = {"instar-slurm": "instarslurm.main", "instar": "instarctl.main", "instard": "instard.front.main"}


def publish(folder):
    """Copies the packages to `folder`, and returns a Python that anyone can run them with, if there is one."""
    for name in _PACKAGES.split():
        if spec := importlib.util.find_spec(name):
            shutil.copytree(spec.submodule_search_locations[0], folder / name, ignore=shutil.ignore_patterns("_tests"))
    return public_python()


def public_python():
    """A Python of our version that anyone can run, or None."""
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        probe = [python, "-c", f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"]
        try:
            if subprocess.run(probe, user=65534 if os.geteuid() == 0 else None, cwd="/").returncode == 0:
                return python
        except OSError:
            continue
    return None


class User:
    def __init__(self, name, python, packages):
        entry = pwd.getpwnam(name)
        self.name, self.uid, self.gid, self.home = name, entry.pw_uid, entry.pw_gid, entry.pw_dir
        self._python, self._packages = python, Path(packages)

    def popen(self, program, *arguments, env, **options):
        code = f"import sys; from {_ENTRY[program]} import main; sys.exit(main())" if program in _ENTRY else program
        identity = {"user": self.uid, "group": self.gid, "extra_groups": []} if os.geteuid() == 0 else {}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env = {**env, "PYTHONPATH": str(self._packages)}
        return subprocess.Popen([self._python, "-c", code, *arguments], env=env, cwd="/", **identity, **pipes | options)

    def command(self, program):
        """For a shell script, in a job that `popen` has submitted."""
        return f"{self._python} -c 'import sys; from {_ENTRY[program]} import main; sys.exit(main())'"

    def run(self, program, *arguments, status=0, **options):
        process = self.popen(program, *arguments, **options)
        out, err = process.communicate(timeout=PATIENCE * 2)
        assert process.returncode == status, (process.returncode, out, err)
        return subprocess.CompletedProcess(arguments, status, out, err)
