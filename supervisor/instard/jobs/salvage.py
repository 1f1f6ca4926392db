"""Finding live work again after the store was lost. The keeper has a note on each job, which it never reads."""

import contextlib
import logging
import os

import msgspec

from instar.messages import Job, Limits, Usage
from instard.jobs.changes import Jobs
from instard.model import ids
from instard.model.events import AskStop, Report
from instard.model.job import Record, Run, Spec
from instard.rpc.access import user_name
from instard.store import Store

log = logging.getLogger(__name__)
_INSTANCE_GRACE_SECONDS = 10.0


def skip_logged(store: Store) -> None:
    """A new or restored store must not give out an id whose log is still there."""
    store.facts.put("salvage_above", store.facts.get("salvage_above", int, store.jobs.last_number()))
    with contextlib.suppress(OSError):
        logs = os.listdir(os.path.join(store.state_dir, "logs"))
        store.jobs.skip_numbers(max(map(ids.number_of, logs), default=0))


def wanted(store: Store) -> list[str]:
    """The keeper's children that are about to get a record."""
    return store.facts.get("salvage", list[str], [])


def is_pending(store: Store) -> bool:
    return bool(wanted(store)) or store.facts.get("salvage_above", int, -1) >= 0


def notice(store: Store, strangers: set[str]) -> set[str]:
    """A child with an id that the store never gave out is from before it. Returns those that are to get a record."""
    last, earlier = store.facts.get("salvage_above", int, store.jobs.last_number()), wanted(store)
    found = [child for child in strangers if ids.number_of(child) > last or child in earlier]
    runs = [child for child in found if not ids.is_hook(child)]
    store.jobs.skip_numbers(max(map(ids.number_of, found), default=0))
    store.facts.put("salvage", runs)
    store.facts.delete("salvage_above")
    return set(runs)


def recover(store: Store, jobs: Jobs, report: Report) -> bool:
    """Returns whether the child has got a record."""
    children = wanted(store)
    if report.id not in children:
        return False
    store.facts.put("salvage", [child for child in children if child != report.id])
    if report.note is None:
        return False
    # The time limit is not restored, because an update or a suspension may have moved it since.
    name, uid, tree, gpu_keys, limits = msgspec.json.decode(report.note)[:5]
    job = Job(
        id=ids.job_of(report.id),
        name=name,
        user=user_name(uid),
        uid=uid,
        state="starting",
        command=[name],
        labels={"salvaged": "true"},
        submitted_at=report.at,
        limits=msgspec.convert(limits, Limits),
        usage=Usage(),
        gpus=len(gpu_keys),
        service=None if report.index is None else report.log,
        service_index=report.index,
        run=ids.run_number_of(report.id),
    )
    run = Run(ids.run_number_of(report.id), report.boot, tree, [] if report.exit else gpu_keys, launched=True)
    record = Record(job, run, bars_downgrade=run.number > 1)
    jobs.add(record, Spec({}, 0))
    jobs.apply(record, report)
    if job.service:  # Nothing tells which release it runs.
        jobs.apply(record, AskStop("cancelled", "replaced, as the store was lost", _INSTANCE_GRACE_SECONDS))
    log.warning("job %s (%s) is not in the store; found it through the keeper", job.id, name)
    return True
