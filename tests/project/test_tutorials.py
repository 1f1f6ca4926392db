"""Each tutorial runs as written, from a wheel and from a git URL, outside the checkout."""

import importlib.metadata
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.harness import ROOT
from tests.support.installs import build_wheel, copy_source, run
from tests.support.programs import require
from tests.support.tutorials import NEEDS, TUTORIALS, run_tutorial
from tests.support.users import public_python

AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def copy_requirements(requirements, folder):
    """Stands in for a download: these and what they require come from the environment of the tests."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        distribution = importlib.metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            source = distribution.locate_file(name)
            if not (folder / name).exists():
                (shutil.copytree if source.is_dir() else shutil.copy2)(source, folder / name)
        copy_requirements(distribution.requires or [], folder)


def git_url(source):
    shutil.copy(ROOT / ".gitignore", source)
    for command in (("init",), ("add", "."), ("-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t")):
        run("git", *command, cwd=source)
    return f"git+file://{source}"


@pytest.fixture(scope="module", params=["wheel", "git"])
def install(request, tmp_path_factory):
    """The `bin` of an environment with only what instar declares, and the prefix for whoever follows the tutorial."""
    source, builder = copy_source(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("builder")
    project = tomllib.loads((source / "pyproject.toml").read_text())
    # The tutorials promise to need no root, so root follows them as nobody, from the wheel.
    python = public_python() if request.param == "wheel" and os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="instar-test-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        run(python or sys.executable, "-m", "venv", "--without-pip", folder)
        copy_requirements(project["project"]["dependencies"], next(folder.glob("lib/python*/site-packages")))
        copy_requirements(["pip", *project["build-system"]["requires"]], builder)
        what = build_wheel(source) if request.param == "wheel" else git_url(source)
        pip = [folder / "bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation"]
        run(*pip, what, cwd="/", env={**os.environ, "PYTHONPATH": str(builder)})
        shutil.rmtree(source)
        assert all((folder / "bin" / command).exists() for command in ("instar", "instard"))
        yield folder / "bin", AS_NOBODY if python else []


@pytest.mark.long
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_the_tutorial_runs_as_written(daemons, install, page):
    require(*NEEDS[page.stem])
    bin, prefix = install
    run_tutorial(page, f"{bin}:{os.environ['PATH']}:/usr/sbin", prefix)


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        ([("bash", "echo a b"), ("text", "a c")], "but printed\na b"),
        ([("bash", "echo a; echo b"), ("text", "...")], "but printed\na\nb"),
        ([("bash", "echo a"), ("bash", "true"), ("text", "a")], "but printed\na"),
        ([("bash", "echo a"), ("text", "a"), ("bash", "false; true")], "exit 1 in\nfalse"),
        ([("bash", "true")], "shows no output"),
    ],
)
def test_a_tutorial_that_is_wrong_fails(tmp_path, blocks, complaint):
    page = tmp_path / "wrong.md"
    page.write_text("".join(f"```{language}\n{text}\n```\n" for language, text in blocks))
    with pytest.raises(AssertionError, match=complaint.replace("\n", r"\s+")):
        run_tutorial(page, os.defpath)
