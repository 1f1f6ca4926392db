"""The generated reference is that of the code."""

import argparse
import os
import re
import shutil
import subprocess
import sys

import pytest

from instarctl.commands import COMMANDS, PRIVATE
from instarctl.main import command_parser
from instard.config.convert import convert
from instard.config.load import Document
from instard.config.sources import Sources
from tests.support.harness import ROOT
from tests.support.installs import copy_source

REFERENCE = ROOT / "docs/reference"


def make_reference(root, *arguments, **env):
    env = {**os.environ, "PYTHONPATH": f"{root}/protocol:{root}/supervisor", **env}
    command = [sys.executable, root / "tools/make_reference.py", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def sections(page):
    return dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (REFERENCE / page).read_text()))


def test_no_page_is_stale():
    checked = make_reference(ROOT, "--check", COLUMNS="31", FORCE_COLOR="1", LC_ALL="C")
    assert checked.returncode == 0, checked.stderr


@pytest.mark.long
def test_a_change_of_the_code_makes_its_page_stale_until_it_is_written_anew(tmp_path):
    copy_source(tmp_path)
    for folder in ("docs", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def edit(name, old, new):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new, 1))

    edit("supervisor/instarctl/commands.py", '"list jobs"', '"list the marker"')
    edit("protocol/instar/messages.py", "Finished jobs too.", "The marker too.")
    edit("supervisor/instard/config/model.py", "    backfill: ", "    marker: int = 7\n    backfill: ")
    assert "Queue.marker needs a docstring" in make_reference(tmp_path).stderr
    shutil.copy(REFERENCE / "commands.md", tmp_path / "docs/reference")
    edit("supervisor/instard/config/model.py", "    backfill: ", '    """The marker."""\n    backfill: ')

    pages = ("commands.md", "config.md", "methods.md")
    checked = make_reference(tmp_path, "--check")
    assert checked.returncode == 1
    assert checked.stderr.splitlines() == [f"docs/reference/{page} is stale: run `make reference`" for page in pages]
    assert make_reference(tmp_path).returncode == make_reference(tmp_path, "--check").returncode == 0
    assert all("he marker" in (tmp_path / "docs/reference" / page).read_text() for page in pages)


def test_a_config_that_spells_out_the_defaults_shown_changes_nothing(tmp_path):
    """The page rounds durations and sizes as the command does."""
    required = {
        "[[hooks]]": 'event = "prolog"\ncommand = ["/bin/true"]\n',
        "[plugins.NAME]": 'use = "accounting"\n',
        "[services.NAME]": 'command = ["true"]\n',
        "[schedules.NAME]": 'command = ["true"]\ncron = "@daily"\n',
    }
    bare = spelt = ""
    for heading, text in sections("config.md").items():
        if heading.startswith("`["):
            start = f"{heading.strip('`')}\n{required.get(heading.strip('`'), '')}"
            defaults = re.findall(r"(?m)^\| `(\w+)` \| [^|]* \| `([^`]*)` \|", text)
            bare += start
            # `ready` has a table of its own here, and TOML takes no key twice.
            spelt += start + "".join(f"{key} = {value}\n" for key, value in defaults if key != "ready")

    def load(text):
        (tmp_path / "instar.toml").write_text(text)
        return convert(Document(Sources(str(tmp_path / "instar.toml"), True)))

    assert 'half_life = "7d"' in spelt and load(spelt) == load(bare)


def test_every_option_is_under_its_command():
    page, missing = sections("commands.md"), []
    for name in COMMANDS.keys() - set(PRIVATE):
        shown = set(re.findall(r"--?[a-z-]+", page[f"`{name}`"] + page["Options of every command"])) | {"--help"}
        for action in command_parser(name)[1]._actions:
            if action.option_strings and action.help != argparse.SUPPRESS and not shown & {*action.option_strings}:
                missing.append((name, action.option_strings))
    assert missing == []
