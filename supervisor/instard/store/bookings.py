"""What follows from the states of all jobs: how many there are in each, and what they have booked."""

from instar.messages import ACTIVE_STATES
from instard.model import arrays
from instard.model.amounts import RESOURCES, Amounts, needs
from instard.model.job import Record
from instard.model.states import STARTED_STATES
from instard.store.database import Database
from instard.store.facts import Facts
from instard.store.schema import READER
from instard.store.tallies import Tallies

_Amounts = list[tuple[str, str, float]]


class Bookings:
    def __init__(self, database: Database, tallies: Tallies, facts: Facts) -> None:
        self._db = database
        self._tallies = tallies
        self._facts = facts

    def enter(self, record: Record) -> None:
        """A new job counts as queued, and a new array as all its tasks."""
        jobs = record.job.array.tasks if record.job.array else 1
        self._tallies.add_all([("jobs", "queued", jobs), ("unfinished", str(record.job.uid), jobs)])
        if record.bars_downgrade:
            self._bar_downgrade(1)

    def enter_anew(self, record: Record) -> None:
        """An unfinished job or any array, once the sums are cleared. A task with a record enters by itself."""
        job = record.job
        counts = {job.state: 1}
        if job.array:
            counts = {state: count for state, count in job.array.counts.items() if state not in STARTED_STATES}
            counts["queued"] = arrays.untouched(record)
        amounts: _Amounts = [("jobs", state, count) for state, count in counts.items()]
        amounts.append(("unfinished", str(job.uid), sum(counts.get(state, 0) for state in ACTIVE_STATES)))
        self._tallies.add_all(amounts + (self._book(record, 1) if _is_booked(record) else []))
        if record.bars_downgrade:
            self._bar_downgrade(1)

    def follow(self, before: Record, after: Record) -> bool:
        """Returns whether there may be more room now."""
        amounts: _Amounts = []
        had, has = _is_booked(before), _is_booked(after)
        is_resized = had and has and before.job.limits != after.job.limits
        gives_back = (had and not has) or is_resized
        if gives_back:
            amounts += self._book(before, -1)
        if (has and not had) or is_resized:
            amounts += self._book(after, 1)
        if after.job.state != before.job.state and after.kind != "array":
            amounts += _moved(after, before.job.state, after.job.state, 1)
        if after.is_finished and not before.is_finished and after.kind in ("job", "array"):
            amounts.append(("kept", "", 1))
        self._tallies.add_all(amounts)
        if after.bars_downgrade != before.bars_downgrade:
            self._bar_downgrade(1 if after.bars_downgrade else -1)
        return gives_back

    def cancel_unstarted(self, array: Record, tasks: int) -> None:
        self._tallies.add_all(_moved(array, "queued", "cancelled", tasks))

    def forget(self, record: Record) -> None:
        """For a job that is pruned. An array's counts include the tasks that never had a record."""
        if record.kind != "task":
            counts = record.job.array.counts if record.job.array else {record.job.state: 1}
            self._tallies.add_all([("jobs", state, -count) for state, count in counts.items()])

    def _book(self, record: Record, sign: int) -> _Amounts:
        job = record.job
        amounts: _Amounts = [("trees", record.run.tree or "", sign)]
        if job.preemptible:
            amounts.append(("booked", "preemptible", sign))
        for resource, amount in needs(job).items():
            if amount:
                amounts.append(("booked", resource, sign * amount))
            if amount and not job.service:
                amounts.append((f"booked by {job.uid}", resource, sign * amount))
        for device in record.run.gpu_keys:  # The primary key makes booking one twice impossible.
            if sign > 0:
                self._db.write("INSERT INTO gpus (device, id) VALUES (?, ?)", device, job.id)
            else:
                self._db.write("DELETE FROM gpus WHERE device = ?", device)
        return amounts

    def _bar_downgrade(self, jobs: int) -> None:
        self._tallies.add("bar a downgrade", "", jobs)
        self._set_oldest_reader()

    def note_proxies(self, *, are_used: bool) -> None:
        """The first release would leave a proxy running, and start its instances with no port."""
        barred = self._facts.get("oldest_reader", int, 1) > 1
        if are_used != self._facts.get("proxies are used", bool, False) or (are_used and not barred):
            self._facts.put("proxies are used", are_used)
            self._set_oldest_reader()

    def _set_oldest_reader(self) -> None:
        is_barred = self._tallies.get("bar a downgrade", "") or self._facts.get("proxies are used", bool, False)
        self._facts.put("oldest_reader", READER if is_barred else 1)

    def booked(self, uid: int | None = None) -> Amounts:
        tallied = self._tallies.all("booked" if uid is None else f"booked by {uid}")
        return {resource: int(tallied.get(resource, 0)) for resource in RESOURCES}

    def any_preemptible(self) -> bool:
        return self._tallies.get("booked", "preemptible") > 0

    def gpu_users(self) -> dict[str, str]:
        """The job on each device."""
        return dict(self._db.rows("SELECT device, id FROM gpus"))

    def trees_in_use(self) -> list[str]:
        return [key for key, count in self._tallies.all("trees").items() if count and key]

    def counts(self) -> dict[str, int]:
        return {state: int(count) for state, count in self._tallies.all("jobs").items()}

    def started(self, *, instances_too: bool = True) -> int:
        instances = self._tallies.get("booked", "instances") if instances_too else 0
        return int(self._tallies.get("booked", "slots") + instances)

    def unfinished(self) -> int:
        return sum(count for state, count in self.counts().items() if state in ACTIVE_STATES)

    def unfinished_of(self, uid: int) -> int:
        return int(self._tallies.get("unfinished", str(uid)))


def _is_booked(record: Record) -> bool:
    return record.job.state in STARTED_STATES and not record.job.array


def _moved(record: Record, before: str, after: str, jobs: int) -> _Amounts:
    amounts: _Amounts = [("jobs", before, -jobs), ("jobs", after, jobs)]
    if after not in ACTIVE_STATES:
        amounts += [("finished", after, jobs), ("unfinished", str(record.job.uid), -jobs)]
    return amounts
