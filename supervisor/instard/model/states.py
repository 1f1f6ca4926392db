"""The states that users see. Only this module assigns a job's state."""

from instar.messages import FINAL_STATES, Job
from instard.model.table import IllegalTransition

STARTED_STATES = ("starting", "running", "suspended", "stopping")

JOB_MOVES: dict[str, tuple[str, ...]] = {
    "queued": ("starting", "cancelled", "failed"),
    "starting": ("running", "stopping", "queued", "failed", "oom", "lost"),
    "running": ("suspended", "stopping", "queued", "succeeded", "failed", "timeout", "oom", "lost"),
    "suspended": ("running", "stopping"),
    "stopping": ("queued", *FINAL_STATES),
}
# An array is running from the start of its first task, and ends as its worst task did.
ARRAY_MOVES: dict[str, tuple[str, ...]] = {
    "queued": ("running", "suspended", "stopping", "cancelled"),
    "running": ("suspended", "stopping", *FINAL_STATES),
    "suspended": ("queued", "running", "stopping", *FINAL_STATES),
    "stopping": FINAL_STATES,
}


def move(job: Job, state: str, reason: str | None) -> None:
    moves = ARRAY_MOVES if job.array else JOB_MOVES
    if state != job.state and state not in moves.get(job.state, ()):
        raise IllegalTransition(f"job {job.id} cannot go from {job.state} to {state}")
    job.state = state
    job.reason = reason


def declare(job: Job, state: str, reason: str | None) -> None:
    """For a copy that is only shown, or a record that stands in for a bad one. Neither has a past to move from."""
    job.state = state
    job.reason = reason
