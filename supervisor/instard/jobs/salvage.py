"""Finding live work again after the store was lost. The keeper holds a note on each job, which it never reads."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from instar.messages import Job, Limits, Usage
from instard.jobs.lifecycle import Lifecycle
from instard.jobs.record import Record, Spec
from instard.jobs.table import JobTable
from instard.rpc.access import user_name
from instard.store.database import Database

log = logging.getLogger(__name__)
_INSTANCE_GRACE_SECONDS = 10.0


def number_of(task: str) -> int:
    """0 for a task that only a later release knows."""
    return int(match[1]) if (match := re.fullmatch(r"([0-9]+)[0-9_.]*(:hook-[0-9]+)?", task)) else 0


class Salvage:
    def __init__(self, database: Database, table: JobTable, lifecycle: Lifecycle, state_dir: str) -> None:
        self._logs = os.path.join(state_dir, "logs")
        self._db = database
        self._table = table
        self._lifecycle = lifecycle

    def skip_logged(self) -> None:
        """A new or restored store must not give out an id whose log is still there."""
        self._db.put("salvage_above", self._db.get("salvage_above", int, self._table.last_number()))
        with contextlib.suppress(OSError):
            self._table.skip_numbers(max(map(number_of, os.listdir(self._logs)), default=0))

    def is_pending(self) -> bool:
        return bool(self.wanted()) or self._db.get("salvage_above", int, -1) >= 0

    def wanted(self) -> list[str]:
        return self._db.get("salvage", list[str], [])

    def notice(self, strangers: Iterable[str]) -> None:
        """A task with an id that the store never gave out is from before it."""
        strangers, last = set(strangers), self._db.get("salvage_above", int, self._table.last_number())
        found = [id for id in strangers if number_of(id) > last or id in self.wanted()]
        self._table.skip_numbers(max(map(number_of, found), default=0))
        self._db.put("salvage", [id for id in found if ":" not in id])
        self._db.write("DELETE FROM facts WHERE name = 'salvage_above'")

    def recover(self, report: dict[str, Any]) -> bool:
        id, wanted = report["id"], self.wanted()
        if id in wanted:
            self._db.put("salvage", [other for other in wanted if other != id])
        if id not in wanted or "note" not in report:
            return False
        # Not its time limit, which an update or a suspension may have moved since.
        name, uid, tree, gpu_keys, limits = msgspec.json.decode(report["note"])[:5]
        job = Job(
            id,
            name,
            user_name(uid),
            uid,
            "starting",
            [name],
            {},
            report["at"],
            msgspec.convert(limits, Limits),
            Usage(),
        )
        job.labels, job.gpus = {"salvaged": "true"}, len(gpu_keys)
        job.service, job.service_index = report.get("log"), report.get("index")
        record = Record(job, boot=report["boot"], tree=tree, launched=True)
        record.gpu_keys = gpu_keys if "exit" not in report else []
        self._table.insert(record, Spec({}, 0))
        self._lifecycle.on_report(record, report)
        if job.service:  # Nothing tells which release it runs.
            self._lifecycle.stop(record, "cancelled", "replaced, as the store was lost", _INSTANCE_GRACE_SECONDS)
        log.warning("job %s (%s) is not in the store; found it through the keeper", id, name)
        return True
