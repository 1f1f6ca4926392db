"""Whether new work is accepted."""

from instard.errors import refusal
from instard.notifier import Notifier

HANDOFF_OVER = "jobs that bar a downgrade are accepted again"


class Intake:
    def __init__(self, notifier: Notifier) -> None:
        self._notifier = notifier
        self._why_closed: str | None = None
        self.defers_new_features = False

    def close(self, why: str) -> None:
        self._why_closed = why

    def require_open(self) -> None:
        if self._why_closed:
            raise refusal("Unavailable", self._why_closed)

    def takes(self, needs_this_release: bool) -> bool:
        return not self._why_closed and not (needs_this_release and self.defers_new_features)

    def defer_new_features(self, defers: bool) -> None:
        """For as long as a handoff or its rollback could give a job to a release that would run it wrongly."""
        self.defers_new_features = defers
        self._notifier.notify(HANDOFF_OVER)
