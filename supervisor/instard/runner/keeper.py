"""What the daemon can ask of the keeper. Nothing asked is sure to arrive."""

import base64
import os
from collections.abc import Sequence
from typing import Any

from instard.model import ids
from instard.runner.keeper_link import KeeperLink


class Keeper(KeeperLink):
    def launch(self, launch: dict[str, Any], cgroups: Sequence[int] = ()) -> None:
        """`launches` builds what is sent. This takes over `cgroups`."""
        self._send({"op": "launch", **launch}, cgroups)

    def adopt(self, child: dict[str, Any]) -> None:
        self._send({"op": "adopt", "task": child})

    def ask_report(self, child: str) -> None:
        self._send({"op": "report", "id": child})

    def close_output(self, child: str, *, killed_leftovers: bool) -> None:
        self._send({"op": "drain", "id": child, "killed": killed_leftovers})

    def forget(self, child: str, *, at_once: bool = True) -> None:
        """The output of a hook or a probe goes with it."""
        self.ready.pop(child, None)
        self._send({"op": "forget", "id": child, "logs": ids.is_hook(child) or ids.is_probe(child)}, flush=at_once)

    def watch_log(self, log: str, end: int) -> None:
        self._send({"op": "watch", "id": log, "end": end})

    def set_reader_offset(self, child: str, offset: int) -> None:
        self._send({"op": "hold", "id": child, "offset": offset})

    def feed(self, child: str, offset: int, data: bytes, *, close: bool) -> None:
        encoded = base64.b64encode(data).decode()
        self._send({"op": "input", "id": child, "offset": offset, "data": encoded, "close": close})

    def resize(self, child: str, rows: int, columns: int) -> None:
        self._send({"op": "resize", "id": child, "terminal": [rows, columns]})

    def keep_socket(self, address: str, fd: int) -> None:
        self._send({"op": "socket", "address": address}, [os.dup(fd)])

    def close_socket(self, address: str) -> None:
        self._send({"op": "socket", "address": address})
