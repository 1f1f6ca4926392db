"""The one way in which a job changes: ask the model, save, and leave the actions for after the commit."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import ParamSpec

import msgspec

from instar.errors import CallError
from instar.messages import Job
from instard.config import model as config
from instard.model import effects, lifecycle
from instard.model.events import Amend, AskStop, Event, FreezeTried, Resume, Suspend, Thawed, Tick
from instard.model.job import Recipe, Record, Spec
from instard.model.transition import Surroundings
from instard.runner import clock
from instard.runner.actions import Runner
from instard.store import BadRecord, Store, StoreError, topics
from instard.worker import Slice

_P = ParamSpec("_P")


class Jobs:
    """Its methods run inside a transaction."""

    def __init__(self, store: Store, runner: Runner, settings: config.Config, hooks: Sequence[config.Hook]) -> None:
        self._store = store
        self._runner = runner
        self._settings = settings.jobs
        self._half_life = settings.queue.half_life
        self._keeps_environments = settings.retention.rerun > 0
        self._hooks = hooks
        self._unsaved: dict[str, tuple[Record, Record]] | None = None  # Arrays, as they were and as they are.
        self.answers: list[tuple[str, Event]] = []  # From actions. The job loop takes them in its next turn.

    @contextlib.contextmanager
    def saving_arrays_once(self) -> Iterator[None]:
        """For a block that moves many tasks, and reads no array from the store after one of its tasks has moved."""
        self._unsaved = unsaved = dict[str, tuple[Record, Record]]()
        try:
            yield
        finally:
            self._unsaved = None
        for before, array in unsaved.values():
            self._blaming(array, self._apply, array, Tick(), True, None, before)

    def _tell_array(self, id: str, event: Event, array: Record | None) -> None:
        if self._unsaved is not None and id in self._unsaved:
            array = self._unsaved[id][1]
        if (array := array or self._store.jobs.get(id)) is None:
            return
        if self._unsaved is None:
            self.apply(array, event)
            return
        if id not in self._unsaved:
            self._unsaved[id] = array.snapshot(), array
        self._blaming(array, lifecycle.handle, array, event, clock.now(), Surroundings(self._settings), ticks=False)

    def _blaming(self, record: Record, act: Callable[_P, object], *arguments: _P.args, **options: _P.kwargs) -> None:
        """What this raises by surprise makes a suspect of the record."""
        try:
            act(*arguments, **options)
        except (StoreError, CallError):
            raise
        except Exception as error:
            raise self._store.suspect(record.job.id, error) from None

    def add(self, record: Record, spec: Spec, *, starts_at_once: bool = False) -> None:
        """With `starts_at_once`, it is the caller's `Start` that saves the record."""
        job = record.job
        record.is_plain, record.makes_folders = Recipe.of(spec) == Recipe(), spec.makes_folders
        spec_bytes = self._store.specs.put(record, spec)
        if not job.service:
            self._store.charges.add(record, spec_bytes)
        self._store.bookings.enter(record)
        if job.state == "queued":
            self._store.events.append(job)
        if not starts_at_once:
            self._save(
                Record(msgspec.structs.replace(job, state="queued"), bars_downgrade=record.bars_downgrade), record
            )

    def catch_up(self, array: Record) -> None:
        """Stops the tasks that the array's stop has not reached."""
        assert array.stop
        share, stop = Slice(), array.stop
        for task in map(self._store.jobs.get, self._store.jobs.unstopped_member_ids(array.job.id)):
            if task and not task.is_ending:
                # A long grace must not get around a suspension or a time limit.
                grace = min(stop.grace, self._settings.grace) if task.suspension or task.deadline else stop.grace
                self.apply(task, AskStop(stop.final_state, stop.reason, grace), ticks=False)
                if share.is_over():
                    self._store.jobs.wake(array.job.id)
                    return

    def next_step_id(self, job: Record) -> str:
        job.steps += 1
        self._store.jobs.put(job, clock.now().wall)
        return f"{job.job.id}.{job.steps}"

    def tell(self, id: str, event: Event, *, ticks: bool = True) -> None:
        if record := self._store.jobs.get(id):
            self.apply(record, event, ticks=ticks)

    def apply(self, record: Record, event: Event, *, ticks: bool = True, array: Record | None = None) -> None:
        """`record` must be as the store has it. It is changed, but what its members do in turn is not in it.

        A task that has come from `next_task` brings its `array`.
        """
        self._blaming(record, self._apply, record, event, ticks, array, record.snapshot())

    def _apply(self, record: Record, event: Event, ticks: bool, array: Record | None, before: Record) -> None:
        now = clock.now()
        surroundings = self._surroundings(record, event, now.mono)
        asked = lifecycle.handle(record, event, now, surroundings, ticks=ticks)
        if asked is None:
            return
        if isinstance(event, Suspend | Resume):
            self._drop_freezer_answers(record.job.id)
        if effects.Look() in asked:
            asked.remove(effects.Look())
            asked += lifecycle.handle(record, self._runner.look(record), now, surroundings) or []
        for effect in asked:  # These show the job on its way to the state that is saved.
            if isinstance(effect, effects.Announce):
                self._store.events.append(effect.job)
        self._save(before, record)
        saved = record.snapshot()  # The caller may change the record again before the commit.
        for effect in asked:
            if isinstance(effect, effects.Action):
                self._store.after_commit(functools.partial(self._perform, saved, effect))
            elif isinstance(effect, effects.Tell):
                self._tell_array(effect.id, effect.event, array)
            else:
                self._change(record, effect)

    def _drop_freezer_answers(self, id: str) -> None:
        """They are about an earlier wish. The record asks again for what it wants now."""
        self.answers = [each for each in self.answers if each[0] != id or not isinstance(each[1], FreezeTried | Thawed)]

    def _surroundings(self, record: Record, event: Event, now: float) -> Surroundings:
        waits = self._store.waits.of(record.job.id) if record.is_waiting else {}
        may_be_overdue = isinstance(event, Amend) or now >= (record.deadline or math.inf)
        has_exited = may_be_overdue and not record.is_ending and self._runner.has_exited(record)
        steps, abilities = self._store.jobs.steps(record), self._runner.keeper.abilities
        hooks = () if record.is_proxy else self._hooks
        return Surroundings(self._settings, hooks, steps, waits, abilities, has_exited)

    def _perform(self, record: Record, action: effects.Action) -> None:
        try:
            answer = self._runner.perform(record, action)
        except BadRecord:
            return
        except Exception as error:
            self._store.suspect(record.job.id, error)
            return
        if answer:
            self.answers.append((record.job.id, answer))
            self._store.jobs.alarm.ring()

    def _change(self, record: Record, change: effects.Change) -> None:
        store = self._store
        match change:
            case effects.TellMembers(event, ids):
                for id in ids or store.jobs.member_ids(record.job.id):
                    self.tell(id, event, ticks=False)
            case effects.Wake(id):
                store.jobs.wake(id)
            case effects.CancelUnstarted(tasks):
                store.bookings.cancel_unstarted(record, tasks)
                store.after_commit(functools.partial(store.notifier.notify_all, _about_tasks_of(record.job.id)))
            case effects.KeepRun(ended, cause):
                store.charges.grow(record.job.parent or record.job.id, store.jobs.keep_run(ended))
                store.tallies.add("later runs", cause)
                self._account_for(ended)
                self._charge_log(ended)
                store.announce(topics.ANY_FINISHED)

    def _charge_log(self, record: Record) -> None:
        """While nothing writes to it. The keeper counts it otherwise."""
        if record.log_end:
            size = record.log_size or min(record.log_end, self._settings.log_size)
            self._store.charges.add_log(record, size, clock.now().wall)

    def _account_for(self, ended: Record) -> None:
        self._store.ledger.add(ended)
        if not ended.job.service:
            self._store.past_use.add(ended, clock.now().wall, self._half_life)

    def _save(self, before: Record, record: Record) -> None:
        store, job = self._store, record.job
        has_moved = job.state != before.job.state
        store.jobs.put(record, clock.now().wall)
        if store.bookings.follow(before, record) or _moves_its_end(before, record):
            store.queue.alarm.ring()
        is_own_entry = record.kind == "job" and job.id.isdecimal()  # A salvaged task has lost its array.
        if record.kind == "array" or (is_own_entry and "queued" in (before.job.state, job.state)):
            store.queue.follow(record, before)
        if record.log_end and (before.job.state, job.state) == ("queued", "starting"):
            store.charges.drop_log(job.id)
        if before.is_set_back or record.is_set_back:
            store.queue.follow_task(record)
        if has_moved:
            store.events.append(job)
        if before.is_waiting and (record.is_finished or not record.is_waiting):
            store.waits.drop(job.id)
        if record.is_finished:
            self._close_books(record)
        if job.service and (has_moved or not record.is_ending):
            store.services.wake(job.service)
        if has_moved or not job.array:  # An array is saved for each of its tasks, which its waiters need not hear of.
            store.announce(topics.state_of(job.id))
            store.announce(topics.output_of(job.service or job.id))

    def announce_stand_in(self, record: Record) -> None:
        """For one that has replaced a bad record, and is in the store and in the sums."""
        store, job = self._store, record.job
        store.events.append(job)
        if record.is_finished:
            store.waits.drop(job.id)
            self._close_books(record)
        if job.service:
            store.services.wake(job.service)
        elif job.parent:
            store.jobs.wake(job.parent)
        store.announce(topics.state_of(job.id))
        store.announce(topics.output_of(job.service or job.id))

    def _close_step(self, step: Job) -> None:
        self._store.announce(topics.steps_of(step.parent or ""))
        if step.usage.oom_kills and (job := self._store.jobs.get(step.parent or "")):
            job.run.step_oom_kills += step.usage.oom_kills
            self._store.jobs.put(job, clock.now().wall)

    def _close_books(self, record: Record) -> None:
        store = self._store
        store.waits.end(record.job)  # They move in a later turn, so that a long chain of them holds up no call.
        with_env = self._keeps_environments and record.job.state != "succeeded"
        if (with_env or not record.is_plain) and record.kind in ("job", "array") and not record.job.schedule:
            store.recipes.keep(record.job.id, record.job.uid, clock.now().wall, with_env=with_env)
        if record.kind != "task":
            store.specs.delete(record.job.id)  # Environments hold secrets.
        if record.job.script and record.kind != "task":
            store.after_commit(functools.partial(self._runner.launches.scripts.remove, record.job))
        if record.kind == "array":
            store.charges.settle(record)
        if record.kind == "step":
            self._close_step(record.job)
        self._charge_log(record)
        if record.kind in ("job", "task", "instance"):  # An array's usage is its tasks', and a step's is its job's.
            self._account_for(record)
        if record.job.service and not record.is_proxy:
            store.tallies.add("service cpu", record.job.service, record.job.usage.cpu_seconds or 0)
        store.announce(topics.ANY_FINISHED)


def _moves_its_end(before: Record, after: Record) -> bool:
    """Whether a job that has its room looks different to the scheduler now, in other ways than by its booking."""
    if before.job.state == "queued" or after.job.state == "queued":
        return False
    if (before.job.time_seconds, before.job.priority) != (after.job.time_seconds, after.job.priority):
        return True
    if (before.is_stuck, before.runs_again) != (after.is_stuck, after.runs_again):
        return True
    is_timed_or_preemptible = after.job.time_seconds is not None or after.job.preemptible
    return is_timed_or_preemptible and (before.job.state, before.run.launched) != (after.job.state, after.run.launched)


def _about_tasks_of(array: str) -> Callable[[Hashable], bool]:
    return lambda topic: isinstance(topic, tuple) and str(topic[-1]).startswith(f"{array}_")
