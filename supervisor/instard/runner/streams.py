"""What the keeper has told us about the output and the input of its children, and is not on the disk."""

from instard.logs.log import Log
from instard.model import ids
from instard.model.events import Report
from instard.notifier import Notifier
from instard.runner.keeper import Keeper
from instard.runner.messages import KeeperState, Listener, Notice
from instard.store import topics


class Streams(Listener):
    """Its keys are the names of logs: a job's id, or a service's name."""

    def __init__(self, state_dir: str, keeper: Keeper, notifier: Notifier) -> None:
        self._state_dir = state_dir
        self._keeper = keeper
        self._notifier = notifier
        self._asked: set[str] = set()  # The keeper owes us a notice about each of these.
        self._fed: dict[str, Notice] = {}
        self._ends: dict[str, int] = {}  # The ends of logs that were ahead of a reader when it asked.
        self._unshown: dict[str, int] = {}  # The ends of logs whose last gap the disk had no room to show.

    def log(self, name: str, written_to: int = 0) -> Log:
        return Log(self._state_dir, name, max(self._ends.pop(name, 0), self._unshown.get(name, 0), written_to))

    def fed(self, job: str) -> Notice | None:
        """The keeper's last word on its input."""
        return self._fed.get(job)

    def feed(self, child: str, offset: int, data: bytes, *, close: bool) -> tuple[str, str]:
        """Returns the topic of the answer."""
        self._asked.add(ids.job_of(child))
        self._keeper.feed(child, offset, data, close=close)
        return topics.output_of(ids.job_of(child))

    def watch(self, name: str, end: int) -> tuple[str, str]:
        """Returns the topic that is notified once the log has grown beyond `end`."""
        self._asked.add(name)
        self._keeper.watch_log(name, end)
        return topics.output_of(name)

    def on_attached(self, state: KeeperState) -> None:
        """What was asked over an earlier link may never be answered."""
        self.on_reports(state.ended)
        asked, self._asked = self._asked, set()
        self._unshown.clear()  # A new keeper knows only what is on the disk.
        for name in asked:
            self._notifier.notify(topics.output_of(name))

    def on_reports(self, reports: list[Report]) -> None:
        for report in reports:
            if report.exit and not ids.is_hook(report.id) and not ids.is_probe(report.id):
                job = ids.job_of(report.id)
                self._asked.discard(job)
                self._fed.pop(job, None)
                self._ends.pop(job, None)
                self._unshown.pop(job, None)

    def on_notice(self, notice: Notice) -> None:
        if notice.op not in ("input", "output") or ids.is_hook(notice.id) or ids.is_probe(notice.id):
            return
        name = ids.job_of(notice.id)
        if notice.op == "input":
            self._fed[name] = notice
        elif notice.gap is not None:
            self._unshown[name] = notice.gap
        elif notice.end is not None:
            self._ends[name] = notice.end
        self._notifier.notify(topics.output_of(name))
