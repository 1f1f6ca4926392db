"""How values are written. `extra` tells `convert`; the model holds seconds, bytes and absolute paths."""

from typing import Annotated

from msgspec import Meta

from instar._units import MAX_SECONDS

Finite = Annotated[float, Meta(le=MAX_SECONDS, extra={"written": "duration"})]
Timeout = Annotated[float, Meta(ge=0.01, le=MAX_SECONDS, extra={"written": "duration"})]
Size = Annotated[int, Meta(extra={"written": "size"})]
Memory = Annotated[int, Meta(ge=4096, extra={"written": "size"})]
LogSize = Annotated[int, Meta(ge=1 << 16, extra={"written": "size"})]
Buffered = Annotated[int, Meta(ge=4 << 20, extra={"written": "size"})]  # Room for the largest request and reply.
Path = Annotated[str, Meta(min_length=1, extra={"written": "path"})]
Address = Annotated[str, Meta(extra={"written": "address"})]
Source = Annotated[str, Meta(min_length=1, extra={"written": "plugin"})]
Command = Annotated[list[str], Meta(min_length=1, extra={"written": "command"})]
Words = Annotated[list[str], Meta(min_length=1, extra={"written": "words"})]
Environment = Annotated[dict[str, str], Meta(extra={"written": "environment"})]
Rlimits = Annotated[dict[str, str], Meta(extra={"written": "rlimits"})]
Signal = Annotated[int, Meta(extra={"written": "signal"})]
Mode = Annotated[int, Meta(extra={"written": "mode"})]
Count = Annotated[int, Meta(ge=1, le=2**31)]
Cpus = Annotated[float, Meta(ge=0.01, le=1e6)]
Pids = Annotated[int, Meta(ge=1, le=4194304)]
