"""The indices of an array, as in 0-9,12 or 0-100:10. There can be a million, so they are kept as ranges."""

import itertools

from instarslurm.failure import Failure
from instarslurm.values import is_number

MAX_TASKS = 1_000_000
MAX_INDEX = 999_999_999
NO_THROTTLE = 9_999_999  # The highest limit that an array can have.
Spans = list[range]


def parse(text: str) -> Spans:
    """In the order of the text."""
    spans = []
    for piece in text.strip("[]").split(","):
        ends, colon, step = piece.strip().partition(":")
        first, dash, last = ends.partition("-")
        numbers = first, last if dash else first, step if colon else "1"
        if not all(map(is_number, numbers)) or not int(first) <= int(numbers[1]) <= MAX_INDEX or not int(numbers[2]):
            raise Failure(f"{piece[:40]!r} is not part of an array; write 0-99, 1,5,7 or 0-100:10")
        spans.append(range(int(first), int(numbers[1]) + 1, int(numbers[2])))
    if count(spans) > MAX_TASKS:
        raise Failure(f"an array has at most {MAX_TASKS} tasks")
    return spans


def expand(text: str) -> list[int]:
    return list(itertools.chain(*parse(text)))


def count(spans: Spans) -> int:
    return sum(map(len, spans))


def after(spans: Spans, skipped: int) -> Spans:
    """All but the first so many."""
    rest = []
    for span in spans:
        rest.append(span[max(skipped, 0) :])
        skipped -= len(span)
    return list(filter(None, rest))


def without(spans: Spans, others: set[int]) -> Spans:
    """Sorted by their first index."""
    rest, cuts = [], sorted(others)
    for span in spans:
        for index in (each for each in cuts if each in span):
            place = span.index(index)
            rest.append(span[:place])
            span = span[place + 1 :]
        rest.append(span)
    return sorted(filter(None, rest), key=lambda span: span.start)


def spans_of(numbers: list[int]) -> Spans:
    """For sorted ones: a single range if they are evenly spaced, and else each run."""
    distances = {after - before for before, after in itertools.pairwise(numbers)}
    if len(distances) == 1 and len(numbers) > 2:
        return [range(numbers[0], numbers[-1] + 1, distances.pop())]
    return runs(numbers)


def runs(numbers: list[int]) -> Spans:
    found: Spans = []
    for number in numbers:
        if found and found[-1].stop == number:
            found[-1] = range(found[-1].start, number + 1)
        else:
            found.append(range(number, number + 1))
    return found


def text_of(spans: Spans) -> str:
    def piece(span: range) -> str:
        if len(span) == 1 or (len(span) == 2 and span.step > 1):
            return ",".join(map(str, span))
        return f"{span[0]}-{span[-1]}" + (f":{span.step}" if span.step > 1 else "")

    return ",".join(map(piece, spans))
