"""Takes new code through a keeper's life, in a scratch folder, before the real keeper execs it."""

from __future__ import annotations

import json
import os
import signal
import socket

from instard.frames import Frames
from instard.keeper import SOCKET_NAME
from instard.keeper.child import NOT_FOUND
from instard.keeper.main import Keeper, claim

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LIMIT_SECONDS = 60


def self_check(scratch: str) -> int:
    signal.alarm(_LIMIT_SECONDS)
    folder = os.path.join(scratch, "keeper")
    os.makedirs(folder)
    snapshot = claim(folder)
    assert snapshot
    keeper = Keeper(scratch, snapshot, {})
    os.chdir(folder)
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(SOCKET_NAME)
    link = Frames(sock)
    launch: dict[str, object] = {"argv": [f"{scratch}/absent"], "env": {}, "cwd": "/", "output": None, "error": None}
    launch |= {"op": "launch", "id": "1", "uid": os.geteuid(), "umask": 0, "nice": 0}
    for message in ({"op": "attach", "epoch": 1}, launch):
        link.queue(json.dumps(message).encode())
    link.flush()
    ended: list[Any] = []
    while not ended:
        keeper.turn()
        ended = [report for report in map(json.loads, link.receive()) if "exit" in report]
    assert ended[0]["failure"]["code"] == NOT_FOUND, ended
    successor = Keeper(scratch, json.loads(json.dumps(keeper.snapshot())), {})
    assert successor.snapshot()["tasks"] == keeper.snapshot()["tasks"]
    return 0
