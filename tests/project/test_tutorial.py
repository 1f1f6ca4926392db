"""The tutorial's commands are run in one shell, and print what it says."""

import re
import subprocess

import pytest

from tests.support.harness import BIN, ENV, PATIENCE, ROOT, free_port
from tests.support.programs import require

pytestmark = pytest.mark.long


def pattern(shown):
    """`...` stands for anything within a line, and columns may be of any width."""
    return re.sub(r"(\\ )+", " +", re.escape(shown)).replace(re.escape("..."), ".*")


def test_the_tutorial_goes_from_nothing_to_a_rollback(tmp_path):
    require("node", "curl", "haproxy")
    page = (ROOT / "docs/tutorials/web-app.md").read_text().replace("5000", str(free_port()))
    script, shown = ("".join(re.findall(rf"(?ms)^```{kind}\n(.*?)^```", page)) for kind in ("bash", "text"))
    env = {**ENV, "PATH": f"{BIN}:{ENV['PATH']}", "TMPDIR": str(tmp_path), "no_proxy": "127.0.0.1"}
    script = "trap '[ $? = 0 ] || instar shutdown --kill' EXIT\n" + script
    ran = subprocess.run(["bash", "-e", "-c", script], env=env, capture_output=True, text=True, timeout=PATIENCE * 2)
    assert ran.returncode == 0, ran.stderr
    assert "rollback" in shown and re.fullmatch(pattern(shown), ran.stdout), ran.stdout
