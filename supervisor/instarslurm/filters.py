"""The options that choose jobs, which squeue, sacct and scancel share."""

from __future__ import annotations

from instar.text import to_wire
from instarslurm import hosts
from instarslurm.options import listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instarslurm.options import Given
    from instarslurm.view import View

_DEFAULTS = {"account": "", "qos": "normal", "reservation": "", "wckey": ""}


def for_the_daemon(given: Given) -> dict[str, Any]:
    """What ListJobs can choose by itself."""
    return {name: to_wire(given[name]) for name in ("user", "name") if given.get(name) and "," not in given[name]}


def chosen(rows: list[View], given: Given, *, takes_one_name: bool = False) -> list[View]:
    if users := listed(given, "user"):
        rows = [row for row in rows if row.job["user"] in users or str(row.job["uid"]) in users]
    if name := to_wire(given.get("name", "")):
        names = {name} if takes_one_name else {name, *name.split(",")}
        rows = [row for row in rows if row.name in names]
    if partitions := set(listed(given, "partition")):
        rows = [row for row in rows if partitions & set(row.partition.split(","))]
    for option, default in _DEFAULTS.items():
        if wanted := listed(given, option):
            rows = [row for row in rows if row.option(option, default) in wanted]
    if "nodelist" in given:
        nodes = hosts.expand(given["nodelist"].replace("localhost", hosts.NODE))
        rows = [row for row in rows if row.node in nodes]
    return rows
