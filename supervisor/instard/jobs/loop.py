"""Gives each job what has happened to it: the keeper's reports, the answers to its actions, and the time."""

import contextlib
import functools
import logging
import math

import trio

from instard.backend import Leader
from instard.jobs import repair, salvage
from instard.jobs.changes import Jobs
from instard.logs.log import Log
from instard.model import events, ids, stopping
from instard.model.clock import AT_ONCE, DATE_CHECK_SECONDS, Now
from instard.model.effects import KillHook
from instard.model.events import Report
from instard.model.job import Record
from instard.model.states import STARTED_STATES
from instard.runner import clock
from instard.runner.actions import Runner
from instard.runner.messages import KeeperState, Listener, Notice
from instard.store import Store, StoreError
from instard.worker import Slice, Worker

log = logging.getLogger(__name__)

_BATCH = 16
_ATTACH_SECONDS = 0.1  # For the jobs that ended while no daemon followed the keeper. The rest take their turns.
_FULL_DISK_SECONDS = 2.0
_HOOK_MESSAGE_BYTES = 1000
_NO_EPOCH = "", 0.0


def _is_in_step(epoch: tuple[str, float], now: Now) -> bool:
    return epoch[0] == now.boot and abs(now.wall - now.mono - epoch[1]) < 1


class JobLoop(Worker, Listener):
    def __init__(self, store: Store, jobs: Jobs, runner: Runner, grace: float) -> None:
        self._store = store
        self._jobs = jobs
        self._runner = runner
        self._keeper = runner.keeper
        self._grace = grace
        self._reports: list[Report] = []
        self._resync_at = math.inf
        self._unreported: set[str] = set()  # Stand-ins for bad records, which lack what a report tells.
        self._epoch = _NO_EPOCH  # The boot, and the Unix time at which its monotonic clock was 0.
        self.alarm = store.jobs.alarm

    def resume(self, nursery: trio.Nursery) -> None:
        self._forget()
        self._forget_epoch()
        self._store.waits.may_have_endings = True
        self.alarm.ring()

    def on_reports(self, reports: list[Report]) -> None:
        self._reports += (report for report in reports if not ids.is_probe(report.id))
        if self._reports:
            self.alarm.ring()

    def on_notice(self, notice: Notice) -> None:
        if notice.op == "ready":  # Saving an instance wakes its service.
            self._jobs.answers.append((notice.id, events.Tick()))
            self.alarm.ring()
        elif notice.op == "no_room" and not ids.is_probe(notice.id) and self._resync_at == math.inf:
            log.error("%s, so %s cannot start; trying again", notice.why, notice.id)
            self._resync_at = clock.now().mono + _FULL_DISK_SECONDS
            self.alarm.set(self._resync_at)

    def work(self) -> None:
        self.alarm.clear()
        if self._store.suspects:  # In a commit of its own, which no other bad record can undo.
            with self._store.upkeep.busy():  # It searches the events, and may count every job anew.
                self._set_aside()
            return
        answers: list[tuple[str, events.Event]] = []
        reports: list[Report] = []
        self._store.on_rollback(functools.partial(self._put_back, answers, reports))
        share = Slice()
        with self._jobs.saving_arrays_once():
            while self._jobs.answers and not (answers and share.is_over()):
                answers.append(self._jobs.answers.pop(0))
                self._jobs.tell(*answers[-1])
        while self._reports and not (reports and share.is_over()):
            reports.append(self._reports.pop(0))
            self._take(reports[-1])
        if self._store.waits.may_have_endings:
            self._store.waits.tell_more()
        now = clock.now().mono
        self._follow_the_clock()
        self._tick(now)
        if now >= self._resync_at:
            self._resync_at = math.inf
            self._keeper.resync()
        self.alarm.set(AT_ONCE if self._jobs.answers or self._reports else self._resync_at)

    def _follow_the_clock(self) -> None:
        """A job that waits for a time wakes by the monotonic clock, which a restart or a new date sets apart."""
        now = clock.now()
        if not _is_in_step(self._epoch, now):
            self._store.on_rollback(self._forget_epoch)
            self._epoch = self._store.facts.get("epoch", tuple[str, float], _NO_EPOCH)
        if not _is_in_step(self._epoch, now):
            self._epoch = now.boot, now.wall - now.mono
            self._store.facts.put("epoch", self._epoch)
            self._store.jobs.wake_the_deferred()

    def _forget_epoch(self) -> None:
        self._epoch = _NO_EPOCH

    def _set_aside(self) -> None:
        for record in repair.set_aside_suspects(self._store, self._jobs, self._runner.groups.trees.current.key):
            if not record.is_finished:
                self._unreported.add(ids.child_of(record))
            elif record.job.cgroup:
                self._store.after_commit(functools.partial(self._runner.groups.abandon, record))
        self._store.after_commit(self._keeper.resync)  # The keeper's whole state tells what the records have lost.
        self.alarm.ring()

    def _tick(self, now: float) -> None:
        ticked, share = 0, Slice()
        for id, wake in self._store.jobs.earliest(_BATCH + 1):
            if wake > now or ticked == _BATCH or (ticked and share.is_over()):
                self.alarm.set(min(wake, now + DATE_CHECK_SECONDS))
            elif record := self._store.jobs.get(id):
                self._jobs.apply(record, events.Tick())
                if record.job.array and record.stop and not record.is_finished:
                    self._jobs.catch_up(record)
                ticked += 1

    def _put_back(self, answers: list[tuple[str, events.Event]], reports: list[Report]) -> None:
        self._jobs.answers[:0], self._reports[:0] = answers, reports

    def _forget(self) -> None:
        """Drop what is not recorded. The next link repeats the reports, and each record asks again for its answer."""
        self._jobs.answers, self._reports = [], []

    def on_failure(self, error: Exception) -> None:
        log.error("cannot record what jobs do: %s; trying again", error)
        self._forget()
        self._keeper.resync()
        self.kill_unrecorded(overdue_only=True)

    def kill_unrecorded(self, *, overdue_only: bool) -> None:
        """While the store cannot be written. The job that is past its time may be the one that fills the disk."""
        with contextlib.suppress(StoreError):
            table = self._store.jobs
            due = table.past_deadline(clock.now().mono)
            for id in due if overdue_only else [id for state in STARTED_STATES for id in table.ids(state)]:
                record = table.get(id)
                if record and (not overdue_only or stopping.is_overdue(record, clock.now(), self._grace)):
                    with contextlib.suppress(Exception):  # A plugin's backend may raise anything.
                        self._runner.groups.of(record).kill()

    def _take(self, report: Report) -> None:
        record = self._store.jobs.get(ids.job_of(report.id))
        if record and record.run.chain and record.run.chain.child == report.id:
            self._jobs.apply(record, events.HookReport(report, self._last_words(report)))
        elif record and record.job.state in STARTED_STATES and ids.child_of(record) == report.id:
            self._jobs.apply(record, report)
        elif record is None and salvage.recover(self._store, self._jobs, report):
            return
        elif report.exit and ids.number_of(report.id):
            self._store.after_commit(functools.partial(self._keeper.forget, report.id))
        elif record and ids.is_hook(report.id) and report.pid and report.ticks is not None:
            # It was abandoned, and a crash may have lost the kill.
            kill = KillHook(Leader(report.pid, report.ticks))
            self._store.after_commit(functools.partial(self._runner.perform, record, kill))

    def _last_words(self, hook: Report) -> str:
        if hook.exit is None:
            return ""
        return Log(self._store.state_dir, hook.id).last_words(_HOOK_MESSAGE_BYTES, lambda entry: entry.stream == 1)

    def on_attached(self, state: KeeperState) -> None:
        """Compare the keeper's whole state with the store, at once, so that no call sees a job that has ended.

        Clients wait meanwhile, so this works on sets, and makes no call for a job that simply runs.
        """
        self._forget()
        ended = [report for report in reversed(state.ended) if not ids.is_probe(report.id)]
        running, over = set(state.running), {report.id for report in ended}
        ours, in_motion = self._children()
        strangers = {child for child in (running - ours) | (over - ours) if not ids.is_probe(child)}
        abandoned_hooks = {child for child in strangers if ids.is_hook(child)}
        unreported, self._unreported = self._unreported, set()
        for child in running & (in_motion | abandoned_hooks | unreported):
            self._keeper.ask_report(child)
        with self._store.transaction():
            if strangers or salvage.is_pending(self._store):
                for child in salvage.notice(self._store, strangers) & running:
                    self._keeper.ask_report(child)
            for child in sorted(ours - running - over):
                self._on_missing(child)
            share = Slice(_ATTACH_SECONDS)
            while ended and not share.is_over():
                self._take(ended.pop())
        self.on_reports(ended[::-1])
        self._store.queue.alarm.ring()

    def _children(self) -> tuple[set[str], set[str]]:
        """All that the keeper should know, and those whose last report we may have missed."""
        table = self._store.jobs
        numbers, hooks = table.run_numbers(), table.hooks_in_flight()
        by_state = {state: set(table.ids(state)) for state in STARTED_STATES}
        for children in by_state.values():
            for id in numbers.keys() & children:
                children.remove(id)
                children.add(ids.run_id(id, numbers[id]))
        return hooks.union(*by_state.values()), hooks | by_state["starting"] | by_state["stopping"]

    def _on_missing(self, child: str) -> None:
        record = self._store.jobs.get(ids.job_of(child))
        if record is None:
            return
        if not ids.is_hook(child):
            self._jobs.apply(record, events.Missing(self._is_unused(record)))
        elif record.run.chain and record.run.chain.child == child:
            self._jobs.apply(record, events.HookMissing())

    def _is_unused(self, record: Record) -> bool:
        is_launching = record.run.launched and record.job.pid is None and not record.is_ending
        return is_launching and self._runner.groups.of(record).is_empty()
