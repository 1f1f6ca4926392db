"""Prints every public name of the instar that this Python has installed, one to a line.

At a release, run `python -m tests.support.released` with that release's Python, and add its lines to
tests/project/released.txt.
"""

import ast
import contextlib
import importlib
import importlib.metadata
import inspect
import pkgutil
import re
import sys
import typing

import msgspec
import varlink

import instar
from instarctl.commands import ALIASES, COMMANDS
from instarctl.main import command_parser
from instard.config.model import Config
from instard.config.services import Service
from instard.front.main import _parser as instard_parser
from tests.support.harness import Node, hook, samples, until
from tests.support.site import Site

BROKEN = """
def fail(event):
    if event.job and event.job.name == "boom":
        1 / 0
def setup(context):
    context.on_event(fail)
"""


def flags(prefix, parser):
    for action in parser._actions:
        for flag in action.option_strings or [""]:
            if flag:
                yield f"flag {prefix} {flag}" + ("" if action.nargs == 0 else " VALUE")
            for choice in action.choices or ():
                yield " ".join(filter(None, ("choice", prefix, flag, choice)))


def commands():
    for name in COMMANDS:
        yield f"command {name}"
        yield from flags(f"instar {name}", command_parser(name)[1])
    for alias, name in ALIASES.items():
        yield f"alias {alias} {name}"
    yield from flags("instard", instard_parser())


def entry_points():
    distribution = importlib.metadata.distribution("instar")
    for point in distribution.entry_points:
        point.load()
        yield f"entry-point {point.group} {point.name} {point.value}"  # Installed scripts import that value.
    for extra in distribution.metadata.get_all("Provides-Extra", ()):
        yield f"extra {extra}"


def config(kind=Config, path=""):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        for field in msgspec.structs.fields(kind):
            key = f"{path}.{field.name}".lstrip(".")
            yield f"key {key}"
            yield from config(field.type, key)
    elif origin is typing.Literal:
        yield from (f"value {path} {value}" for value in arguments)
    else:
        for argument in arguments:
            yield from config(argument, f"{path}.NAME" if origin is dict else path)


def rpc(node):
    text = node.client.call("org.varlink.service.GetInterfaceDescription", interface="io.instar")["description"]
    for name, member in varlink.Interface(text).members.items():
        if hasattr(member, "in_type"):
            yield f"method {name}"
            yield from (f"parameter {name} {field}" for field in member.in_type.fields)
            yield from (f"reply {name} {field}" for field in member.out_type.fields)
        else:
            kind = "error" if re.search(rf"(?m)^error {name}\b", text) else "type"
            yield f"{kind} {name}"
            yield from (f"{kind} {name} {field}" for field in member.type.fields)


def metrics(node):
    """A label shows only on a sample, so this makes everything happen once."""
    web = '[services.web]\ncommand = ["sleep", "600"]\nsettle = "0"\n'
    site = Site(node)
    if "proxy" in Service.__struct_fields__:  # This also runs against the first release.
        site.release("v1")
        web += site.config("site")
        web += '[schedules.tick]\ncron = "* * * * * *"\ncommand = ["true"]\n'
    node.configure(web + hook(node, "prolog", "true") + node.plugin("broken", BROKEN))
    node.client.reconfigure()
    node.client.restart_services("web")
    good = (node.dir / "instar.toml").read_text()
    node.write("instar.toml", "broken")
    node.cli("reconfigure", status=1)
    node.write("instar.toml", good)
    node.finished("true", name="boom")
    until(lambda: node.metric("instar_plugin_errors_total"))
    until(lambda: "site" not in web or "instar_service_requests_total{" in node.client.metrics())
    until(lambda: "tick" not in web or node.metric("instar_schedule_slots_total"))
    text = node.client.metrics()
    found = samples(text)
    for name, kind in re.findall(r"(?m)^# TYPE (\w+) (\w+)", text):
        own = [each for each in found if each.name in (name, f"{name}_bucket")]
        assert own, f"{name} has no sample here, so its labels are unknown"
        yield f"metric {name} {kind}"
        yield from (f"label {name} {label}" for each in own for label in each.labels)


def arguments_of(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            yield f"python {name}(*)"
        if each.kind is each.POSITIONAL_ONLY:
            yield f"python {name}({position})"
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"python {name}({position}: {each.name})"
        if each.kind is each.KEYWORD_ONLY or each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"python {name}({each.name}=)"
        if each.default is not each.empty:
            yield f"python {name}({each.name} is optional)"


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("instar")]
    if issubclass(kind, BaseException):
        yield from (f"python {name} is a {base.__name__}" for base in ours[1:])
    if issubclass(kind, msgspec.Struct) or any("__init__" in vars(base) for base in ours if not is_protocol(base)):
        yield from arguments_of(name, kind)
    for base in ours:
        for member in {*vars(base), *inspect.get_annotations(base)}:
            if not member.startswith("_") or re.fullmatch("__a?(enter|exit)__", member):
                yield f"python {name}.{member}"
                if inspect.isfunction(value := getattr(kind, member, None)):
                    yield from arguments_of(f"{name}.{member}", value)


def is_protocol(kind):
    return typing.Protocol in kind.__bases__


def defined_in(module):
    """What it assigns or defines, and not what it merely imports."""
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield node.id
        elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement.name


def python():
    yield from (f"python instar.{name}" for name in defined_in(instar))
    public = [f"instar.{each.name}" for each in pkgutil.iter_modules(instar.__path__) if each.name[0] != "_"]
    for module in map(importlib.import_module, (*public, "instard.plugin")):
        for each in getattr(module, "__all__", None) or defined_in(module):
            if each.startswith("_") or each == "TYPE_CHECKING" or not hasattr(module, each):
                continue
            name, value = f"{module.__name__}.{each}", getattr(module, each)
            yield f"python {name}"
            if inspect.isclass(value):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from arguments_of(name, value)
            elif typing.get_origin(value) is typing.Literal:
                yield from (f"python {name} has {word}" for word in typing.get_args(value))


def names(node):
    return {*commands(), *entry_points(), *config(), *rpc(node), *metrics(node), *python()}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr), contextlib.closing(Node()) as node:
        found = names(node.start())
    print("\n".join(sorted(found)))
