"""Varlink interface descriptions, derived from the types that the methods really use."""

from collections.abc import Mapping

from msgspec import Struct, inspect

_SCALARS: dict[type, str] = {
    inspect.BoolType: "bool",
    inspect.IntType: "int",
    inspect.FloatType: "float",
    inspect.StrType: "string",
    inspect.BytesType: "string",
    inspect.AnyType: "object",
}


def describe(
    interface: str,
    methods: Mapping[str, tuple[type[Struct], type[Struct]]],
    errors: Mapping[str, type[Struct]],
) -> str:
    """Raises TypeError for a field that Varlink cannot express."""
    types: dict[str, str] = {}
    members = [
        f"{_comment(request)}{_comment(reply)}method {name}{_fields(request, types)} -> {_fields(reply, types)}"
        for name, (request, reply) in methods.items()
    ]
    members += [f"{_comment(fields)}error {name} {_fields(fields, types)}" for name, fields in errors.items()]
    return "\n\n".join([f"interface {interface}", *types.values(), *members]) + "\n"


def _comment(cls: type) -> str:
    return "".join(f"# {line.strip()}".rstrip() + "\n" for line in (cls.__doc__ or "").strip().splitlines())


def _fields(cls: type[Struct], types: dict[str, str]) -> str:
    info = inspect.type_info(cls)
    if not isinstance(info, inspect.StructType):
        raise TypeError(f"{cls!r} is not a msgspec.Struct")
    lines = []
    for field in info.fields:
        kind = _type(field.type, types)
        optional = "" if field.required or kind.startswith("?") else "?"
        lines.append(f"  {field.encode_name}: {optional}{kind}")
    return "(\n" + ",\n".join(lines) + "\n)" if lines else "()"


def _type(info: inspect.Type, types: dict[str, str]) -> str:
    match info:
        case inspect.UnionType(types=(inner, inspect.NoneType()) | (inspect.NoneType(), inner)):
            return "?" + _type(inner, types)
        case inspect.ListType():
            return "[]" + _type(info.item_type, types)
        case inspect.DictType(key_type=inspect.StrType()):
            return "[string]" + _type(info.value_type, types)
        case inspect.LiteralType() if all(isinstance(value, str) for value in info.values):
            return "string"
        case inspect.StructType():
            name = info.cls.__name__.lstrip("_")
            if name not in types:
                types[name] = ""  # Ends the recursion of a type that holds itself.
                types[name] = f"{_comment(info.cls)}type {name} {_fields(info.cls, types)}"
            return name
    if type(info) not in _SCALARS:
        raise TypeError(f"Varlink has no type for {info}")
    return _SCALARS[type(info)]
