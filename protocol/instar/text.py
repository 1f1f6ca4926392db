"""Bytes inside JSON strings.

Arguments, environments and paths are bytes, and JSON carries only Unicode. None of them can hold NUL,
so NUL is free to be the escape: a byte that is not UTF-8 travels as NUL and two hex digits, 80 to ff.
Ordinary text is its own encoding.
"""

import re

# Most text needs neither, so they are compiled only when it does.
_UNDECODED = "[\udc80-\udcff]"
_ESCAPED = "\0([89a-f][0-9a-f])"


def to_wire(value: str | bytes) -> str:
    """Encode bytes, or a string as `sys.argv` and `os.environ` give it."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if value.isascii():
        return value
    return re.sub(_UNDECODED, lambda match: f"\0{ord(match[0]) - 0xDC00:02x}", value)


def from_wire(value: str) -> bytes:
    """The bytes that `to_wire` was given."""
    if "\0" in value:
        value = re.sub(_ESCAPED, lambda match: chr(0xDC00 + int(match[1], 16)), value)
    return value.encode(errors="surrogateescape")


def printable(value: str) -> str:
    """Wire text on one line, with nothing in it that a terminal would act on."""
    if value.isprintable():
        return value
    value = re.sub(_ESCAPED, r"\\x\1", to_wire(value))
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in value)
