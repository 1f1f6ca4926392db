"""What a transition asks for.

A `Change` touches only the store or only looks, so it is made in the same commit. An `Action` touches the world, so it
is performed after the commit. A crash can lose an action. If it is `repeatable`, the record asks for it again, at its
wake or when the daemon next attaches to the keeper. If it is not, it happens at most once.
"""

from typing import ClassVar

from msgspec import Struct

from instar.messages import Job
from instard.backend import Leader
from instard.model.events import Event
from instard.model.job import Chain, Record


class Change(Struct, frozen=True):
    pass


class Action(Struct, frozen=True):
    repeatable: ClassVar[bool] = True


class Once(Action, frozen=True):
    repeatable: ClassVar[bool] = False


Effect = Change | Action


class Announce(Change, frozen=True):
    """Write an event. A change of state writes one without this."""

    job: Job


class Tell(Change, frozen=True):
    id: str
    event: Event


class TellMembers(Change, frozen=True):
    """They only take note, and act in later turns, a few at a time."""

    event: Event
    ids: list[str] | None = None  # By default, all unfinished steps of a job, or all started tasks of an array.


class Wake(Change, frozen=True):
    """Have another job look again, in a later turn."""

    id: str


class CancelUnstarted(Change, frozen=True):
    """So many tasks of an array are cancelled without ever getting a record."""

    tasks: int


class KeepRun(Change, frozen=True):
    """A run has ended, and another follows. `record` is the job as it would have finished."""

    record: Record
    cause: str  # retry, requeue or preemption.


class Look(Change, frozen=True):
    """Read the cgroup, and answer with `Seen`."""


class Launch(Action, frozen=True):
    """The keeper starts each id only once. This is answered by a `Report` or `LaunchFailed`."""


class Adopt(Action, frozen=True):
    """Have the keeper watch a process that its journal has lost."""


class LaunchHook(Action, frozen=True):
    chain: Chain
    job: Job  # As the hook is to see it.


class KillHook(Action, frozen=True):
    leader: Leader


class AskReport(Action, frozen=True):
    child: str


class CloseOutput(Action, frozen=True):
    """Have the keeper store the rest of the output, and report."""


class Forget(Action, frozen=True):
    child: str


class Freeze(Action, frozen=True):
    """This is answered by `FreezeTried`."""


class Thaw(Action, frozen=True):
    """This is answered by `Thawed`."""


class Kill(Action, frozen=True):
    pass


class RemoveGroup(Action, frozen=True):
    """This is answered by `Removed`."""


class Terminate(Once, frozen=True):
    """Many programs take a second SIGTERM as "skip the clean-up". If this is lost, `Kill` still follows."""


class Warn(Once, frozen=True):
    signal: int


class CountLaunch(Once, frozen=True):
    result: str


class CountHook(Once, frozen=True):
    event: str
    outcome: str


class Say(Once, frozen=True):
    """A line for the daemon's log."""

    level: str
    message: str
    event: str | None = None  # For a service, it is an event of this kind too.
