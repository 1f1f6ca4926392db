"""The Ansible role on a host that is not ready for it. It runs on this machine, in a folder of its own."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.harness import BIN, ENV, PATIENCE, ROOT
from tests.support.installs import build_wheel, copy_source

# Runs what it is given with -c as Python 3.9 would, and makes environments that are as old.
OLD_PYTHON = f"""#!{sys.executable}
import pathlib, shutil, sys
if "venv" in sys.argv:
    folder = pathlib.Path(sys.argv[-1])
    (folder / "bin").mkdir(parents=True)
    shutil.copy(__file__, folder / "bin/python")
    (folder / "bin/pip").touch()
    (folder / "pyvenv.cfg").touch()
else:
    sys.version_info = (3, 9, 2)
    exec(sys.argv[sys.argv.index("-c") + 1])
"""


@pytest.mark.long
def test_the_role_refuses_an_old_python_and_mends_what_that_or_a_umask_left(make_node, tmp_path):
    venv = tmp_path / "venv"
    node = make_node(bin=venv / "bin")
    old = node.write("python3.9", OLD_PYTHON, 0o755)
    variables = {
        "instar_wheel": str(build_wheel(copy_source(tmp_path / "source"))),
        "instar_venv": str(venv),
        "instar_dir": str(node.dir),
        "instar_links": "",
        "instar_pip_args": "--no-index --no-deps",
        "instar_systemd": False,
        "ansible_become": False,
        "ansible_python_interpreter": str(BIN / "python"),
        "ansible_remote_tmp": str(tmp_path / "remote"),
    }
    env = {**ENV, "INSTAR_DIR": str(node.dir), "ANSIBLE_HOME": str(tmp_path / "ansible"), "LC_ALL": "C.UTF-8"}
    env |= {"ANSIBLE_PIPELINING": "1", "ANSIBLE_GATHERING": "explicit"}

    def play(python, status=0):
        extra = json.dumps({**variables, "instar_python": str(python)})
        command = [
            BIN / "ansible-playbook",
            "-i",
            "here,",
            "-c",
            "local",
            "-e",
            extra,
            ROOT / "deploy/ansible/site.yml",
        ]
        options = {"env": env, "umask": 0o077, "stdin": subprocess.DEVNULL, "timeout": PATIENCE * 3}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def private():
        return [path for path in venv.rglob("*") if path.stat().st_mode & 0o022 or not path.stat().st_mode & 0o004]

    assert "needs Python 3.11 or newer" in play(old, status=2) and not venv.exists()

    subprocess.run([old, "-m", "venv", venv], check=True, umask=0o077)  # As an unchecked run would leave it.
    site = venv / "lib/python{}.{}/site-packages".format(*sys.version_info)
    site.mkdir(0o700, parents=True)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # So that nothing is downloaded.
    play(sys.executable)
    assert node.finished("true").state == "succeeded" and private() == []

    shutil.rmtree(site / "instarctl")
    play(old)  # An environment that works needs no other Python.
    node.cli("status")
    assert private() == []
