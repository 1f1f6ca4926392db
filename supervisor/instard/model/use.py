"""Use that fades: it counts half as much after each half-life."""

import math


def decay(seconds: float, half_life: float) -> float:
    """What is left after so long. A clock that was set back adds nothing."""
    return math.exp2(-max(seconds, 0) / half_life)


def worth(seconds: float, half_life: float) -> float:
    """What the last so many seconds count for now."""
    return -math.expm1(-max(seconds, 0) * math.log(2) / half_life) * half_life / math.log(2)
