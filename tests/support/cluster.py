"""Nodes with a real sshd each, on loopback ports."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.harness import BIN, ENV, Node, free_port, until

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/bin")


class Cluster:
    def __init__(self, size):
        self.dir = Path(tempfile.mkdtemp(prefix="instar-test-"))
        self.nodes = {f"n{number}": Node() for number in range(1, size + 1)}
        self._ports, self._sshds = {name: free_port() for name in (*self.nodes, "gate")}, {}
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.dir / key], check=True)
        (self.dir / "known").write_text("* " + (self.dir / "host.pub").read_text())
        hosts = "".join(f"Host {name}\nPort {port}\n" for name, port in self._ports.items())
        (self.dir / "ssh_config").write_text(
            f"{hosts}Host *\nHostName 127.0.0.1\nPort 1\nIdentityFile {self.dir}/user\nIdentityAgent none\n"
            f"UserKnownHostsFile {self.dir}/known\nHostKeyAlias node\nKexAlgorithms curve25519-sha256\n"
        )
        self.env = {**ENV, "INSTAR_SSH": f"ssh -F {self.dir}/ssh_config", "XDG_STATE_HOME": str(self.dir)}
        self.env |= {"CLUSTERSHELL_CFGDIR": str(self.dir), "CLUSTERSHELL_GW_PYTHON_EXECUTABLE": sys.executable}
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        try:
            for name in self._ports:
                self.connect(name)
            for node in self.nodes.values():
                node.start()
        except BaseException:
            self.close()
            raise

    def connect(self, name):
        home = self.nodes[name].dir if name in self.nodes else self.dir
        settings = {
            "ListenAddress": f"127.0.0.1:{self._ports[name]}",
            "HostKey": self.dir / "host",
            "AuthorizedKeysFile": self.dir / "user.pub",
            "SetEnv": f"HOME={home} INSTAR_DIR={home} CLUSTERSHELL_GW_LOG_DIR={home} PATH={BIN}:/usr/bin:/bin",
            "PidFile": "none",
            "StrictModes": "no",
            "PasswordAuthentication": "no",
            "MaxStartups": 100,
        }
        command = [
            SSHD,
            "-D",
            "-f",
            os.devnull,
            "-E",
            self.dir / f"{name}.log",
            *(f"-o{k}={v}" for k, v in settings.items()),
        ]
        self._sshds[name] = subprocess.Popen(command)

        def listens():
            with socket.socket() as sock:
                return sock.connect_ex(("127.0.0.1", self._ports[name])) == 0

        until(listens, "sshd")

    def cut_off(self, name):
        with self._sshds.pop(name) as sshd:
            sshd.kill()

    def reset(self):
        (self.dir / "topology.conf").unlink(missing_ok=True)
        for name in self._ports.keys() - self._sshds.keys():
            self.connect(name)

    def use_gateway(self, gates="gate"):
        root = socket.gethostname().partition(".")[0]
        (self.dir / "topology.conf").write_text(f"[routes]\n{root}: {gates}\n{gates}: {','.join(self.nodes)}\n")

    def popen(self, *arguments, **options):
        return self.nodes["n1"].popen(*arguments, env=self.env, **options)

    def cli(self, *arguments, **options):
        return self.nodes["n1"].cli(*arguments, env=self.env, **options)

    def close(self):
        for name in list(self._sshds):
            self.cut_off(name)
        for node in self.nodes.values():
            node.close()
        shutil.rmtree(self.dir)
