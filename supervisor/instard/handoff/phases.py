"""Each daemon's way through a handoff, as tables. tests/handoff/test_interleavings.py explores them together."""

from collections.abc import Callable
from enum import StrEnum


class Phase(StrEnum):
    LOAD = "load"
    TRANSFER = "transfer"
    SWITCH = "switch"
    PROBATION = "probation"
    COMMIT = "commit"  # Write the verdict.
    PROMOTE = "promote"  # Tell the front.
    RETIRE = "retire"
    RECOVER = "recover"  # Retake the lock, and read the verdict from the store.
    HAND_BACK = "hand_back"
    SERVE = "serve"
    EXIT = "exit"


# Where each phase leads when it succeeds, and when it fails.
TABLES = {
    "old": {
        Phase.LOAD: (Phase.TRANSFER, Phase.SERVE),
        Phase.TRANSFER: (Phase.SWITCH, Phase.SERVE),
        Phase.SWITCH: (Phase.PROBATION, Phase.RECOVER),
        Phase.PROBATION: (Phase.RETIRE, Phase.RECOVER),
        Phase.RECOVER: (Phase.SERVE, Phase.RETIRE),  # It "fails" if the verdict was committed after all.
    },
    "new": {
        Phase.LOAD: (Phase.TRANSFER, Phase.EXIT),
        Phase.TRANSFER: (Phase.SWITCH, Phase.EXIT),
        Phase.SWITCH: (Phase.PROBATION, Phase.EXIT),
        Phase.PROBATION: (Phase.COMMIT, Phase.HAND_BACK),
        Phase.COMMIT: (Phase.PROMOTE, Phase.HAND_BACK),
        Phase.PROMOTE: (Phase.RETIRE, Phase.RETIRE),  # Nothing leads back from a verdict.
        Phase.RETIRE: (Phase.SERVE, Phase.SERVE),
        Phase.HAND_BACK: (Phase.EXIT, Phase.EXIT),
    },
}

# The one seam for tests, which set it from a plugin to kill or stop a process at an exact step.
observers: list[Callable[[str], None]] = []


def reached(step: str) -> None:
    for observer in observers:
        observer(step)


def after(side: str, phase: Phase, *, ok: bool) -> Phase:
    following = TABLES[side][phase][0 if ok else 1]
    reached(f"{side} {following}")
    return following
