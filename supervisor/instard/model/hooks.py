"""Chains of hooks. Each hook is a child of the keeper's with an id of its own, so it runs exactly once."""

import copy
import os

from instar._units import format_duration
from instar.messages import HookResult
from instard.backend import Leader
from instard.model import events, outcome, states
from instard.model.effects import AskReport, CountHook, Forget, KillHook, LaunchHook, Say
from instard.model.ids import hook_id
from instard.model.job import Chain
from instard.model.transition import Transition

_VETOES = ("prolog", "preresume")
_RESULTS_KEPT = 32
_ABANDON_SECONDS = 5.0


def begin(transition: Transition, event: str) -> bool:
    """Returns whether there is any hook to wait for."""
    hooks = [(hook.command, hook.timeout) for hook in transition.surroundings.hooks if hook.event == event]
    if hooks and transition.record.kind != "step":
        _start(transition, event, hooks)
    return transition.record.run.chain is not None


def _start(transition: Transition, event: str, hooks: list[tuple[list[str], float]]) -> None:
    record, now = transition.record, transition.now
    record.hooks_run += 1
    chain = Chain(event, hooks, hook_id(record.job.id, record.hooks_run), now.boot, now.mono + hooks[0][1])
    record.run.chain = chain
    _launch(transition, chain)


def _launch(transition: Transition, chain: Chain) -> None:
    shown = copy.deepcopy(transition.record)
    if chain.event == "epilog":  # It sees how the run ends, and the job as finished only if that is its last.
        runs_again = outcome.cause_of_next_run(shown, transition.now.boot)
        outcome.conclude(shown, transition.now)
        if runs_again:
            states.declare(shown.job, "queued", outcome.describe_run(shown))
            shown.job.finished_at = None
    transition.do(LaunchHook(chain, shown.job))
    transition.wake_by(chain.deadline)


def watch(transition: Transition, chain: Chain) -> HookResult | None:
    """Enforce the time-out. Returns a result only for a hook that will not die."""
    now = transition.now.mono
    if chain.boot != transition.now.boot:
        return None  # The keeper is about to report it lost.
    if now < chain.deadline:
        transition.wake_by(chain.deadline)
    elif chain.leader is None:
        transition.do(AskReport(chain.child))
    else:
        chain.timed_out = True
        transition.do(KillHook(chain.leader))
        if now >= chain.deadline + _ABANDON_SECONDS:
            return _timed_out(chain)
        transition.wake_by(now + 1)
    return None


def on_missing(transition: Transition, chain: Chain) -> HookResult | None:
    if chain.leader or chain.boot != transition.now.boot:
        return _lost(chain)
    chain.deadline = transition.now.mono + chain.hooks[0][1]  # It never ran, and gets its whole time.
    _launch(transition, chain)
    return None


def on_report(transition: Transition, chain: Chain, event: events.HookReport) -> HookResult | None:
    report, said = event.report, event.last_words
    if report.pid and report.ticks is not None:
        chain.leader, chain.deadline = Leader(report.pid, report.ticks), report.mono + chain.hooks[0][1]
    if report.exit is None:
        return None
    status = report.exit.status
    if report.failure:
        return _result(chain, "crashed", report.failure.message)
    if status is None:
        return _lost(chain)
    # It may have ended in time, or late, while no daemon ran.
    if report.exit.mono > chain.deadline and chain.boot == transition.now.boot:
        return _timed_out(chain)
    if os.WIFSIGNALED(status):
        killed = f"killed by {outcome.signal_name(os.WTERMSIG(status))}"
        return _result(chain, "crashed", f"{killed}: {said}" if said else killed)
    if code := os.WEXITSTATUS(status):
        return _result(chain, "rejected", said or f"exited with status {code}")
    return _result(chain, "accepted", said or None)


def _result(chain: Chain, outcome: str, message: str | None) -> HookResult:
    command, _ = chain.hooks[0]
    return HookResult(chain.event, os.path.basename(command[0]), outcome, message)


def _lost(chain: Chain) -> HookResult:
    return _result(chain, "lost", "its exit status is unknown")


def _timed_out(chain: Chain) -> HookResult:
    return _result(chain, "timeout", f"no answer within {format_duration(chain.hooks[0][1])}")


def advance(transition: Transition, chain: Chain, result: HookResult, *, is_wanted: bool) -> str | None:
    """Record a result, and start the next hook or end the chain. Returns the reason for a veto."""
    job = transition.record.job
    job.hooks = [*job.hooks, result][-_RESULTS_KEPT:]
    transition.record.run.chain = None
    transition.do(CountHook(result.event, result.outcome))
    transition.do(Forget(chain.child))
    if result.outcome != "accepted":
        verb = {"timeout": "timed out", "lost": "was lost"}.get(result.outcome, result.outcome)
        why = f"{result.event} hook {result.name} {verb}: {result.message}"
        transition.do(Say("warning", f"job {job.id}: {why}"))
        if chain.event in _VETOES:
            return why
    if chain.hooks[1:] and (is_wanted or chain.event not in _VETOES):
        _start(transition, chain.event, chain.hooks[1:])
    return None
