"""Debian's Slurm on one node, with accounting, as the reference for instar's Slurm commands. It needs root.

Nothing is installed: the packages are unpacked into a cache. The cluster has a network namespace to itself, because
srun listens on every address. That also lets several clusters use the same ports.

    python -m tests.support.real_slurm [COMMAND...]    runs the command, or a shell, in a new cluster
"""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

CACHE = Path("/var/cache/instar-slurm")  # Not in root's home, so that other users can run the commands.
PACKAGES = ("slurmctld", "slurmd", "slurmdbd", "slurm-client", "munge", "mariadb-server")
COMMANDS = ("sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "sshare", "sstat")
LIBRARIES = CACHE / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
PLUGINS = LIBRARIES / "slurm-wlm"
LIBRARY_PATH = f"{LIBRARIES}:{PLUGINS}"
SLURM_PREFIXES = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_")
DATABASE_PORT = 3306
EXPERIMENTAL_MAJOR = 60  # Linux gives this device number to no driver.
PATIENCE = 90


def unpack():
    """Fills the cache with the packages, and with those of their dependencies that this machine lacks."""
    if CACHE.exists():
        return
    plan = subprocess.check_output(
        ["apt-get", "install", "--simulate", "--no-install-recommends", *PACKAGES], text=True
    )
    lacking = [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]
    with tempfile.TemporaryDirectory(dir=CACHE.parent) as work:
        download = ["apt-get", "download", "-qq", "-o", "APT::Sandbox::User=root", *{*PACKAGES, *lacking}]
        subprocess.run(download, cwd=work, check=True)
        for archive in Path(work).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, f"{work}/tree"], check=True)
        try:
            os.rename(f"{work}/tree", CACHE)
        except OSError:
            if not CACHE.exists():  # Otherwise another process has just filled it.
                raise


def _lines(settings):
    return "".join(f"{name}={value}\n" for name, value in settings.items())


class RealSlurm:
    """A fresh cluster, whose job ids start from 1. Use it as `subprocess.run([*slurm.prefix, ...], env=slurm.env)`.

    `prefix` enters the cluster and puts its commands first on PATH, whatever the environment. `env` is this
    process's environment without Slurm's variables. `settings` add to slurm.conf or replace its lines, and
    `credential_seconds` shortens the two minutes for which Slurm holds back a requeued job.
    """

    def __init__(self, cpus=16, memory_mib=8192, gpus=4, *, credential_seconds=None, **settings):
        self.cpus, self.memory_mib, self.gpus = cpus, memory_mib, gpus
        self.host = socket.gethostname().partition(".")[0]
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(SLURM_PREFIXES)}
        self._credential_seconds, self._settings = credential_seconds, settings

    def __enter__(self):
        if os.geteuid() != 0:
            raise PermissionError("the real Slurm needs root, for its network namespace and its device files")
        unpack()
        self.dir = Path(tempfile.mkdtemp(prefix="instar-slurm-"))
        self.dir.chmod(0o755)
        self.prefix = [str(self.dir / "enter")]
        self._children, self._namespace = {}, None
        try:
            self._make_network()
            self._write_commands()
            self._write_config()
            self._start_daemons()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        # Jobs leave their process groups and parents, but nothing leaves the namespace.
        while pids := self._members():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        for child in self._children.values():
            child.kill()
            child.wait()
        if self._namespace is not None:
            os.close(self._namespace)
        shutil.rmtree(self.dir)

    def run(self, *command, **options):
        options = {"env": self.env, "capture_output": True, "text": True, "timeout": PATIENCE, **options}
        return subprocess.run([*self.prefix, *command], **options)

    def log(self):
        return "".join(f"== {path.name}\n{path.read_text()}" for path in sorted(self.dir.glob("*.log")))

    def _members(self):
        if self._namespace is None:
            return []
        ours, pids = os.fstat(self._namespace), []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(f"/proc/{pid}/ns/net"), ours):
                    pids.append(int(pid))
        return pids

    def _make_network(self):
        # Slurm resolves no name unless the host has an address other than 127.0.0.1.
        script = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && read _"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["unshare", "--net", "sh", "-c", script], **pipes) as maker:
            if not maker.stdout.readline():
                raise RuntimeError("cannot make a network namespace")
            # While this is open, the namespace lasts and no other one can get its inode number.
            self._namespace = os.open(f"/proc/{maker.pid}/ns/net", os.O_RDONLY)

    def _write(self, name, text, mode=0o644):
        (self.dir / name).write_text(text)
        (self.dir / name).chmod(mode)

    def _write_commands(self):
        for name in ("bin", "sbin", "state", "spool"):
            (self.dir / name).mkdir()
        for name in COMMANDS:
            (self.dir / "bin" / name).symlink_to(CACHE / "usr/bin" / name)
        for name in ("slurmctld", "slurmd", "slurmstepd"):  # Each goes by its file's name, which Debian changes.
            shutil.copy(CACHE / f"usr/sbin/{name}-wlm", self.dir / "sbin" / name)

        folder = shlex.quote(str(self.dir))
        libraries = f"#!/bin/sh\nexport LD_LIBRARY_PATH={LIBRARY_PATH}\n"
        client = f"{libraries}export SLURM_CONF={folder}/slurm.conf\n"
        enter = f"nsenter --net=/proc/{os.getpid()}/fd/{self._namespace}"
        self._write("enter", f'{client}export PATH={folder}/bin:"$PATH"\nexec {enter} "$@"\n', 0o755)
        # These two are called with variables missing: srun by Snakemake, and slurmstepd by slurmd.
        self._write("bin/srun", f'{client}exec {CACHE}/usr/bin/srun "$@"\n', 0o755)
        self._write("stepd", f'{libraries}exec {folder}/sbin/slurmstepd "$@"\n', 0o755)

    def _write_config(self):
        munge = self.dir / "munge.sock"
        common = {"SlurmUser": "root", "PluginDir": PLUGINS, "AuthType": "auth/munge", "AuthInfo": f"socket={munge}"}
        cluster = {
            **common,
            "ClusterName": "instar",
            "SlurmctldHost": f"{self.host}(127.0.0.1)",
            "StateSaveLocation": self.dir / "state",
            "SlurmdSpoolDir": self.dir / "spool",
            "SlurmctldPidFile": self.dir / "slurmctld.pid",
            "SlurmdPidFile": self.dir / "slurmd.pid",
            "PlugStackConfig": "/dev/null",
            "MailProg": "/bin/true",
            "MpiDefault": "none",
            # No plugin here touches the host's cgroups.
            "ProctrackType": "proctrack/linuxproc",
            "JobAcctGatherType": "jobacct_gather/linux",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory",
            "DefMemPerCPU": 100,
            "KillWait": 3,
            "ReturnToService": 2,
            "SlurmdParameters": "config_overrides",  # The node may claim more than the machine has.
            "GresTypes": "gpu",
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "127.0.0.1",
            "AccountingStoragePass": munge,
            "AccountingStorageTRES": "gres/gpu",
            "AccountingStoreFlags": "job_comment",
            "NodeName": f"{self.host} NodeAddr=127.0.0.1 CPUs={self.cpus} RealMemory={self.memory_mib}",
            "PartitionName": f"main Nodes={self.host} Default=YES MaxTime=INFINITE State=UP",
        }
        if self._credential_seconds:
            cluster["AuthInfo"] += f",cred_expire={self._credential_seconds}"
        if self.gpus:
            cluster["NodeName"] += f" Gres=gpu:{self.gpus}"
        devices = [self.dir / f"gpu{number}" for number in range(self.gpus)]
        for number, device in enumerate(devices):
            os.mknod(device, stat.S_IFCHR | 0o666, os.makedev(EXPERIMENTAL_MAJOR, number))
        accounting = {
            **common,
            "DbdHost": "localhost",
            "PidFile": self.dir / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "127.0.0.1",
            "StoragePort": DATABASE_PORT,
            "StorageUser": "root",
        }
        self._write("slurm.conf", _lines(cluster | self._settings))
        self._write("slurmdbd.conf", _lines(accounting), 0o600)
        self._write("gres.conf", "".join(f"Name=gpu File={device}\n" for device in devices))
        self._write("munge.key", os.urandom(64).hex(), 0o400)

    def _start_daemons(self):
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self.dir}/munge.{suffix}" for option, suffix in files.items()]
        self._spawn(CACHE / "usr/sbin/munged", "--foreground", "--force", *options)

        database = ["--no-defaults", f"--basedir={CACHE}/usr", f"--datadir={self.dir}/database"]
        database.append(f"--tmpdir={self.dir}")  # At its start, MariaDB deletes the files of any other that it finds.
        database.append("--innodb-flush-log-at-trx-commit=0")
        accounts = ["--auth-root-authentication-method=normal", "--skip-test-db"]
        made = self.run(CACHE / "usr/bin/mariadb-install-db", *database, *accounts)
        if made.returncode:
            raise RuntimeError(f"cannot make Slurm's database:\n{made.stdout}{made.stderr}")
        addresses = ["--bind-address=127.0.0.1", f"--port={DATABASE_PORT}", f"--socket={self.dir}/database.sock"]
        self._spawn(CACHE / "usr/sbin/mariadbd", *database, "--user=root", *addresses)
        self._await("MariaDB", (self.dir / "database.sock").exists)
        self._await("munged", (self.dir / "munge.sock").exists)

        self._spawn(CACHE / "usr/sbin/slurmdbd", "-D")
        self._await("slurmdbd", lambda: self.run("sacctmgr", "list", "cluster").returncode == 0)
        self._spawn(self.dir / "sbin/slurmctld", "-D")
        self._await("slurmctld", lambda: self.run("scontrol", "ping").returncode == 0)
        self._spawn(self.dir / "sbin/slurmd", "-D", "-d", self.dir / "stepd")
        self._await("slurmd", lambda: self.run("sinfo", "--noheader", "--format=%t").stdout == "idle\n")

    def _spawn(self, program, *arguments):
        command = [*self.prefix, "setpriv", "--pdeathsig=KILL", program, *arguments]
        with open(self.dir / f"{program.name}.log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            child = subprocess.Popen(command, env=self.env, cwd=self.dir, start_new_session=True, **streams)
        self._children[program.name] = child

    def _await(self, what, is_ready):
        give_up = time.monotonic() + PATIENCE
        while not is_ready():
            if time.monotonic() > give_up or any(child.poll() is not None for child in self._children.values()):
                raise RuntimeError(f"{what} did not become ready:\n{self.log()}")
            time.sleep(0.1)


if __name__ == "__main__":
    with RealSlurm() as slurm:
        sys.exit(subprocess.call([*slurm.prefix, *(sys.argv[1:] or ["bash"])], env=slurm.env))
