"""The clients' keywords and error classes follow the interface."""

import inspect
import pickle
import pydoc
import re
import runpy
import subprocess
import sys

import pytest

from instar import errors
from instar._methods import METHODS, description
from instar.aio import AsyncClient
from instar.client import Client
from tests.support.harness import ROOT


def test_no_list_or_map_holds_another_which_varlinkctl_could_not_parse():
    assert [line for line in description().splitlines() if "][" in line.replace("?", "") and line[0] != "#"] == []


def test_the_clients_are_not_stale():
    for path, text in runpy.run_path(ROOT / "tools/make_clients.py")["clients"]().items():
        assert path.read_text() == text, "run make interface"


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_each_field_of_each_request_is_a_parameter_and_each_keyword_is_documented(kind):
    for name, (request, _) in METHODS.items():
        method = getattr(kind, re.sub(r"\B([A-Z])", r"_\1", name).lower())
        parameters = inspect.signature(method).parameters
        assert set(request.__struct_fields__) <= set(parameters), name
        shown = pydoc.plain(pydoc.render_doc(method))
        for each in parameters.values():
            assert each.kind is not each.KEYWORD_ONLY or re.search(rf"(?m)^ +{each.name}: \S", shown), (name, each)


PROGRAM = """
import os, pathlib, typing
from instar.aio import AsyncClient
from instar.client import Client
from instar.messages import Terminal

async def main(client: Client, awaited: AsyncClient, anything: typing.Any, ids: list[str]) -> None:
    here = pathlib.Path()
    client.submit(["ls", here], cwd=here, env={"A": "b", "C": here}, base_env=os.environ, after_ok=ids, cpus=1)
    client.submit(ids, env=os.environb, terminal=Terminal(24, 80), inherit=["nice"], rlimits={"nofile": 99})
    client.submit(ids, terminal={"rows": 24, "columns": 80}, inherit=("nice",), name=None)
    [job.id async for job in awaited.iter_jobs(states=("failed",))]
    client.submit(ids, time_secs=1)  # call-arg
    client.submit(ids, time_secs=anything)  # call-arg
    client.submit(ids, time_seconds="1h")  # arg-type
    client.submit(ids, after_ok="12")  # arg-type
    client.logs("1", stream="out")  # arg-type
    await awaited.cancel("1", grace=1)  # call-arg
    await awaited.wait("1", timeout="1s")  # arg-type
"""


def test_mypy_checks_each_keyword(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"(?m)^program.py:(\d+): error: .*\[(.*)\]$", report)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line], report


def test_neither_async_library_is_imported_until_it_runs():
    program = "import sys, instar.aio, instar.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "instar.aio" in loaded and not {"trio", "asyncio"} & set(loaded)


def test_each_error_that_the_daemon_describes_has_a_class(shared):
    standard = shared.client.call("org.varlink.service.GetInterfaceDescription", interface="org.varlink.service")
    for interface, text in (("io.instar", description()), ("org.varlink.service", standard["description"])):
        names = re.findall(r"(?m)^error (\w+)", text)
        assert names
        for name in names:
            error = pickle.loads(pickle.dumps(errors.from_reply(f"{interface}.{name}", {"message": "no"})))
            assert type(error) is getattr(errors, name) and isinstance(error, errors.CallError)
            assert (error.name, error.parameters, str(error)) == (f"{interface}.{name}", {"message": "no"}, "no")


@pytest.mark.parametrize("name", ["io.instar.Later", "org.example.NoSuchJob", "NoSuchJob", "io.instar.TimedOut"])
def test_an_unknown_error_is_a_plain_call_error(name):
    assert type(errors.from_reply(name)) is errors.CallError
