"""The indices of an array, as in 0-9,12 or 0-100:10."""

import itertools

from instarslurm.failure import Failure
from instarslurm.values import is_number

MAX_TASKS = 1_000_000
MAX_INDEX = 999_999_999
NO_THROTTLE = 9_999_999  # The highest limit that an array can have.


def expand(text: str) -> list[int]:
    """In the order of the text."""
    spans = []
    for piece in text.strip("[]").split(","):
        ends, colon, step = piece.strip().partition(":")
        first, dash, last = ends.partition("-")
        numbers = first, last if dash else first, step if colon else "1"
        if not all(map(is_number, numbers)) or not int(first) <= int(numbers[1]) <= MAX_INDEX or not int(numbers[2]):
            raise Failure(f"{piece[:40]!r} is not part of an array; write 0-99, 1,5,7 or 0-100:10")
        spans.append(range(int(first), int(numbers[1]) + 1, int(numbers[2])))
    if sum(map(len, spans)) > MAX_TASKS:
        raise Failure(f"an array has at most {MAX_TASKS} tasks")
    return list(itertools.chain(*spans))


def stride(indices: list[int]) -> int:
    """The one distance between these sorted indices, or 1."""
    distances = {after - before for before, after in itertools.pairwise(indices)}
    return distances.pop() if len(distances) == 1 and len(indices) > 2 else 1


def compress(indices: list[int]) -> str:
    """For sorted ones."""
    if (step := stride(indices)) > 1:
        return f"{indices[0]}-{indices[-1]}:{step}"
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs(indices))


def runs(numbers: list[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    found: list[tuple[int, int]] = []
    for number in numbers:
        if found and found[-1][1] == number - 1:
            found[-1] = found[-1][0], number
        else:
            found.append((number, number))
    return found
