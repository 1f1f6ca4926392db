"""A submitted script, as it is to run."""

import codecs
import os

from instar._files import decode_text
from instar._units import MAX_SCRIPT_BYTES, format_size
from instar.text import from_wire
from instard.errors import refusal

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def cleaned(name: str, script: bytes) -> bytes:
    """As saved on Windows, it would fail at its first line. Any other stays as it is: it may hold binary data."""
    if len(script) > MAX_SCRIPT_BYTES:
        raise refusal("LimitExceeded", f"a script has at most {format_size(MAX_SCRIPT_BYTES)}; run it by its path")
    base = os.path.basename(from_wire(name))
    if base in (b"", b".", b"..") or len(base) > 255:
        raise refusal("InvalidRequest", "with a script, the command starts with a file name for it")
    if script.startswith(_MARKS):
        try:
            script = decode_text(script).encode()
        except UnicodeError:
            raise refusal(
                "InvalidRequest", "the script is not in the encoding that it claims; save it as UTF-8"
            ) from None
    if b"\n" not in script:
        script = script.replace(b"\r", b"\n")
    line = script.partition(b"\n")[0]
    if not script.strip():
        raise refusal("InvalidRequest", "the script is empty")
    if b"\0" in line:
        raise refusal("InvalidRequest", "that is a program and no script; run it by its path, without --script")
    if line.startswith(b"#!") and (not line[2:].strip() or len(line) > 4096):
        raise refusal("InvalidRequest", "the script's #! line must name an interpreter, as in #!/bin/sh")
    if not line.startswith(b"#!") and base.endswith((b".py", b".R", b".pl", b".rb", b".jl", b".js")):
        raise refusal(
            "InvalidRequest", "/bin/sh would run this script; start it with a line such as #!/usr/bin/env python3"
        )
    return script.replace(b"\r\n", b"\n") if line.endswith(b"\r") else script
