"""The commands, programs and configs that the docs show are run, and their links and names exist."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
import typing

import msgspec
import pytest

from instarctl.commands import COMMANDS, PRIVATE
from instarctl.main import _find_command, command_parser
from instard.config.model import Config
from instard.config.schedules import Schedule
from instard.config.services import Probe, Service
from instard.front.main import _parser as instard_parser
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


def keys_of(kind, prefix=""):
    for field in msgspec.structs.fields(kind):
        inner = [each for each in (field.type, *typing.get_args(field.type)) if hasattr(each, "__struct_fields__")]
        if not inner:
            yield prefix + field.name
        elif inner not in ([Service], [Schedule]):
            yield from keys_of(inner[0], f"{prefix}{field.name}.")


def listed_keys(page):
    """Those of the listing, commented out or not, each under its own table."""
    table, found = "", set()
    for line in page.partition("```toml")[2].partition("```")[0].splitlines():
        if header := re.match(r"(?:# )?\[+([\w.]+)\]", line):
            table = re.sub(r"^plugins\..*", "plugins", header[1]) + "."
        elif key := re.match(r"(?:# )?(\w+) = ", line):
            found.add(table + key[1])
    # The listing says that the maxima have the keys of the defaults.
    return found | {key.replace("jobs.defaults.", "jobs.maxima.") for key in found}


def test_every_config_key_is_in_the_listing_under_its_table():
    assert listed_keys(PAGES["config.md"].read_text()) == set(keys_of(Config))


def section(page, heading):
    return PAGES[page].read_text().split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def test_every_key_of_a_service_has_a_row():
    assert first_cells(section("services.md", "Keys")) == set(Service.__struct_fields__)
    probes = spans(section("services.md", "Readiness and health"))
    assert set(Probe.__struct_fields__) <= {span.strip("{ ").partition(" =")[0] for span in probes}


def test_every_key_of_a_schedule_has_a_row():
    assert first_cells(section("schedules.md", "Keys")) == set(Schedule.__struct_fields__)


def test_every_metric_has_a_row(shared):
    metrics = set(re.findall(r"# TYPE (instar_\w+)", shared.client.metrics()))
    assert {name for name in first_cells(PAGES["metrics.md"].read_text()) if name.startswith("instar_")} == metrics


def commands_in(text):
    """Shown being run, or the subject of a row in a table of commands."""
    code = "\n".join([*spans(text), *re.findall(r"(?ms)^```(?:sh|console)\n(.*?)^```", text)])
    lines = re.findall(r"(?<![\w/.-])instar (?:(?:--host|--dir|--socket|--nodelist|-w) \S+ )*([a-z]+)", code)
    tables = re.findall(r"(?m)^\| Command \|.*\n(?:\|.*\n)+", text)
    return {*lines, *(span.split()[0] for table in tables for span in first_cells(table))}


def flags_in(text):
    code = " ".join([*spans(text), *re.findall(r"(?m)^(?:[$#] )?instard? .*", text)])
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", code))


def test_every_command_is_in_the_manual():
    assert sorted(set(COMMANDS) - set(PRIVATE) - commands_in(MANUAL)) == []


def test_every_flag_is_on_a_page_that_has_its_command():
    pages = [path.read_text() for path in PAGES.values()]
    common = flags_in(MANUAL) & set(command_parser("status")[1]._option_string_actions) | {"--help", "--version"}
    parsers = {name: command_parser(name)[1] for name in COMMANDS} | {"instard": instard_parser()}
    missing = []
    for name, parser in parsers.items():
        about = [page for page in pages if name in commands_in(page) | {span.split()[0] for span in spans(page)}]
        documented = common.union(*map(flags_in, about))
        for action in parser._actions:
            if action.option_strings and action.help != argparse.SUPPRESS and not documented & {*action.option_strings}:
                missing.append(f"{name} {action.option_strings[-1]}")
    assert missing == []


def test_a_mere_word_does_not_count_as_documented():
    prose = "Use instar wait --now, and see `signal`.\n\n| Key | Meaning |\n|---|---|\n| `grace` | as `time` |\n"
    assert (commands_in(prose), flags_in(prose), first_cells(prose)) == (set(), set(), {"grace"})
    assert listed_keys("```toml\n[rpc]\nwait = 1  # as time = 2\n```") == {"rpc.wait"}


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
