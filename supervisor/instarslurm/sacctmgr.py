"""usage: sacctmgr [OPTION...] list|show ENTITY [format=FIELD,...]

instar has no accounts, so a job may name any, and the lists of accounts, users and associations are empty.
"""

from __future__ import annotations

from instarslurm import CLUSTER
from instarslurm.failure import BadOption
from instarslurm.options import Syntax, refusal
from instarslurm.tables import Report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel
    from instarslurm.tables import Value

SYNTAX = Syntax("n:noheader p:parsable P:parsable2", "s:associations i:immediate Q:quiet r:readonly v:verbose")
_ENTITIES: dict[str, tuple[str, list[dict[str, str]]]] = {  # The usual fields, and the rows.
    "account": ("Account,Descr,Org", []),
    "association": ("Cluster,Account,User,Partition,QOS", []),
    "cluster": ("Cluster", [{"Cluster": CLUSTER}]),
    "qos": ("Name,Priority,MaxWall", [{"Name": "normal", "Priority": "0"}]),
    "user": ("User,DefaultAccount,Admin", []),
}
_FIELDS = """
    Account 10, Admin 9 AdminLevel, Cluster 10, Def~Acct 10 DefaultAccount, Def~QOS 9 DefaultQOS, Descr 20 Description,
    Flags 20, GrpJobs 7, GrpSubmit 9 GrpSubmitJobs, GrpTRES 13, GrpTRESMins 13, GrpWall 11, MaxJobs 7,
    MaxJobsPU 9 MaxJobsPerUser, MaxSubmit 9 MaxSubmitJobs, MaxSubmitPU 11 MaxSubmitJobsPerUser,
    MaxTRES 13 MaxTRESPerJob, MaxTRESPU 13 MaxTRESPerUser, MaxWall 11 MaxWallDurationPerJob, Name 10,
    Org 20 Organization, Partition 10, Priority 10, QOS 20, Share 9 Fairshare, User 10
"""


def _field(title: str) -> Value:
    return lambda row: row.get(title, "")


def main(channel: Channel, words: list[str]) -> None:
    given, others = SYNTAX.parse(words, anywhere=True)
    if len(others) < 2:
        raise BadOption("say what to list, as in `sacctmgr list qos`")
    action, entity, *conditions = others
    if not action or not any(each.startswith(action.lower()) for each in ("list", "show")):
        raise refusal(f"sacctmgr {action}", "it has no accounts; shares and caps are in [queue] in its config")
    found = [name for name in _ENTITIES if entity and f"{name}s".startswith(entity.lower())]
    if not found:
        raise BadOption(f"there is no list of {entity}; choose from {', '.join(_ENTITIES)}")
    usual, rows = _ENTITIES[found[0]]
    chosen = [each.partition("=")[2] for each in conditions if each.lower().startswith("format=")]
    table = {key.strip(): _field(key.split()[0]) for key in _FIELDS.split(",")}
    Report(table, ",".join(chosen) or usual, given).print(rows)
