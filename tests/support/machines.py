"""A Debian root from mmdebstrap, and throw-away machines on it, with no systemd, no cgroups and no network.

Each lives in namespaces of its own, so its mounts and processes end with it.
"""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

from tests.support.harness import PATIENCE, alive, until
from tests.support.programs import lacks, require

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PACKAGES = "python3 python3-venv ca-certificates tzdata dbus curl haproxy nodejs"
_BOOT = """
set -e
ip link set lo up
mount -t tmpfs -o mode=755 none "$TOP"
cd "$TOP"
mkdir upper work root
mount -t overlay -o "lowerdir=$LOWER,upperdir=upper,workdir=work" none root
mount -t proc none root/proc
mount -t tmpfs -o mode=755 none root/run
mount --rbind /dev root/dev
exec chroot root env -i "$@"
"""
_IDLE = ("bash", "-c", "sleep infinity & wait")  # bash reaps orphans meanwhile.


def require_namespaces():
    require("unshare", "nsenter", "ip")
    if os.geteuid() or subprocess.run(["unshare", "--mount", "--net", "--pid", "--fork", "true"]).returncode:
        lacks("root, with the right to make namespaces")


def debian_root():
    """Of this host's release, for which `make deb` builds by default. It is kept beside the guest's image."""
    require("mmdebstrap")
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "instar-vm")
    root = cache / f"root-{suite}-{hashlib.sha256(PACKAGES.encode()).hexdigest()[:8]}"
    cache.mkdir(parents=True, exist_ok=True)
    with open(f"{root}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            _bootstrap(suite, draft := root.with_suffix(".draft"))
            draft.rename(root)
    return root


def _bootstrap(suite, folder):
    shutil.rmtree(folder, ignore_errors=True)
    targets = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.check_output(targets, text=True).split() or lacks("a Debian mirror; run apt-get update")
    settings = subprocess.check_output(["apt-config", "dump"], text=True).splitlines()
    options = [f"--aptopt={line}" for line in settings if line.lower().startswith(("acquire::http", "acquire::check-"))]
    options += [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("info", "locale", "man")]
    options += ["--dpkgopt=force-unsafe-io", "--mode=root", "--variant=apt", f"--include={PACKAGES}"]
    command = ["unshare", "--mount", "mmdebstrap", *options, suite, folder, f"deb {mirrors[0]} {suite} main"]
    made = subprocess.run(command, capture_output=True, text=True)
    assert made.returncode == 0, made.stderr


class Machine:
    def __init__(self, lower, top, init=_IDLE, env=(f"PATH={PATH}",)):
        """`init` is its PID 1."""
        top.mkdir(exist_ok=True)
        unshare = ["unshare", "--mount", "--net", "--pid", "--ipc", "--uts", "--kill-child"]
        self.process = subprocess.Popen(
            [*unshare, "sh", "-c", _BOOT, "-", *env, *init],
            env={"PATH": PATH, "TOP": str(top), "LOWER": str(lower)},
            stdin=subprocess.DEVNULL,
        )
        self.pid = until(self._booted, "the machine to boot")
        self.root = Path(f"/proc/{self.pid}/root")
        self.enter = ["nsenter", "--target", str(self.pid), "--mount", "--net", "--pid", "--uts", "--root", "--wd"]
        self._env = ["env", "-i", "LANG=C.UTF-8", "DEBIAN_FRONTEND=noninteractive", *env]

    def _booted(self):
        assert self.process.poll() is None, "the machine did not boot"
        pid = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().strip()
        return pid and not os.path.samefile(f"/proc/{pid}/root", "/") and int(pid)

    def popen(self, script):
        command = [*self.enter, *self._env, "sh", "-ec", script]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, text=True, **pipes)

    def run(self, script, status=0):
        """Returns both of its streams."""
        process = self.popen(script)
        output = process.communicate(timeout=PATIENCE * 4)[0]
        assert process.returncode == status, f"{script}: exit {process.returncode}\n{output}"
        return output

    def json(self, arguments):
        return json.loads(self.run(f"instar --json {arguments}"))

    def apt_command(self, package):
        shutil.copy(package, self.root / "tmp")
        options = "-y --reinstall --allow-downgrades -o Dpkg::Options::=--force-confold -o Dpkg::Use-Pty=0"
        return f"apt-get install {options} /tmp/{package.name}"

    def install(self, package, status=0):
        return self.run(self.apt_command(package), status)

    def close(self):
        self.process.kill()
        self.process.wait()
        until(lambda: not alive(self.pid), "the machine to end")
