"""import: prints the services of another supervisor's file as our config, and the notes that go with them."""

from __future__ import annotations

import argparse
import json
import re
import sys

from instar._channel import Channel
from instar.text import printable
from instarctl import procfile, supervisord, values
from instarctl.output import Failure, UsageError, complain, print_json
from instarctl.supervisord_file import MAX_BYTES


def import_arguments(parser: argparse.ArgumentParser) -> None:
    port = values.number(int, 1, procfile.MAX_PORT)
    parser.add_argument(
        "--port", type=port, metavar="N", help="the port of a Procfile's web; default: PORT in .env, or 5000"
    )
    parser.add_argument("format", choices=["supervisord", "procfile"])
    parser.add_argument("file", metavar="FILE")


def import_(channel: Channel, options: argparse.Namespace) -> None:
    if options.format == "procfile":
        heading = "note"
        services, notes = procfile.convert(options.file, options.port)
    elif options.port:
        raise UsageError("--port goes with procfile")
    else:
        heading = "not carried over"
        services, notes = supervisord.convert(options.file)
    if options.json:
        print_json({"services": services, "notes": notes})
        return
    lines = [f"# {heading.capitalize()}: {printable(note)}" for note in notes]
    for name, settings in services.items():
        lines += ["", f"[services.{name}]", *(f"{key} = {to_toml(value)}" for key, value in settings.items())]
    config = "\n".join(lines).encode() + b"\n"
    if len(config) > MAX_BYTES:
        raise Failure(f"{options.file} makes a config of more than 4 MiB; import its programs a few at a time")
    sys.stdout.buffer.write(config)
    if notes and not sys.stdout.isatty():
        complain("\n  ".join([f"{heading}:", *map(printable, notes)]))


def to_toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (
            f"{key if re.fullmatch('[A-Za-z0-9_-]+', key) else to_toml(key)} = {to_toml(v)}" for key, v in value.items()
        )
        return f"{{ {', '.join(pairs)} }}"
    text = json.dumps(value, ensure_ascii=False)
    if re.search("[\ud800-\udfff]", text):
        raise Failure("a path or an environment variable is not UTF-8, which TOML cannot hold")
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
