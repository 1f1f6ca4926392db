"""What a handler is given: the record, the time, the rules, and a place for its effects."""

from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec import Struct

from instard.config.model import Hook, Jobs
from instard.model.clock import Now, soonest
from instard.model.effects import Action, Announce, Effect
from instard.model.job import Record
from instard.model.states import move

ANSWER_SECONDS = 0.1  # An answer comes in the next turn, unless the daemon has been replaced by then.


class Surroundings(Struct, frozen=True):
    """All that a transition may know beside its own record and the time."""

    config: Jobs
    hooks: Sequence[Hook] = ()
    steps: Sequence[Record] = ()  # Its unfinished ones.
    waits: Mapping[str, str | None] = {}  # The final state of each job that it waits for, once there is one.
    keeper_abilities: Collection[str] | None = None  # None while no keeper is known.
    has_exited: bool = False  # Its main process is dead, and the keeper has yet to say so. Asked only at a time limit.


class Transition:
    def __init__(self, record: Record, now: Now, surroundings: Surroundings) -> None:
        self.record = record
        self.now = now
        self.surroundings = surroundings
        self.effects: list[Effect] = []
        self.wake: float | None = None
        self.is_backing_off = False
        self._state_before = record.job.state

    @property
    def predates_boot(self) -> bool:
        """Whether the run began before the machine restarted."""
        return self.record.run.boot != self.now.boot

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def ask(self, effect: Effect) -> None:
        """For an effect on the cgroup that has an answer. The record wakes to ask again if none comes."""
        if self.is_backing_off or effect in self.effects:
            return
        self.do(effect)
        if isinstance(effect, Action):
            self.wake_by(self.now.mono + ANSWER_SECONDS)

    def back_off(self, until: float | None) -> None:
        """The cgroup has just answered, so it is not asked again in this transition."""
        self.is_backing_off = True
        self.wake_by(until)

    def wake_by(self, when: float | None) -> None:
        self.wake = soonest((self.wake, when))

    def move(self, state: str, reason: str | None) -> None:
        job = self.record.job
        if (self._state_before, job.state) == ("starting", "running") and state != "running":
            self.announce()  # Every job that ran has a `running` event, however soon it moves on.
        move(job, state, reason)

    def announce(self) -> None:
        self.do(Announce(msgspec.structs.replace(self.record.job)))
