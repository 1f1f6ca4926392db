"""A stored field with its default is left out, so a changed default would change what was stored.

A new field gets a line in defaults.txt. No line may change.
"""

from pathlib import Path

import msgspec

from instar.messages import Job
from instard.model import job, releases, service, timetable


def defaults():
    modules = job, releases, service, timetable
    structs = {each for module in modules for each in vars(module).values() if isinstance(each, type(msgspec.Struct))}
    for struct in Job, *(each for each in structs if each.__struct_config__.omit_defaults):
        for field in msgspec.structs.fields(struct):
            if not field.required:
                value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
                yield f"{struct.__name__}.{field.encode_name} {msgspec.json.encode(value).decode()}"


def test_what_is_stored_keeps_its_names_and_defaults():
    assert set(defaults()) == set(Path(__file__).with_name("defaults.txt").read_text().splitlines())
