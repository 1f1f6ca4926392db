"""Between the clients' keyword arguments and the wire."""

import base64
import functools
import math
import os
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypedDict, TypeVar, Union, get_args, get_origin

import msgspec

from instar import messages as m
from instar._link import Deadline, Link
from instar._places import find_socket
from instar._ssh import Remote
from instar.errors import ProtocolError, TimedOut, Unanswered
from instar.text import to_wire

T = TypeVar("T")
Place = str | os.PathLike[str] | None
Argument = str | bytes | os.PathLike[str]
Environment = Mapping[Any, Argument]  # A name is an Argument too, but with that key type no dict[str, str] would fit.
Many = list[T] | tuple[T, ...]  # Sequence[str] would let a bare string through.
_Encoder = Callable[[Any], object]

# The least time that a daemon has to say how things stand, however short a wait's time-out is.
ANSWER_SECONDS = 1.0
SSH_ANSWER_SECONDS = 15.0


class NoOthers(TypedDict):
    """As `**unchecked: Unpack[NoOthers]`, it makes a type checker refuse any keyword that is not declared.

    At run time such a keyword goes to the daemon, which may be of a later release, and else refuses it.
    """


def place(socket: Place, folder: Place, host: str | None) -> str | Remote:
    paths = os.fspath(socket or ""), os.fspath(folder or "")
    return find_socket(*paths) if host is None else Remote(host, *paths)


def deadlines(link: Link, timeout: float, problem: str) -> tuple[Deadline, Deadline]:
    """One for asking how things stand, and one for the wait that may follow."""
    if math.isnan(timeout):
        raise ValueError("timeout is a number of seconds, or None to wait for ever")
    answer_seconds = max(timeout, SSH_ANSWER_SECONDS if link.is_remote else ANSWER_SECONDS)
    silent = f"the daemon at {link.path} did not answer within {answer_seconds:g}s"
    return Deadline(answer_seconds, Unanswered(silent)), Deadline(timeout, TimedOut(f"{problem} after {timeout:g}s"))


def wire(request: type[m.Request], arguments: Mapping[str, Any], **fixed: object) -> dict[str, Any]:
    """The parameters of a request, from a method's `locals()`. An option that is None is not sent.

    `fixed` has the fields that the method sets itself, and does not offer as keywords.
    """
    fields = _fields(request)
    given = {name: value for name, value in arguments.items() if name in request.__struct_fields__}
    given |= arguments.get("unchecked", {}) | fixed
    parameters = {}
    for name, value in given.items():
        wire_name = _camel(name)
        is_required, encode = fields.get(wire_name, (False, _plain))
        if is_required or value is not None:
            parameters[wire_name] = encode(value)
    return parameters


def parse(reply: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(reply, kind)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"unexpected reply: {error}") from None


def bare(kind: Any) -> Any:
    """A field's type without its None and its constraints. The marks that `messages` gives to strings stay."""
    if get_origin(kind) is Annotated:
        inner, *notes = get_args(kind)
        marks = [note for note in notes if isinstance(note, str)]
        return Annotated[inner, marks[0]] if marks else bare(inner)
    if get_origin(kind) in (Union, types.UnionType):
        (inner,) = [each for each in get_args(kind) if each is not types.NoneType]
        return bare(inner)
    return kind


@functools.cache
def _fields(request: type[m.Request]) -> dict[str, tuple[bool, _Encoder]]:
    return {
        field.encode_name: (field.required, _ENCODERS.get(bare(field.type), _plain))
        for field in msgspec.structs.fields(request)
    }


def _plain(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value


def _text(value: Argument) -> str:
    return to_wire(os.fspath(value))


def _command(command: Many[Argument]) -> list[str]:
    if isinstance(command, str | bytes):
        raise TypeError('command is a list of arguments, such as ["sh", "-c", "..."]')
    return [_text(argument) for argument in command]


def _environment(env: Environment) -> object:
    if not env:
        return _plain(env)
    return {_text(name): _text(value) for name, value in env.items()}


def _amounts(amounts: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in amounts.items()}


def _sweep(axes: Mapping[str, Many[Argument | float]]) -> list[dict[str, object]]:
    return [{"name": name, "values": _values(values)} for name, values in axes.items()]


def _values(values: Many[Argument | float]) -> list[str]:
    """A number may be NumPy's."""
    if isinstance(values, str | bytes):
        raise TypeError('expected a list of values, as in each=["a", "b"] or sweep={"lr": [0.1, 0.01]}')
    return [_text(value) if isinstance(value, str | bytes | os.PathLike) else str(value) for value in values]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _script(text: str | bytes) -> str:
    return _base64(os.fsencode(text) if isinstance(text, str) else text)


_ENCODERS: dict[object, _Encoder] = {
    m._Text: _text,
    list[m._Text]: _command,
    dict[m._Text, m._Text]: _environment,
    dict[str, m._Amount]: _amounts,
    list[m._Value]: _values,
    list[m.Axis]: _sweep,
    m._Script: _script,
    bytes: _base64,
}


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)
