"""The method Rerun. It builds a request for Submit, so the new job meets every check that any other does."""

import msgspec

from instar import messages as m
from instar._units import UNLIMITED
from instard.api.lookup import find, find_own
from instard.api.submission import Submission
from instard.config import model
from instard.errors import refusal
from instard.model import arrays, sweeps
from instard.model.job import Recipe, Record
from instard.rpc.calls import Call, More, Wait
from instard.store import Store

_TASKS_PER_STEP = 2000
_MAX_SPANS = 8192
_MERGED = ("id", "failed", "key", "labels", "env", "base_env", "rlimits", "array")


class Rerunning:
    def __init__(self, config: model.Jobs, store: Store, submission: Submission) -> None:
        self._config = config
        self._store = store
        self._submission = submission

    def rerun(self, call: Call, request: m.RerunRequest) -> m.Submitted | More | Wait:
        store, essence = self._store, msgspec.structs.replace(request, base_env={}, inherit=[])
        if id := store.keys.find(call.caller.uid, "Rerun", request.key, essence):
            return m.Submitted(id)
        record = find_own(store, call.caller, request.id, "rerun")
        _require_rerunnable(record, request)
        if request.failed and record.job.array and not self._find_failures(call, record):
            return More([])
        source = find(store, record.job.parent) if record.job.parent else record
        new, warnings = self._like(source, call, request)
        new.array = _array(record, source, call, request)
        reply = self._submission.submit(call, new)
        if isinstance(reply, m.Submitted):
            store.keys.record(call.caller.uid, "Rerun", request.key, essence, reply.id)
            reply.warnings = [*warnings, *reply.warnings]
        return reply

    def _find_failures(self, call: Call, array: Record) -> bool:
        """Adds to the first and last index of each span of them, in the call's progress. Returns whether it is done."""
        summary, spans = array.job.array, call.progress.setdefault("spans", [])
        assert summary
        first = call.progress.get("position", 0)
        call.progress["position"] = end = min(first + _TASKS_PER_STEP, summary.tasks)
        indices = list(arrays.indices_between(summary, first, end))
        outcomes = self._store.jobs.outcomes(f"{array.job.id}_{index}" for index in indices)
        for index in indices:
            if outcomes.get(f"{array.job.id}_{index}") == "succeeded":
                continue
            if spans and spans[-1][1] == index - 1:
                spans[-1] = [spans[-1][0], index]
            else:
                spans.append([index, index])
        call.progress["spans"] = spans
        if len(spans) > _MAX_SPANS:
            raise refusal("LimitExceeded", f"the failed tasks are over {_MAX_SPANS} ranges; rerun parts with --array")
        return bool(end == summary.tasks)

    def _like(self, source: Record, call: Call, request: m.RerunRequest) -> tuple[m.SubmitRequest, list[str]]:
        job, limits = source.job, source.job.limits
        recipe, env = self._store.recipes.get(job.id) or (Recipe(), None)
        if job.script and not recipe.script:
            raise refusal("WrongState", f"the script of job {job.id} was lost; submit it anew", id=job.id)
        has_lost_patterns = (job.output or job.error) and not recipe.patterns and not job.array
        has_new_files = request.output and (request.error or job.error == job.output)
        if has_lost_patterns and not (has_new_files or request.append):
            problem = f"an earlier release ran job {job.id}, so a %j in the name of its output is not known"
            raise refusal("WrongState", f"{problem}; give --output and --error, or --append", id=job.id)
        output, error = recipe.patterns or (job.output, job.error)
        new = m.SubmitRequest(
            job.command,
            name=job.name,
            labels=job.labels | request.labels,
            cwd=job.cwd,
            umask=recipe.umask,
            user=None if job.uid == call.caller.uid else str(job.uid),
            output=output,
            error=None if error == output else error,
            append=job.append,
            nice=recipe.nice,
            rlimits=recipe.chosen_rlimits | request.rlimits,
            script=recipe.script,
            run_env=recipe.run_env,
            make_folders=recipe.makes_folders,
            numbered=bool(job.array and job.array.numbered),
            priority=job.priority if call.caller.is_admin else min(job.priority, 0),
            time_seconds=job.time_seconds,
            unlimited_time=job.time_seconds is None and self._config.maxima.time == UNLIMITED,
            memory_bytes=limits.memory_bytes,
            swap_bytes=limits.swap_bytes,
            cpus=limits.cpus,
            cpuset=limits.cpuset,
            max_pids=limits.max_pids,
            gpus=job.gpus,
            warn_signal=job.warn_signal,
            warn_seconds=job.warn_seconds,
            warn_to=job.warn_to,  # type: ignore[arg-type]
            retries=job.retries,
            retry_delay_seconds=job.retry_delay_seconds,
            preemptible=job.preemptible,
            notify=job.notify and self._submission.can_notify(job.user),
        )
        for name in set(request.__struct_fields__) - {*_MERGED, "unlimited_time"}:
            if (value := getattr(request, name)) is not None:
                setattr(new, name, value)
        if request.unlimited_time:
            new.time_seconds, new.unlimited_time = None, True
            new.warn_signal, new.warn_seconds, new.warn_to = request.warn_signal, request.warn_seconds, "main"
        if not new.retries:
            new.retry_delay_seconds = request.retry_delay_seconds or 0
        if new.nice:
            new.inherit = [each for each in new.inherit if each != "nice"]
        if source.has_sweep:
            axes = dict(self._store.sweeps.get(job))
            new.each = axes.pop(sweeps.ITEM, None)
            new.sweep = [m.Axis(name, values) for name, values in axes.items()]
        warnings = _set_environment(new, job, recipe, env, request)
        if job.notify and not new.notify and request.notify is None:
            warnings.append(f"this node no longer has a way to notify {job.user}, so the new job has no --notify")
        if recipe.stdin or recipe.terminal:
            warnings.append(f"job {job.id} could read from a client, and the new one has no input")
        return new, warnings


def _set_environment(
    new: m.SubmitRequest, job: m.Job, recipe: Recipe, kept: dict[str, str] | None, request: m.RerunRequest
) -> list[str]:
    if kept is not None:
        chosen = kept if new.user else {name: kept[name] for name in recipe.chosen_env if name in kept}
        new.base_env, new.env = kept, chosen | request.env
        return []
    why = "as it succeeded" if job.state == "succeeded" else "any more; see retention.rerun"
    if lost := [name for name in recipe.chosen_env if name not in request.env]:
        names = ", ".join(lost[:10]) + (", ..." if lost[10:] else "")
        message = f"the environment of job {job.id} is not kept {why}; give {names} again, with --env or --env-file"
        raise refusal("WrongState", message, id=job.id)
    new.base_env, new.env = request.base_env, request.env
    return [f"the environment of job {job.id} is not kept {why}, so the new job gets yours"]


def _require_rerunnable(record: Record, request: m.RerunRequest) -> None:
    job = record.job
    if job.schedule:
        raise refusal("InvalidRequest", f"job {job.id} is a schedule's; use `instar start {job.schedule}`")
    if record.kind in ("step", "instance") or job.nodes or job.labels.get("salvaged"):
        raise refusal("InvalidRequest", f"only a job, an array or a task can be rerun, and {job.id} is none of those")
    if not record.is_finished:
        message = f"job {job.id} is still {job.state}; wait for it, or use `instar requeue`"
        raise refusal("WrongState", message, id=job.id)
    if request.failed and job.state == "succeeded":
        raise refusal("WrongState", f"job {job.id} succeeded, so nothing failed to be rerun", id=job.id)
    if request.failed and (request.array or "").partition("%")[0]:
        raise refusal("InvalidRequest", "--failed chooses the tasks, so --array takes only how many at once, as in %4")


def _array(record: Record, source: Record, call: Call, request: m.RerunRequest) -> str | None:
    summary = source.job.array
    if summary is None:
        return request.array
    indices, _, limit = (request.array or "").partition("%")
    if record.job.array_index is not None:
        indices = indices or str(record.job.array_index)
    elif request.failed:
        indices = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in call.progress["spans"])
    return f"{indices or summary.indices}%{limit or summary.limit}"
