"""What `make deb` builds by default, as a user meets it."""

import os
import subprocess
import sys

import pytest

from instarslurm import COMMANDS
from tests.support.debs import SITE, make_deb
from tests.support.harness import PATIENCE, ROOT
from tests.support.machines import PATH, Machine
from tests.support.programs import require
from tests.support.tutorials import TUTORIALS, run_tutorial

pytestmark = pytest.mark.long

AS_NOBODY = ["setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"]


@pytest.fixture(scope="module")
def package(debian, tmp_path_factory):
    return make_deb(tmp_path_factory.mktemp("package"), "--compression", "gzip")


@pytest.fixture(scope="module")
def installed(debian, package, tmp_path_factory):
    machine = Machine(debian, tmp_path_factory.mktemp("installed"))
    try:
        machine.install(package)
        yield machine
    finally:
        machine.close()


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_an_ordinary_user_can_follow_the_tutorial(installed, page):
    run_tutorial(page, PATH, [*installed.enter, *AS_NOBODY])


def test_lintian_finds_no_error_and_no_warning(package):
    require("lintian")
    checked = subprocess.run(["lintian", "--fail-on", "error,warning", package], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_it_has_none_of_slurms_names_and_nothing_of_the_checkout(installed):
    paths = installed.run("dpkg --verify instar; dpkg --listfiles instar").split()
    assert {path for path in paths if "bin/" in path and "/site/" not in path} == {
        *("/usr/bin/instar", "/usr/bin/instard", "/usr/bin/instar-slurm", "/usr/lib/instar/unpacked/bin/python")
    }
    assert not set(COMMANDS) & {os.path.basename(path).partition(".")[0] for path in paths if "/site/" not in path}
    installed.run(f"grep -rlF {ROOT}/ /usr/lib/instar/unpacked /usr/share/doc/instar", status=1)


def test_the_extras_work_and_each_library_has_its_licence(installed):
    imports = "import ClusterShell.NodeSet, apprise, textual.app, instard.plugins.notify"
    installed.run(f"/usr/lib/instar/current/bin/python -c '{imports}'")
    names = [path.name.removesuffix(".dist-info") for path in installed.root.glob(f"{SITE}/*.dist-info")]
    copyright = installed.run("cat /usr/share/doc/instar/copyright").lower().replace("-", "_")
    assert len(names) > 20
    assert [name for name in names if f"\n{name.lower().replace('-', ' ')}\n" not in copyright] == [
        name for name in names if name.startswith("instar-")
    ]


def test_the_systems_python_sees_the_libraries_only_through_instar(installed):
    assert "No module named 'trio'" in installed.run("python3 -c 'import trio'", status=1)
    installed.run("python3 -c 'from instar.client import Client'")


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_completions_are_where_each_shell_loads_them(installed, shell, tmp_path):
    """This host's shell reads the installed file, and calls the installed command."""
    require(shell)
    share = installed.root / "usr/share"
    (tmp_path / "instar").write_text(f'#!/bin/sh\nexec {" ".join(installed.enter)} /usr/bin/instar "$@"\n')
    (tmp_path / "instar").chmod(0o755)
    script = {
        "bash": f". {share}/bash-completion/completions/instar; COMP_WORDS=(instar reconf) COMP_CWORD=1; "
        "$(complete -p instar | cut -d' ' -f5); echo $COMPREPLY",
        "zsh": f"fpath=({share}/zsh/vendor-completions ${{fpath:#*vendor*}}); autoload compinit; compinit -Du; "
        "compadd() { print ${(P)2} }; words=(instar reconf) CURRENT=2; $_comps[instar]",
        "fish": f"set fish_complete_path {share}/fish/vendor_completions.d; complete -C 'instar reconf'",
    }[shell]
    env = {"PATH": f"{tmp_path}:{PATH}", "HOME": str(tmp_path)}
    assert subprocess.check_output([shell, "-c", script], env=env, text=True, timeout=PATIENCE) == "reconfigure\n"


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--python=3.9", "from 3.11 on"),
        ("--extras=tpo", "there is no extra 'tpo'"),
        ("--version=a b", "as the version"),
    ],
)
def test_a_bad_option_is_explained(option, words, tmp_path):
    command = [sys.executable, ROOT / "tools/make_deb.py", "--output", tmp_path, option]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode and words in failed.stderr and "Traceback" not in failed.stderr
