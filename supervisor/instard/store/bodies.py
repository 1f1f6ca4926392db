"""Records as the JSON that every release reads."""

from typing import Any

import msgspec

from instar.messages import Job, Limits, Usage
from instard.config.services import Service as Settings
from instard.model.job import Record, Run
from instard.model.service import Service

encode = msgspec.json.Encoder().encode
_decode_record = msgspec.json.Decoder(Record).decode
_decode_run = msgspec.json.Decoder(Run).decode
_decode_service = msgspec.json.Decoder(Service).decode


class _TerseJob(Job, omit_defaults=True):
    """Most of a job's fields have their defaults, which every release fills in as it reads."""


TERSENESS = len(encode(Job("", "", "", 0, "", [], {}, 0, Limits(), Usage())))  # About the most bytes that this saves.


def encode_record(record: Record) -> bytes:
    """The first release expects the fields of the run beside those of the record, in one object."""
    job = _TerseJob(*msgspec.structs.astuple(record.job))
    own, run = encode(msgspec.structs.replace(record, job=job, run=msgspec.UNSET)), encode(record.run)
    return own if run == b"{}" else b"%s,%s" % (own[:-1], run[1:])


def decode_record(body: bytes) -> Record:
    record = _decode_record(body)
    record.run = _decode_run(body)
    return record


def decode_service(body: bytes) -> Service:
    """A setting whose value only a later release knows falls back to its default, until the next deploy."""
    try:
        return _decode_service(body)
    except msgspec.ValidationError:
        service = msgspec.json.decode(body, type=dict[str, Any])
    for target in (service.get("live"), service.get("next")):
        if isinstance(target, dict) and isinstance(settings := target.get("settings"), dict):
            target["settings"] = {key: value for key, value in settings.items() if _is_known(key, value)}
    return msgspec.convert(service, Service)


def _is_known(key: str, value: object) -> bool:
    try:
        msgspec.convert({"command": ["true"], key: value}, Settings)
    except msgspec.ValidationError:
        return False
    return True
