"""usage: scancel [OPTION...] [JOB[_TASK][.STEP]...]

Cancel jobs, or signal their steps. Options choose among the jobs that are named, or else among all that you may cancel.
"""

from __future__ import annotations

import os
import signal

from instar.errors import CallError, NoSuchJob, WrongState
from instarslurm import filters, lookup, values
from instarslurm.failure import NO_SUCH_JOB, Failure, say
from instarslurm.options import Syntax, listed
from instarslurm.view import UNFINISHED, View, states_named

TYPE_CHECKING = False
if TYPE_CHECKING:
    from instar._channel import Channel
    from instarslurm.options import Given

_FILTERS = "A:account= me n:name|jobname= w:nodelist= p:partition= q:qos= R:reservation= t:state= u:user= wckey="
SYNTAX = Syntax(
    f"{_FILTERS} b:batch f:full Q:quiet s:signal=",
    "M:clusters|cluster= ctld H:hurry sibling= v:verbose",
    "i:interactive",
)
_FILTER_NAMES = {word.rstrip("=").rpartition(":")[2].partition("|")[0] for word in _FILTERS.split()}


def outlive_own_job() -> None:
    """A job may end itself through us, and then reads our status."""
    if "INSTAR_JOB_ID" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def main(channel: Channel, words: list[str]) -> int:
    given, named = SYNTAX.parse(words, anywhere=True)
    if "me" in given:
        given["user"] = str(os.geteuid())
    for name in _FILTER_NAMES & given.keys() - {"me"}:
        if not listed(given, name):  # It would choose every job.
            raise Failure(f"--{name} is empty; is a shell variable unset?")
    ids = list(map(lookup.parse_id, lookup.split_ids(",".join(named))))
    if not ids and (named or not _FILTER_NAMES & given.keys()):
        raise Failure("name the jobs to cancel, or choose them with an option such as --me")
    signum = values.signal_number(given["signal"]) if "signal" in given else None
    outlive_own_job()
    scancel = _Scancel(channel, given, signum)
    if not ids:
        # Not by name, as we must see each task of an array that is to be spared.
        user = filters.for_the_daemon(given).get("user")
        rows = lookup.listed(channel, controllable="user" not in given, user=user)
        scancel.act_on(rows, None, are_named=False)
    for id, step in ids:
        scancel.act_on_named(id, step)
    return scancel.status


class _Scancel:
    def __init__(self, channel: Channel, given: Given, signum: int | None) -> None:
        self._channel, self._given, self._signum = channel, given, signum
        self._states = states_named(listed(given, "state")) or UNFINISHED
        is_for_part = "batch" in given or "full" in given
        self._cancels = signum is None or (signum == signal.SIGKILL and not is_for_part)
        self.status = 0

    def act_on_named(self, id: str, step: str | None) -> None:
        if self._cancels and not step and "[" not in id and not _FILTER_NAMES & self._given.keys():
            self._cancel(lookup.instar_id(self._channel, id), is_named=True)
        elif rows := lookup.named(self._channel, [id]):
            self.act_on(rows, step, are_named=True)
        else:
            self._note_missing(id)

    def act_on(self, rows: list[View], step: str | None, *, are_named: bool) -> None:
        unfinished = [row for row in rows if row.state in UNFINISHED]
        matches = filters.chosen(unfinished, self._given, takes_one_name=True)
        chosen = [row for row in matches if row.state in self._states]
        if self._cancels and not step:
            self._cancel_rows(chosen, {row.array_id for row in set(unfinished) - set(chosen)})
            return
        started = [row for row in chosen if row.has_started]
        if are_named and not started and not self._cancels:
            self._fail(f"job {rows[0].array_id} is not running, so it can get no signal")
        for row in started:
            self._signal(row, step)

    def _cancel_rows(self, rows: list[View], partly_spared: set[str]) -> None:
        """Those that wait go first, or they would start in the room that the others leave."""
        for row in sorted(rows, key=lambda row: row.has_started):
            if row.waiting and row.array_id not in partly_spared:
                self._cancel(row.array_id)
            else:
                for task in row.each_task():
                    self._cancel(task.id)

    def _cancel(self, id: str, *, is_named: bool = False) -> None:
        try:
            self._channel.call("Cancel", id=id, graceSeconds=0 if self._signum else None)
        except NoSuchJob:
            if is_named:
                self._note_missing(id)
        except CallError as error:
            self._fail(str(error))

    def _signal(self, row: View, step: str | None) -> None:
        if step == "batch" or (not step and "batch" in self._given):
            targets = [(row.id, not row.is_batch)]
        elif not step and ("full" in self._given or row.kind in ("", "srun")):
            targets = [(row.id, True)]
        else:
            steps = [each for each in lookup.steps(self._channel, row) if each.state in UNFINISHED]
            wanted = [each for each in steps if each.step == step or (not step and each.step != "batch")]
            targets = [(each.job["id"], True) for each in wanted]
        for id, to_all in targets:
            try:
                if self._cancels:
                    self._cancel(id)
                else:
                    self._channel.call("Signal", id=id, signal=self._signum, all=to_all)
            except WrongState as error:
                if id == row.id:  # A step may just have ended.
                    self._fail(str(error))
            except CallError as error:
                self._fail(str(error))

    def _note_missing(self, id: str) -> None:
        """As in Slurm, it is no failure to cancel a job that is gone. Tools do so when they clean up."""
        if not self._cancels:
            self._fail(f"{NO_SUCH_JOB}: there is no job {id}")
        elif "quiet" not in self._given:
            say("scancel", f"warning: there is no job {id}")

    def _fail(self, message: str) -> None:
        say("scancel", f"error: {message}")
        self.status = 1
