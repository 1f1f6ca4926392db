"""The commands, programs and configs that the docs show are run, and their links and names exist."""

import os
import re
import shlex
import subprocess
import sys

import msgspec
import pytest

from harness import BIN, PATIENCE, ROOT
from instarctl.commands import COMMANDS
from instarctl.main import _find_command, command_parser
from instard.config.model import Config
from instard.config.services import Probe, Service

PAGES = {path.name: path for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
MANUAL = "".join(path.read_text() for path in PAGES.values())


def blocks(language):
    found = (
        (name, re.findall(rf"(?ms)^```{language}\n(.*?)^```", path.read_text())) for name, path in sorted(PAGES.items())
    )
    return [pytest.param(text, id=f"{name}-{number}") for name, texts in found for number, text in enumerate(texts)]


@pytest.mark.parametrize("script", [each for each in blocks("sh") if "make " not in each.values[0]])
def test_shell_examples_run(idle, script):
    if "instard" not in script:
        idle.start()
    env = {**idle.env, "PATH": f"{BIN}:{idle.env['PATH']}", "TMPDIR": str(idle.dir)}
    subprocess.run(
        ["bash", "-e", "-c", script], env=env, cwd=idle.dir, stdin=subprocess.DEVNULL, check=True, timeout=PATIENCE
    )


@pytest.mark.parametrize("session", blocks("console"))
def test_commands_that_need_other_machines_at_least_parse(session):
    for line in re.findall(r"(?m)^[$#] instar ([^>\n]*)", session):
        name, arguments = _find_command(shlex.split(line))
        assert command_parser(name)[1].parse_args(arguments)


@pytest.mark.parametrize("config", blocks("toml"))
def test_configs_load(idle, config):
    if "[access]" in config and "@" in config.partition("#")[0] and os.geteuid():
        pytest.skip("needs root")
    (plugin,) = [each.values[0] for each in blocks("python") if "def setup" in each.values[0]]
    idle.write("hello.py", plugin)
    idle.write("instar.toml", config.replace("/srv/current", str(idle.dir)))
    checked = idle.instard("--check")
    assert checked.returncode == 0, checked


@pytest.mark.parametrize("program", blocks("python"))
def test_programs_run(idle, program):
    if "def setup" in program:
        idle.configure(idle.plugin("hello", program, '{ greeting = "hi" }'))
        assert idle.start().client.call("org.example.hello.Greet", name="you") == {"text": "hi, you"}
    else:
        assert b"succeeded" in subprocess.check_output([sys.executable, "-c", program], env=idle.start().env)


def test_links_lead_somewhere():
    for path in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
            page = path.parent / target if target else path
            assert page.exists(), (path.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", page.read_text()) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def keys_of(kind):
    for field in msgspec.structs.fields(kind):
        yield field.name
        if hasattr(field.type, "__struct_fields__"):
            yield from keys_of(field.type)


def test_every_command_key_and_metric_is_in_the_manual(shared):
    metrics = re.findall(r"# TYPE (instar_\w+)", shared.client.metrics())
    names = [*COMMANDS, *keys_of(Config), *keys_of(Service), *keys_of(Probe), *metrics]
    assert [name for name in names if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_the_tests_that_the_readme_names_exist():
    named = re.findall(r"`(test_\w+\.py)`", MANUAL)
    assert named and all((ROOT / "tests" / name).exists() for name in named)
