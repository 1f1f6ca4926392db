"""The commands, programs and configs that the docs show are run, and their links and names exist."""

import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from instarctl.main import _find_command, command_parser
from tests.support.harness import BIN, PATIENCE, ROOT
from tests.support.programs import require

PAGES = {path.name: path for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))}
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
    if "\nproxy = " in config:
        require("haproxy")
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


def spans(text):
    return re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", text))


def first_cells(text):
    """The names that rows of tables are about."""
    return {name for cell in re.findall(r"(?m)^\|(.*?) \|", text) for name in spans(cell)}


def test_every_metric_has_a_row(shared):
    metrics = set(re.findall(r"# TYPE (instar_\w+)", shared.client.metrics()))
    assert {name for name in first_cells(PAGES["metrics.md"].read_text()) if name.startswith("instar_")} == metrics


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[^)#]*\.md)", (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]))
    assert listed == {str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")}


def test_the_tests_that_the_readme_names_exist():
    named = re.findall(r"`(test_\w+\.py)`", MANUAL)
    assert named and all(any(ROOT.glob(f"tests/*/{name}")) for name in named)


def test_a_varlinkctl_stream_in_the_manual_has_no_time_out():
    streams = re.findall(r"varlinkctl call .*--more.*", "".join(path.read_text() for path in PAGES.values()))
    assert streams and all("--timeout=infinity" in line for line in streams)


def test_the_diagrams_are_those_of_the_tables():
    tool = runpy.run_path(ROOT / "tools/make_diagrams.py")
    page = tool["PAGE"].read_text()
    assert tool["redrawn"](page) == page, "run `make diagrams`"
    assert set(re.findall(r"<!-- diagram: (.*) -->", page)) == set(tool["diagrams"]())


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs/design/architecture.md").read_text())
    bases = (ROOT, ROOT / "supervisor/instard", ROOT / "supervisor/instarctl")
    assert paths and [path for path in paths if not any((base / path).exists() for base in bases)] == []
