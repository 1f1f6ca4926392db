"""The one place where a launch is built: of a run, a hook or a probe."""

import os
from typing import Any

import msgspec

from instar.errors import CallError
from instar.messages import Job, Limits
from instar.text import from_wire
from instard.backend import Group
from instard.config.model import Jobs
from instard.errors import cause
from instard.gpus.pool import GpuPool, without_selectors
from instard.keeper.child import look_up, own_groups
from instard.logs.log import PROXY_INDEX
from instard.model import ids, placeholders
from instard.model.job import Chain, Record, Spec
from instard.model.starting import why_keeper_is_too_old
from instard.runner import limits, rlimits
from instard.runner.groups import Groups
from instard.runner.keeper import Keeper
from instard.runner.scripts import Scripts
from instard.store import Store

_PATIENCE_SECONDS = 0.02  # For a job that nobody is attached to: if it ends so soon, one report tells all.
_encode = msgspec.json.Encoder().encode


class Launches:
    def __init__(
        self, config: Jobs, store: Store, groups: Groups, gpus: GpuPool, keeper: Keeper, scripts: Scripts
    ) -> None:
        self.scripts = scripts
        self._config = config
        self._store = store
        self._groups = groups
        self._gpus = gpus
        self._keeper = keeper
        self._own_account = {os.geteuid(): look_up(os.geteuid())}  # This spares each launch the look-up.
        self._own_groups = {os.geteuid(): own_groups()}

    def run(self, record: Record) -> str | None:
        """Returns the problem if the run must fail, and otherwise None."""
        if why_keeper_is_too_old(record, self._keeper.abilities):
            return None  # The keeper is about to be upgraded. The new link shows this run missing, and it is sent then.
        spec = self._store.specs.get(record)
        try:
            command = self.scripts.command(record.job, spec.script) if spec.script else record.job.command
        except OSError as error:
            return f"cannot copy its script to {self.scripts.folder}: {cause(error)}"
        launch = self._describe(record, spec, command)
        try:
            cgroups = self._make_group(record)
        except CallError as error:
            return str(error)
        except Exception as error:  # A plugin's backend may raise anything.
            return f"cannot make its cgroup: {cause(error)}"
        self._keeper.launch(launch, cgroups)
        return None

    def _make_group(self, record: Record) -> list[int]:
        group, trees, tree = self._groups.of(record), self._groups.trees, record.run.tree
        if tree not in trees.handles:
            raise OSError(0, "its root is gone")
        support = trees.support_of(tree)  # The config may have changed while it was queued.
        limits.require_enforceable(record.job.limits, support)
        self._gpus.require_enforceable(record.job.gpus, support)
        return group.create(record.job.limits)

    def _describe(self, record: Record, spec: Spec, command: list[str]) -> dict[str, Any]:
        job, run = record.job, record.run
        wrapper = [] if job.service else self._config.wrapper or []
        groups = self._own_groups.get(job.uid, {}) if spec.gid is None else {"gid": spec.gid, "groups": spec.groups}
        return {
            "id": ids.child_of(record),
            "argv": [*wrapper, *(map(_native, command) if "\0" in "".join(command) else command)],
            "env": {_native(name): _native(value) for name, value in _environment(record, spec).items()},
            "cwd": job.cwd and _native(job.cwd),
            "output": job.output and _native(job.output),
            "error": job.error and _native(job.error),
            "append": job.append or (run.number > 1 and record.kind != "step"),
            "folders": spec.makes_folders,
            "uid": job.uid,
            "note": _encode([job.name, job.uid, run.tree, run.gpu_keys, job.limits]).decode(),
            "account": self._own_account.get(job.uid),
            **groups,
            "rlimits": spec.rlimits,
            "chosen_rlimits": rlimits.for_keeper(job.rlimits),
            "in_step": spec.shell_managed,
            "umask": spec.umask,
            "nice": spec.nice,
            "nice_is_inherited": spec.nice_is_inherited,
            "stdin": "pipe" if spec.stdin else None,
            "terminal": spec.terminal,
            "hold": 0 if spec.attached else None,
            "listen": spec.listen,
            "notify": spec.notify,
            "probe": spec.probe,
            "patience": 0 if job.service or spec.attached or spec.stdin or spec.terminal else _PATIENCE_SECONDS,
            **self._log(record, spec),
        }

    def _log(self, record: Record, spec: Spec) -> dict[str, Any]:
        """An instance writes to its service's log, and a later run goes on in its job's."""
        job = record.job
        shared = job.service or (job.id if record.run.number > 1 else None)
        index = PROXY_INDEX if record.is_proxy else job.service_index  # The keeper knows a service's child by it.
        log = {"log": shared, "index": index, "cap": spec.log_bytes or self._config.log_size}
        return {**log, "owner": job.uid} if spec.by_user else log

    def adopt(self, record: Record) -> None:
        job, run = record.job, record.run
        child = {"id": ids.child_of(record), "boot": run.boot, "pid": job.pid, "ticks": run.ticks}
        log = self._log(record, self._store.specs.get(record))
        self._keeper.adopt({**child, **log, "at": job.started_at, "mono": run.started})

    def hook(self, chain: Chain, job: Job) -> None:
        command, _ = chain.hooks[0]
        launch = {
            "id": chain.child,
            "argv": command,
            "cwd": "/",
            "env": {"INSTAR_JOB_ID": job.id, "INSTAR_HOOK": chain.event},
            "uid": os.geteuid(),
            "umask": 0o022,
            "nice": 0,
            "output": os.devnull,
            "error": None,
            "stdin": "text",
            "text": _encode(job).decode() + "\n",
        }
        self._keeper.launch(launch)

    def probe_group(self, instance: Record) -> Group:
        return self._groups.trees.group(instance.run.tree or "", f"{ids.cgroup_of(instance)}/probe", None)

    def probe(self, child: str, instance: Record, command: list[str], cwd: str | None, spec: Spec) -> None:
        """Raises OSError if its cgroup fails."""
        job = instance.job
        env = {**spec.env, **instance.run.gpu_env, "INSTAR_PID": str(job.pid), "INSTAR_JOB_ID": job.id}
        launch = {
            "id": child,
            "argv": list(map(_native, command)),
            "cwd": cwd and _native(cwd),
            "uid": job.uid,
            "umask": spec.umask,
            "nice": spec.nice,
            "env": {name: _native(value) for name, value in env.items()},
            "chosen_rlimits": rlimits.for_keeper(job.rlimits),
            "output": None,
            "error": None,
        }
        self._keeper.launch(launch, self.probe_group(instance).create(Limits()))


def _environment(record: Record, spec: Spec) -> dict[str, str]:
    job, gpu_env = record.job, record.run.gpu_env
    env = placeholders.with_run_env(spec.env, spec.run_env, record) if spec.run_env else dict(spec.env)
    if gpu_env:
        env = without_selectors(env) | gpu_env
    id, _, step = job.id.partition(".")
    env |= job.variables
    env["INSTAR_JOB_ID"] = id
    if not job.service:
        env["INSTAR_RUN"] = str(record.run.number)
    if step:
        env["INSTAR_STEP_ID"] = job.id
    if job.nodes:
        env["INSTAR_RANK"], env["INSTAR_NODELIST"] = str(job.rank), job.nodes
        env["INSTAR_NODE_COUNT"] = str(job.nodes.count(",") + 1)
    if "_" in id:
        env["INSTAR_ARRAY_ID"], env["INSTAR_ARRAY_INDEX"] = id.split("_")
    return env


def _native(text: str) -> str:
    return from_wire(text).decode(errors="surrogateescape") if "\0" in text else text
