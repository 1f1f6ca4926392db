"""From the options of sbatch, salloc or srun to a new job."""

from __future__ import annotations

import math
import os
import pwd

from instar.errors import CallError, KeyConflict, NotEnforceable
from instar.text import to_wire
from instarslurm import labels, values, variables
from instarslurm.failure import Failure
from instarslurm.options import listed, refusal
from instarslurm.shape import Shape

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel
    from instarslurm.options import Given

_WAITS = {"afterany": "afterAny", "afterok": "afterOk", "afternotok": "afterFail"}
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_SINGLETON_TRIES = 100
_FILLED_IN = {
    "SLURM_JOB_ID": "%{number}",
    "SLURM_JOBID": "%{number}",
    "SLURM_RESTART_COUNT": "%{restarts}",
    variables.OWNER_VARIABLE: "%{id}",
}


def here() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise Failure("this directory no longer exists; change to another") from None


def process(given: Given) -> dict[str, Any]:
    """The fields of Submit that a job and a step have alike."""
    umask = os.umask(0)
    os.umask(umask)
    cwd = os.path.normpath(os.path.join(here(), given.get("chdir", "")))
    request = {"cwd": to_wire(cwd), "umask": umask, "inherit": ["rlimits", "groups", "nice"]}
    if (limits := given.get("propagate", "").upper()) not in ("", "ALL"):
        request |= {"inherit": ["groups", "nice"], "rlimits": _own_limits(set(limits.split(",")) - {"NONE"})}
    if "time" in given:
        seconds = values.time_limit(given["time"])
        request |= {"unlimitedTime": True} if seconds == math.inf else {"timeSeconds": seconds}
    return request


def _own_limits(names: set[str]) -> dict[str, str]:
    import resource

    if unknown := [name for name in names if not hasattr(resource, f"RLIMIT_{name}")]:
        raise Failure(f"--propagate takes ALL, NONE or limits such as STACK,NOFILE, and not {min(unknown)!r}")
    pairs = {name.lower(): resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in names}
    return {name: ":".join("unlimited" if each < 0 else str(each) for each in pair) for name, pair in pairs.items()}


def account_of(given: Given) -> tuple[str, int]:
    """The name and the uid of the job's user."""
    user = given.get("uid", str(os.geteuid()))
    try:
        account = pwd.getpwuid(int(user)) if values.is_number(user) else pwd.getpwnam(user)
    except (KeyError, OverflowError):
        if "uid" in given:
            raise Failure(f"there is no user {user}") from None
        return user, int(user)
    return account.pw_name, account.pw_uid


class Allocation:
    """A caller adds its command to `request`, and more variables to `variables`."""

    def __init__(self, channel: Channel, kind: str, given: Given, default_name: str) -> None:
        self._channel, self._given = channel, given
        self.name = to_wire(given.get("job-name") or default_name)
        if len(self.name) > 256:
            raise Failure("--job-name takes at most 256 characters")
        self.user, uid = account_of(given)
        self.shape = shape = Shape(given)
        memory = self._take_all_if_asked(shape)
        kept = given | {name: str(values.mebibytes(given[name])) for name in _MEMORY if name in given}
        kept |= {"ntasks": str(shape.tasks)} if shape.tasks else {}
        if "requeue" in given and "no-requeue" in given:
            kept.pop(min("requeue", "no-requeue", key=list(given).index))
        self.request: dict[str, Any] = {
            **process(given),
            "name": self.name,
            "labels": labels.of(kind, kept),
            "user": given.get("uid"),
            "cpus": shape.cpus,
            "gpus": shape.gpus,
            "memoryBytes": memory,
            "priority": _priority(given),
            "hold": "hold" in given,
            "beginAt": max(values.moment(given["begin"]), 0) if "begin" in given else None,
        }
        self._add_warning(kind)
        self._is_singleton = False
        self._add_dependencies()
        options = labels.options(self.request["labels"])
        self.variables = variables.of_job(self.name, self.user, uid, options, shape.cpus, shape.gpus or 0)
        self.variables |= {"SLURM_SUBMIT_DIR": to_wire(here()), "INSTAR_SOCKET": to_wire(channel.path)}
        if uid == os.geteuid():
            self.variables["SLURM_JOB_GID"] = str(os.getegid())
        self.filled_in = _FILLED_IN | ({"SLURM_JOB_GPUS": "%{gpus}"} if shape.gpus else {})
        self.request["baseEnv"] = variables.without_stale(variables.exported(given, logs_in=kind == "batch"))

    def _take_all_if_asked(self, shape: Shape) -> int | None:
        """For --exclusive and --mem=0. Returns the bytes of memory."""
        scope = self._given.get("exclusive")
        if scope and scope not in ("exclusive", "1"):
            raise refusal(f"--exclusive={scope}", "give --exclusive alone")
        if scope is not None:
            status = self._channel.call("Status")
            shape.cpus = max(int(status["total"]["cpus"]), shape.cpus)
            if "devices" in status["cgroup"]["controllers"]:
                shape.gpus = max(status["total"]["gpus"], shape.gpus or 0)
        if shape.memory == 0:
            return int(self._channel.call("Status")["total"]["memoryBytes"])
        return shape.memory and shape.memory * values.MIB

    def _add_warning(self, kind: str) -> None:
        if "signal" not in self._given:
            return
        wish, _, lead = self._given["signal"].partition("@")
        flags, _, name = wish.rpartition(":")
        if lead and not values.is_number(lead):
            raise Failure(f"--signal takes [B:]SIGNAL[@SECONDS], not {self._given['signal']!r}")
        number, limit = values.signal_number(name), self.request.get("timeSeconds")
        if "time" not in self._given:
            limit = self._channel.call("Status").get("defaultTimeSeconds")
        if limit is None:
            return  # There is no end to warn of.
        seconds = max(int(lead or 60), 1)
        if seconds >= limit:  # At the very start, the program would have no handler yet.
            seconds = max(limit - 30, limit / 2)
        whom = {"batch": "main" if "B" in flags.upper() else "steps", "salloc": "steps", "srun": "all"}[kind]
        self.request |= {"warnSignal": number, "warnSeconds": seconds, "warnTo": whom}

    def _add_dependencies(self) -> None:
        if "?" in self._given.get("dependency", ""):
            raise refusal("? in --dependency", "use commas, to wait for all of them")
        for term in listed(self._given, "dependency"):
            kind, *ids = term.split(":")
            if values.is_number(kind.partition("_")[0]):
                kind, ids = "afterany", [kind, *ids]
            if term.lower() == "singleton":
                self._is_singleton = True
            elif kind.lower() in ("after", "aftercorr", "afterburstbuffer", "expand"):
                raise refusal(f"--dependency={kind}", "use afterok, afterany, afternotok or singleton")
            elif kind.lower() not in _WAITS or not ids or not all(ids):
                raise Failure(
                    f"{term!r} is no dependency; write afterok:12, afterany:12:13, afternotok:12 or singleton"
                )
            else:
                from instarslurm import lookup

                found = (lookup.instar_id(self._channel, id.removesuffix("_*")) for id in ids)
                self.request.setdefault(_WAITS[kind.lower()], []).extend(found)

    def submit(self) -> str:
        run_env = {name: value.replace("%", "%%") for name, value in self.variables.items()}
        self.request["runEnv"] = run_env | self.filled_in
        try:
            return self._submit_in_turn()
        except NotEnforceable:
            if self.shape.cpus > 1 or {"cpus-per-task", "cpus-per-gpu", "exclusive"} & self._given.keys():
                raise
        # Nobody asked for this one CPU, so a node that cannot hold a job to it still runs the job.
        self.request["cpus"] = None
        if "array" in self.request and "%" not in self._given["array"]:
            self.request["array"] = self.request["array"].partition("%")[0]
        return self._submit_in_turn()

    def _submit_in_turn(self) -> str:
        if not self._is_singleton:
            return str(self._channel.call("Submit", **self.request)["id"])
        from instarslurm import lookup

        # The key names the last namesake, so of two that saw the same one, only the first is taken.
        request = self.request | {"runEnv": self.request["runEnv"] | {f"NONCE_{os.urandom(8).hex()}": ""}}
        refused: CallError | None = None
        last = "0"
        for _ in range(_SINGLETON_TRIES):
            listing = lookup.pages(self._channel, all=True, name=self.name, user=self.user)
            namesakes = [job for job in listing if not job["parent"] and not job["service"]]
            last = max([last, *(job["id"] for job in namesakes)], key=int)
            waits = [*request.get("afterAny", ()), *(job["id"] for job in namesakes if job["finishedAt"] is None)]
            key = f"singleton {last} {self.name}"[:256]
            try:
                return str(self._channel.call("Submit", **request | {"afterAny": waits, "key": key})["id"])
            except KeyConflict as error:
                refused, last = error, error.parameters["id"]
        raise Failure(f"too many jobs of this name are submitted at once; try again ({refused})")


def _priority(given: Given) -> int | None:
    for name, sign in (("priority", 1), ("nice", -1)):
        if name in given:
            text = given[name] or "100"
            if not values.is_number(text.removeprefix("-").removeprefix("+")):
                raise Failure(f"--{name} takes a whole number, not {text!r}")
            return max(min(sign * int(text), 10**6), -(10**6))
    return None
