"""Chains of hooks. Each hook is a task of the keeper's with an id of its own, so it runs exactly once."""

import functools
import logging
import os
import signal
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from instar._units import format_duration
from instar.messages import HookResult
from instard import linux
from instard.backend import Leader
from instard.cgroups.none import kill_session
from instard.config.model import Hook
from instard.jobs import outcome
from instard.jobs.keeper_link import KeeperLink
from instard.jobs.logs import Log
from instard.jobs.record import Chain, Record
from instard.metrics.registry import Registry
from instard.store.database import Database

log = logging.getLogger(__name__)

MARK = ":hook-"  # In a task's id, between the job's id and a number.
_VETOES = ("prolog", "preresume")
_RESULTS_KEPT = 32
_MESSAGE_BYTES = 1000
_ABANDON_SECONDS = 5.0


class Hooks:
    def __init__(
        self, hooks: Sequence[Hook], database: Database, keeper: KeeperLink, state_dir: str, registry: Registry
    ) -> None:
        self._hooks = hooks
        self._db = database
        self._keeper = keeper
        self._state_dir = state_dir
        self._boot = linux.boot_id()
        self._ran = registry.counter("instar_hooks_total", "Hooks that have ended.", ["event", "outcome"])

    def begin(self, record: Record, event: str) -> bool:
        """Whether there is any hook to wait for."""
        hooks = [(hook.command, hook.timeout) for hook in self._hooks if hook.event == event]
        if hooks and record.kind != "step":
            self._start(record, event, hooks)
        return record.chain is not None

    def _start(self, record: Record, event: str, hooks: list[tuple[list[str], float]]) -> None:
        record.hooks_run += 1
        task = f"{record.job.id}{MARK}{record.hooks_run}"
        record.chain = Chain(event, hooks, task, self._boot, time.monotonic() + hooks[0][1])
        self._launch_after_commit(record, record.chain)

    def _launch_after_commit(self, record: Record, chain: Chain) -> None:
        seen = msgspec.json.decode(msgspec.json.encode(record), type=Record)
        if chain.event == "epilog":
            outcome.conclude(seen, self._boot, time.time())
        message = {
            "op": "launch",
            "id": chain.task,
            "argv": chain.hooks[0][0],
            "cwd": "/",
            "env": {"INSTAR_JOB_ID": record.job.id, "INSTAR_HOOK": chain.event},
            "uid": os.geteuid(),
            "umask": 0o022,
            "nice": 0,
            "output": os.devnull,
            "error": None,
            "stdin": "text",
            "text": msgspec.json.encode(seen.job).decode() + "\n",
        }
        self._db.after_commit(functools.partial(self._keeper.send, message))

    def check(self, record: Record, now: float) -> float | HookResult | None:
        """Enforce the time-out. Returns when to look again, or the result of a hook that will not die."""
        chain = record.chain
        assert chain
        if chain.boot != self._boot or chain.leader is None:
            if chain.boot == self._boot and now >= chain.deadline:
                self._keeper.send({"op": "report", "id": chain.task})
                return None
            return chain.deadline if chain.boot == self._boot else None
        if now < chain.deadline:
            return chain.deadline
        if not chain.timed_out:
            chain.timed_out = True
            return now  # The kill must be on record first, or it would look like a crash.
        kill_session(chain.leader)
        return now + 1 if now < chain.deadline + _ABANDON_SECONDS else self._result(chain, {"status": signal.SIGKILL})

    def on_unknown_to_keeper(self, record: Record) -> HookResult | None:
        chain = record.chain
        assert chain
        if chain.leader or chain.boot != self._boot:
            return self._result(chain, {"status": None})
        chain.deadline = time.monotonic() + chain.hooks[0][1]  # It never ran, and gets its whole time.
        self._launch_after_commit(record, chain)
        return None

    def on_report(self, record: Record, report: dict[str, Any]) -> HookResult | None:
        chain = record.chain
        assert chain
        if report["pid"] and report.get("ticks") is not None:
            chain.leader, chain.deadline = Leader(report["pid"], report["ticks"]), report["mono"] + chain.hooks[0][1]
        if "exit" not in report:
            return None
        # It may have ended in time, or late, while no daemon ran.
        chain.timed_out = report["exit"]["mono"] > chain.deadline and chain.boot == self._boot
        return self._result(chain, {**report["exit"], **report.get("failure", {})})

    def _result(self, chain: Chain, how: dict[str, Any]) -> HookResult:
        (command, timeout), status = chain.hooks[0], how["status"]
        result = functools.partial(HookResult, chain.event, os.path.basename(command[0]))
        if "message" in how:
            return result("crashed", outcome.wire_safe(how["message"]))
        if status is None:
            return result("lost", "its exit status is unknown")
        if chain.timed_out:
            return result("timeout", f"no answer within {format_duration(timeout)}")
        said = Log(self._state_dir, chain.task).last_words(_MESSAGE_BYTES, lambda entry: entry.stream == 1)
        if os.WIFSIGNALED(status):
            return result("crashed", f"killed by {outcome.signal_name(os.WTERMSIG(status))}" + (said and f": {said}"))
        code = os.WEXITSTATUS(status)
        return result("rejected", said or f"exited with status {code}") if code else result("accepted", said or None)

    def advance(self, record: Record, result: HookResult, *, go_on: bool) -> str | None:
        """Record a result, and start the next hook or end the chain. Returns the reason for a veto."""
        chain = record.chain
        assert chain
        record.job.hooks, record.chain = [*record.job.hooks, result][-_RESULTS_KEPT:], None
        self._db.after_commit(functools.partial(self._ran.inc, result.event, result.outcome))
        self._db.after_commit(functools.partial(self.forget, chain.task))
        if result.outcome != "accepted":
            verb = {"timeout": "timed out", "lost": "was lost"}.get(result.outcome, result.outcome)
            why = f"{result.event} hook {result.name} {verb}: {result.message}"
            log.warning("job %s: %s", record.job.id, why)
            if chain.event in _VETOES:
                return why
        if chain.hooks[1:] and (go_on or chain.event not in _VETOES):
            self._start(record, chain.event, chain.hooks[1:])
        return None

    def forget(self, task: str) -> None:
        self._keeper.send({"op": "forget", "id": task, "logs": True})
