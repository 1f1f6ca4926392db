"""Performs the actions that the model asks for, and returns their answers."""

import logging

from instard import linux
from instard.cgroups.none import kill_session
from instard.errors import cause
from instard.metrics.registry import Registry
from instard.model import effects, events, ids
from instard.model.job import Record
from instard.runner.groups import Groups
from instard.runner.keeper import Keeper
from instard.runner.launches import Launches
from instard.store import StoreError

log = logging.getLogger(__name__)


def say(line: effects.Say) -> None:
    log.log(logging.getLevelNamesMapping()[line.level.upper()], "%s", line.message)


class Runner:
    def __init__(self, keeper: Keeper, groups: Groups, launches: Launches, registry: Registry) -> None:
        self.keeper = keeper
        self.groups = groups
        self.launches = launches
        self._launched = registry.counter("instar_launches_total", "Launches of jobs.", ["result"])
        self._hooks_ended = registry.counter("instar_hooks_total", "Hooks that have ended.", ["event", "outcome"])

    def look(self, record: Record) -> events.Seen | events.GroupFailed:
        try:
            return self.groups.look(record)
        except StoreError:
            raise
        except Exception as error:  # A plugin's backend may raise anything.
            return events.GroupFailed(cause(error))

    def has_exited(self, record: Record) -> bool:
        """Whether its main process waits for the keeper to reap it."""
        stat = linux.process_stat(record.leader.pid) if record.leader else None
        return stat is not None and int(stat[19]) == record.run.ticks and not linux.is_live(stat)

    def perform(self, record: Record, action: effects.Action) -> events.Event | None:
        match action:
            case effects.Launch() | effects.Adopt():
                return self._launch(record, action)
            case effects.LaunchHook(chain, job):
                self.launches.hook(chain, job)
            case effects.AskReport(child):
                self.keeper.ask_report(child)
            case effects.CloseOutput():
                self.keeper.close_output(ids.child_of(record), killed_leftovers=record.job.killed_leftovers > 0)
            case effects.Forget(child):
                self.keeper.forget(child, at_once=False)  # It goes with the next launch, or at the end of the turn.
            case effects.KillHook(leader):
                kill_session(leader)
            case effects.Warn(signum):
                self.groups.warn(record, signum)
            case effects.CountLaunch(result):
                self._launched.inc(result)
            case effects.CountHook(event, outcome):
                self._hooks_ended.inc(event, outcome)
            case effects.Say():
                say(action)
            case _:
                return self._try_on_group(record, action)
        return None

    def _launch(self, record: Record, action: effects.Launch | effects.Adopt) -> events.LaunchFailed | None:
        try:
            if isinstance(action, effects.Adopt):
                self.launches.adopt(record)
            elif problem := self.launches.run(record):
                return events.LaunchFailed(problem)
        except StoreError as error:
            log.error("cannot read job %s: %s; trying again", record.job.id, error)
            self.keeper.resync()  # The next link shows that the keeper lacks the run, so it is asked for again.
        return None

    def _try_on_group(self, record: Record, action: effects.Action) -> events.Event | None:
        try:
            return self._on_group(record, action)
        except Exception as error:  # A plugin's backend may raise anything.
            if not isinstance(action, effects.Terminate):
                return events.GroupFailed(cause(error))
            log.error("job %s: cannot send SIGTERM: %s; SIGKILL follows", record.job.id, cause(error))
            return None

    def _on_group(self, record: Record, action: effects.Action) -> events.Event | None:
        match action:
            case effects.Freeze():
                is_frozen = self.groups.freeze(record)
                return events.FreezeTried(is_frozen, len(self.groups.pids(record)) if is_frozen else 0)
            case effects.Thaw():
                self.groups.thaw(record)
                return events.Thawed()
            case effects.RemoveGroup():
                self.groups.of(record).remove()
                return events.Removed()
            case effects.Terminate():
                self.groups.terminate(record)
            case effects.Kill():
                self.groups.kill(record)
            case _:
                raise NotImplementedError(action)
        return None
