"""The options that choose jobs, which squeue, sacct and scancel share."""

from __future__ import annotations

from instarslurm import hosts
from instarslurm.options import listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instarslurm.options import Given
    from instarslurm.view import View

_DEFAULTS = {"account": "", "qos": "normal", "reservation": "", "wckey": ""}


def for_the_daemon(given: Given) -> dict[str, Any]:
    """What ListJobs can choose by itself. A name is not, as the tasks of an array keep theirs when it is renamed."""
    return {"user": users[0]} if len(users := listed(given, "user")) == 1 else {}


def chosen(rows: list[View], given: Given) -> list[View]:
    if users := listed(given, "user"):
        rows = [row for row in rows if row.job["user"] in users or str(row.job["uid"]) in users]
    if names := listed(given, "name"):
        rows = [row for row in rows if row.name in names or row.name == given["name"]]
    if partitions := set(listed(given, "partition")):
        rows = [row for row in rows if partitions & set(row.partition.split(","))]
    for name, default in _DEFAULTS.items():
        if wanted := listed(given, name):
            rows = [row for row in rows if row.option(name, default) in wanted]
    if "nodelist" in given:
        nodes = hosts.expand(given["nodelist"].replace("localhost", hosts.NODE))
        rows = [row for row in rows if row.node in nodes]
    return rows
