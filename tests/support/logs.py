"""Reading a log from its files, with no daemon."""

import msgspec

from instar.messages import LogsRequest
from instard.logs.log import Log
from instard.logs.reading import Reading, Source

CAP = 1 << 16


def read(state_dir, **options):
    progress, chunks = {}, []
    request = LogsRequest("1", **options)
    while (more := Reading(Log(state_dir, "1"), Source("1", True), request, progress).step(only_one=False)) is not None:
        chunks, progress = chunks + more, msgspec.json.decode(msgspec.json.encode(progress))
    return chunks
