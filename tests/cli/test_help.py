"""Help and usage, which need no daemon."""

import subprocess

import pytest

from tests.support.harness import BIN, ENV


def said(*words, columns=80):
    command = [BIN / "instar", *words]
    result = subprocess.run(command, env={**ENV, "COLUMNS": str(columns)}, capture_output=True, text=True)
    return (result.stdout + result.stderr).splitlines()


def test_the_list_of_commands_and_the_examples_keep_their_lines():
    assert "commands:" in said("--help") and "example:" in said("status", "--help")


@pytest.mark.parametrize("flag", ["--help", "--nonsense"])
def test_the_usage_fits_the_terminal(flag):
    assert len(said("status", flag, columns=60)[0]) <= 60 and len(said("status", flag, columns=200)[0]) > 80


@pytest.mark.parametrize(("command", "flags"), [("run", "--array --sweep --each"), ("top", "--json --nodelist")])
def test_help_leaves_out_what_a_command_refuses(command, flags):
    words = " ".join(said(command, "--help", columns=40))
    assert "--host" in words and not [flag for flag in flags.split() if flag in words]
