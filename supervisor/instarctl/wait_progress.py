"""One progress bar for all that `wait` waits for."""

from __future__ import annotations

import collections
import contextlib
import time

from instar.errors import CallError
from instarctl.output import Progress, describe_counts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel

_POLL_SECONDS, _ASKING_SECONDS = 0.2, 0.02
_ENDED = ("failed", "timeout", "oom", "lost", "cancelled", "succeeded")
_ORDER = (*_ENDED, "running", "suspended", "queued")


class WaitProgress:
    def __init__(self, channel: Channel, jobs: list[dict[str, Any]]) -> None:
        self._channel = channel
        self._total = collections.Counter[str]()
        arrays = {job["id"] for job in jobs if job["array"]}
        jobs = [job for job in jobs if job["arrayIndex"] is None or job["parent"] not in arrays]  # Each counts once.
        self._counts: dict[str, dict[str, int]] = {job["id"]: {} for job in jobs}
        self._unfinished = collections.deque(job["id"] for job in jobs if not job["finishedAt"])
        self._is_wanted = bool(arrays) or len(self._counts) > 1
        for job in jobs:
            self._take(job)

    def show_until_end_of(self, id: str) -> None:
        with Progress() as progress:
            while self._is_wanted and not self._look(id)["finishedAt"]:
                self._look_at_others(id)
                ended = sum(self._total[state] for state in _ENDED)
                counts = describe_counts({state: self._total[state] for state in _ORDER})
                progress.show(ended, self._total.total(), f"ended; {counts}")
                time.sleep(_POLL_SECONDS)

    def _look_at_others(self, current: str) -> None:
        """In turns, so that thousands of ids cost the daemon little."""
        give_up = time.monotonic() + _ASKING_SECONDS
        for _ in range(len(self._unfinished)):
            id = self._unfinished.popleft()
            with contextlib.suppress(CallError):  # It was pruned, which its own Wait will tell.
                if id == current or not self._look(id)["finishedAt"]:
                    self._unfinished.append(id)
            if time.monotonic() > give_up:
                return

    def _look(self, id: str) -> dict[str, Any]:
        job: dict[str, Any] = self._channel.call("GetJob", id=id)["job"]
        self._take(job)
        return job

    def _take(self, job: dict[str, Any]) -> None:
        if job["id"] in self._counts:
            state = job["state"] if job["state"] in _ORDER else "running"  # As an array counts its tasks.
            counts = job["array"]["counts"] if job["array"] else {state: 1}
            self._total.subtract(self._counts[job["id"]])
            self._total.update(counts)
            self._counts[job["id"]] = counts
