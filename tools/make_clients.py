"""Writes `instar.client` and `instar.aio` from client_template.py and the requests in `instar.messages`."""

import ast
import functools
import inspect
import itertools
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from instar import messages as m
from instar._typed import bare

TEMPLATE = Path(__file__).with_name("client_template.py")
PACKAGE = Path(__file__).parent.parent / "protocol/instar"

_NOTICE = "# `make interface` writes this file from tools/client_template.py and messages.py. Edit those."
_SUMMARIES = {
    "blocking": "The blocking client. `instar.aio` has the same methods for trio and asyncio.",
    "async": "The client for trio and asyncio: `instar.client.Client`, awaited.",
}
# What the keywords' types may need. ruff drops what they do not.
_IMPORTS = """
from collections.abc import Mapping
from typing import Literal
from instar._typed import Environment, Many
"""
_TO_BLOCKING = {
    r"\basync (def|for|with)\b": r"\1",
    r"\bawait ": "",
    r"\bAsyncGenerator\[(.*), None\]": r"Generator[\1, None, None]",
    r"\bAsync(Client|Channel)\b": r"\1",
    r"\b_async_channel\b": "_channel",
    r"\b(__)?a(enter|exit|close|closing)(?![a-z])": r"\1\2",
    r"for (\w+) in (.*):\n +yield \1\n": r"yield from \2\n",
}
# What a caller may pass for the types that `wire` has an encoder for.
_ENCODED: dict[object, str] = {
    m._Text: "Argument",
    list[m._Text]: "Many[Argument]",
    dict[m._Text, m._Text]: "Environment",
    m._Script: "str | bytes",
    list[m._Value]: "Many[Argument] | Many[float]",
    list[m.Axis]: "Mapping[str, Sequence[Argument | float]]",
    dict[str, m._Amount]: "Mapping[str, str | int]",
}
_BODY = " " * 8


def clients() -> dict[Path, str]:
    source = _with_keywords(TEMPLATE.read_text())
    blocking = _select(source, "blocking")
    for pattern, replacement in _TO_BLOCKING.items():
        blocking = re.sub(pattern, replacement, blocking)
    return {PACKAGE / "client.py": _tidy(blocking), PACKAGE / "aio.py": _tidy(_select(source, "async"))}


def _select(source: str, flavour: str) -> str:
    """The module for one client, with a header of its own."""
    _, _, code = source.partition("# ruff: noqa: F811\n")
    branches = r"(?s) *# if async\n(?P<async>.*?) *# if blocking\n(?P<blocking>.*?) *# end\n"
    code = re.sub(branches, lambda match: match[flavour], code)
    return f'{_NOTICE}\n"""{_SUMMARIES[flavour]}\n\nAn option that is None is not sent.\n"""\n{_IMPORTS}{code}'


def _tidy(source: str) -> str:
    for action in (["check", "--fix-only", "--select", "F401,F811,I"], ["format"]):
        command = [sys.executable, "-m", "ruff", *action, "--quiet", "--stdin-filename", str(PACKAGE / "client.py")]
        source = subprocess.check_output(command, input=source, text=True)
    return source


def _with_keywords(template: str) -> str:
    lines = template.splitlines()
    methods = [node for node in ast.walk(ast.parse(template)) if isinstance(node, ast.AsyncFunctionDef)]
    for method in reversed(methods):  # From the end, so that the line numbers of the others hold.
        for node in ast.walk(method):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "wire":
                lines[method.lineno - 1 : method.body[0].end_lineno] = [_head(method, node)]
    return "\n".join(lines) + "\n"


def _head(method: ast.AsyncFunctionDef, wire: ast.Call) -> str:
    """The method's signature and docstring, with the fields of the request that it gives to `wire`."""
    request = getattr(m, ast.unparse(wire.args[0]).removeprefix("m."))
    declared = {node.arg for node in ast.walk(method.args) if isinstance(node, ast.arg)}
    fixed = {keyword.arg for keyword in wire.keywords}
    meanings = meanings_of(request)
    entries = []
    for field in msgspec.structs.fields(request):
        if field.name in fixed:
            continue
        if field.name not in declared:
            if field.name not in meanings:
                raise ValueError(f"{request.__name__}.{field.name} needs a docstring on the line below it")
            kind = _ENCODED.get(bare(field.type)) or _python_type(field.type)
            annotation = ast.parse(f"{kind} | None", mode="eval").body
            method.args.kwonlyargs.append(ast.arg(field.name, annotation))
            method.args.kw_defaults.append(ast.Constant(None))
        if field.name in meanings:
            entries.append(f"{field.name}: {meanings[field.name]}")
    docstring = _docstring(ast.get_docstring(method) or "", entries)
    returns = ast.unparse(method.returns) if method.returns else "None"
    return f"    async def {method.name}({ast.unparse(method.args)}) -> {returns}:\n{docstring}"


def _docstring(written: str, entries: list[str]) -> str:
    lines = written.splitlines()
    if entries and "Args:" not in lines:
        lines += ["", "Args:"]
    for entry in entries:
        lines += textwrap.wrap(entry, 120 - len(_BODY), initial_indent=" " * 4, subsequent_indent=" " * 8)
    if len(lines) > 1:
        lines.append("")  # The closing quotes get a line of their own.
    return textwrap.indent('"""' + "\n".join(lines) + '"""', _BODY)


@functools.cache
def _classes(module: str) -> dict[str, ast.ClassDef]:
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in body if isinstance(node, ast.ClassDef)}


def meanings_of(request: type) -> dict[str, str]:
    """The string that stands below each field. Python keeps none of them, so they come from the source."""
    found = {}
    for kind in reversed(request.__mro__):
        if kind.__module__ != request.__module__:
            continue
        for pair in itertools.pairwise(_classes(kind.__module__)[kind.__name__].body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(meaning))):
                    found[name] = " ".join(meaning.split())
    return found


def _python_type(kind: Any) -> str:
    """What a caller may pass for a field that is sent as it is."""
    kind = bare(kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (bool, int, float, str, bytes):
        return str(kind.__name__)
    if origin is Literal:
        return f"Literal{list(arguments)}"
    if origin is list:
        return f"Many[{_python_type(arguments[0])}]"
    if origin is dict:
        return f"Mapping[{_python_type(arguments[0])}, {_python_type(arguments[1])}]"
    if isinstance(kind, type) and issubclass(kind, m.Request):
        return f"m.{kind.__name__} | Mapping[str, object]"
    raise TypeError(f"the clients have no keyword type for {kind}")


if __name__ == "__main__":
    for path, text in clients().items():
        path.write_text(text)
