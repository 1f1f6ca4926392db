"""What we parse ourselves gives a result or its own error, and what is past a limit is refused cheaply."""

import contextlib
import json
import resource
import socket
import subprocess
import tempfile
import tomllib
from pathlib import Path

import msgspec
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from instar._envfile import parse_env
from instar._exchange import Exchange
from instar._methods import METHODS
from instar.errors import CallError, InstarError, ProtocolError
from instarctl import supervisord
from instarctl.importing import to_toml
from instarctl.output import Failure
from instard.config.convert import convert
from instard.config.load import Document
from instard.config.model import Config
from instard.config.service_checks import complete
from instard.config.services import Probe, Service
from instard.config.sources import Sources
from instard.errors import LoadError
from instard.frames import Frames
from instard.handoff import link
from instard.model import arrays
from instard.rpc.connection import State
from instard.runner.limits import parse_cpus

many = settings(max_examples=300)
scalars = st.one_of(
    st.booleans(),
    st.sampled_from([0, 1, -1, 2**31, 2**62, 2**63, 10**30, 0.5, 1e300]),
    st.sampled_from(
        ["", "0", "1", "1_0", "1.1", "web", "web:0", "web:", "1s", "unlimited", "1G", "/", "\0", "²", "notify"]
    ),
    st.sampled_from(["http://[", "http://a:b/", "127.0.0.1:1", "./x", "TERM", "022", "both", "0-3%2"]),
    st.text(max_size=5),
)
values = st.one_of(scalars, st.lists(scalars, max_size=2), st.dictionaries(st.text(max_size=3), scalars, max_size=2))


def soup(*tokens):
    return st.lists(st.one_of(st.sampled_from(tokens), st.text(max_size=2)), max_size=14).map("".join)


def table_of(kind, **more):
    return st.lists(st.sampled_from(kind.__struct_encode_fields__ or ("x",)), max_size=3).flatmap(
        lambda keys: st.fixed_dictionaries({key: more.get(key, values) for key in keys})
    )


@many
@given(soup("0", "7", "99", "-", ",", ":", "%", " ", "٣"))
def test_ranges(text):
    with contextlib.suppress(CallError):
        summary = arrays.parse(text, 2)
        indices = [arrays.index_at(summary, position) for position in range(min(summary.tasks, 200))]
        assert len(set(indices)) == len(indices) > 0
    with contextlib.suppress(CallError):
        assert parse_cpus(text)


@many
@given(soup("A", "=", "export ", '"', "'", "\\", "\n", "\r", "#", " ", "\ufeff"), st.sampled_from(["utf-8", "utf-16"]))
def test_env_files(text, encoding):
    try:
        env = parse_env(text.encode(encoding))
    except ValueError as error:
        assert "line" in str(error) or "UTF" in str(error)
    else:
        assert all(name and "=" not in name and "\0" not in name + value for name, value in env.items())


KEYS = sorted(supervisord._CARRIED)
VALUE = soup(
    "%(here)s", "%(process_num)02d", "%(program_name)d", "%", "=", ",", '"', "'", "2", "-1", "a", ";", "\n ", "MB"
)


@many
@given(
    soup("a", "é", "1", ":", "]"), st.dictionaries(st.sampled_from(KEYS), VALUE, max_size=3), soup("\n", "[", "=", " ")
)
def test_the_importer_prints_a_config_that_loads(name, keys, junk):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Failure):
        lines = "".join(f"{key}={value}\n" for key, value in {"command": "x", **keys}.items())
        Path(folder, "s.conf").write_text(f"[program:{name}]\n{lines}{junk}")
        services, _ = supervisord.convert(f"{folder}/s.conf")
        text = f"services = {to_toml(services)}"
        assert tomllib.loads(text)["services"] == services
        sources = Sources("/c.toml", True, {"/c.toml": text.encode()}, stored=True)
        document = Document(sources)
        assert complete(convert(document).services, document, sources).keys() == services.keys()


probes = st.one_of(values, table_of(Probe))
sections = {
    field.name: table_of(field.type)
    for field in msgspec.structs.fields(Config)
    if hasattr(field.type, "__struct_fields__")
}
services = table_of(Service, ready=probes, health=probes).map(lambda keys: {"a": {"command": ["x"], **keys}})


@many
@given(st.one_of(table_of(Config, **sections), services.map(lambda each: {"services": each})))
def test_configs(tree):
    text = "".join(f"{key} = {to_toml(value)}\n" for key, value in tree.items())
    sources = Sources("/c.toml", True, {"/c.toml": text.encode()}, stored=True)
    resolve = socket.getaddrinfo
    socket.getaddrinfo = lambda host, *rest, **options: resolve(host, *rest, flags=socket.AI_NUMERICHOST, **options)
    try:
        document = Document(sources)
        stored = complete(convert(document).services, document, sources)
        assert msgspec.json.decode(msgspec.json.encode(stored), type=dict[str, Service]) == stored
    except LoadError as error:
        assert "/c.toml" in str(error)
    finally:
        socket.getaddrinfo = resolve


HARMLESS = sorted(set(METHODS) - {"Shutdown", "Reconfigure", "Wait", "Drain", "Logs"})


@pytest.mark.long
@settings(max_examples=600)
@given(st.sampled_from([*HARMLESS, "Logs"]).flatmap(lambda name: st.tuples(st.just(name), table_of(METHODS[name][0]))))
def test_requests_never_hit_a_bug(shared, call):
    name, parameters = call
    required = {"id": "1", "signal": 18, "rank": 0, "names": ["web"], "name": "web", "instances": 1}
    fields = METHODS[name][0].__struct_encode_fields__
    parameters = {key: value for key, value in required.items() if key in fields} | parameters
    if name == "Submit":  # What it would run or write is not left to chance.
        parameters |= {"command": ["true"], "cwd": "/", "output": None, "error": None, "stdin": False, "script": None}
    if name == "Rerun":
        parameters |= {"cwd": "/", "output": None, "error": None}
    with shared.raw() as raw:
        raw.send(name, parameters | ({"follow": False} if name == "Logs" else {}))
        assert raw.receive().get("error") not in ("io.instar.InternalError", "io.instar.Unavailable")


JUNK = soup("{", "}", '"parameters":', '"error":', '"continues":true', "[", "1", '"x"', ",", "\0", "null")
REPLY = st.fixed_dictionaries({}, optional={"parameters": values, "error": values, "continues": scalars}).map(
    json.dumps
)


@many
@given(st.lists(st.one_of(JUNK, REPLY), max_size=4).map("\0".join), st.integers(1, 99))
def test_replies(text, size):
    """However the bytes are cut, each frame gives its parameters, its own error, or a ProtocolError."""
    exchange, stream, outcomes = Exchange("Status", {}, more=True, patience=0), text.encode() + b"\0", []
    for start in range(0, len(stream), size):
        exchange.receive(piece := stream[start : start + size])
        for _ in range(piece.count(0)):
            try:
                outcomes.append(exchange.next_reply())
            except InstarError as error:
                outcomes.append(error)
        assert exchange.next_reply() is None
    for frame, outcome in zip(stream.split(b"\0")[:-1], outcomes, strict=True):
        try:
            reply = json.loads(frame)
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            assert isinstance(outcome, ProtocolError) and "not Varlink" in str(outcome)
        elif not isinstance(parameters := reply.get("parameters") or {}, dict):
            assert isinstance(outcome, ProtocolError) or isinstance(parameters, list)  # A list of pairs is let through.
        elif "error" in reply:
            assert isinstance(outcome, CallError) and (outcome.name, outcome.parameters) == (reply["error"], parameters)
            assert not isinstance(outcome.name, str) or str(outcome).startswith(outcome.name)
        else:
            assert outcome == parameters


@given(st.lists(st.binary(max_size=3000).map(lambda data: data.replace(b"\n", b"")), max_size=8), st.integers(1, 999))
def test_frames_arrive_whole_however_they_are_cut(sent, size):
    near, far = socket.socketpair()
    with near, contextlib.closing(Frames(far)) as frames:
        stream, received = b"".join(frame + b"\n" for frame in sent), []
        for start in range(0, len(stream), size):
            near.send(stream[start : start + size])
            received += frames.receive()
    assert received == sent


@given(st.binary(), st.binary(), st.dictionaries(st.text(), scalars, max_size=3), values)
def test_the_snapshot_crosses_and_what_a_later_release_adds_is_skipped(unread, unsent, progress, unknown):
    state = State("rpc", "varlink", 5, bytearray(unread), bytearray(unsent), unread, progress)
    known = json.loads(msgspec.json.encode(link.Connections([state])))
    known["states"][0]["later"] = known["later"] = unknown
    near, far = socket.socketpair()
    with near, contextlib.closing(link.Link(far)) as receiver:
        for message in ({"type": "Later", "x": unknown}, known, {"type": "Connections", "states": {"x": unknown}}):
            near.sendall(json.dumps({"fds": 0, "message": message}).encode() + b"\n")
        assert trio.run(receiver.receive)[0].states == [state]
        with pytest.raises(ConnectionError):
            trio.run(receiver.receive)


def capped():
    """CPU time, unlike the clock, does not depend on the machine's load."""
    resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize(
    ("arguments", "content", "words"),
    [
        ("submit --env-file /dev/zero true", "", "at most 1 MiB"),
        ("submit --env-file FILE true", 'A="' + "\\\\" * 400_000, "never closed"),
        ("submit --array 0-999999999 true", "", "at most 1000000"),
        ("submit --cpuset 0-99999 true", "", "cpuset"),
        ("import supervisord /dev/zero", "", "4 MiB"),
        ("import supervisord FILE", "[program:a]\ncommand=%(process_num)999999999d", "expansion"),
        ("import supervisord FILE", "[program:a]\ncommand=x\nenvironment=A" + " " * 3_000_000 + "B", "at most"),
        ("import supervisord FILE", "[program:a]\nnumprocs=1000\ncommand=" + "x" * 3_000_000, "at most"),
        ("import supervisord FILE", "[program:a]\na" + " " * 3_000_000 + "b", "at most"),
        (
            "import supervisord FILE",
            "".join(f"[program:a{n}]\ncommand=%(process_num)d\nnumprocs=1000\n" for n in range(9999)),
            "at most",
        ),
    ],
    ids=range(10),
)
def test_input_past_a_limit_is_refused_under_a_cap(shared, tmp_path, arguments, content, words):
    (tmp_path / "FILE").write_text(content)
    said = shared.cli(*arguments.split(), cwd=tmp_path, preexec_fn=capped, status=1).stderr
    assert words in said and "Traceback" not in said


@pytest.mark.parametrize(
    "text", ["a = " + "[" * 1_000_000, "a" + ".a" * 1_000_000 + " = 1", "#" * (5 << 20)], ids=range(3)
)
def test_a_config_past_a_limit_is_refused_under_a_cap(idle, text):
    idle.write("instar.toml", text.encode())
    command = [idle.bin / "instard", "--check"]
    result = subprocess.run(command, env=idle.env, capture_output=True, text=True, preexec_fn=capped)
    assert result.returncode == 1 and ("nested" in result.stderr or "4 MiB" in result.stderr)
