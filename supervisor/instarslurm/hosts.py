"""This node's name, and lists of names such as gpu[01-03],login."""

import itertools
import os
import re

from instarslurm import indices
from instarslurm.failure import Failure

NODE = os.uname().nodename.partition(".")[0]
_MAX_HOSTS = 65536


def expand(text: str) -> list[str]:
    names: list[str] = []
    for pattern in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(piece) if place % 2 else [piece] for place, piece in enumerate(pieces)]
        names += map("".join, itertools.islice(itertools.product(*choices), _MAX_HOSTS + 1))
        if len(names) > _MAX_HOSTS:
            raise Failure(f"a list has at most {_MAX_HOSTS} hosts")
    return names


def _numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        ends = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        if not ends or not 0 <= int(ends[2] or ends[1]) - int(ends[1]) < _MAX_HOSTS - len(numbers):
            raise Failure(f"[{text[:40]}] is no range of up to {_MAX_HOSTS} hosts; write gpu[01-04,07]")
        numbers += (str(each).zfill(len(ends[1])) for each in range(int(ends[1]), int(ends[2] or ends[1]) + 1))
    return numbers


def compress(names: list[str]) -> str:
    groups = []
    for prefix, members in itertools.groupby(names, key=lambda name: (stem(name), stem(name) == name)):
        if prefix[1]:
            groups += list(members)
            continue
        suffixes = [name.removeprefix(prefix[0]) for name in members]
        width = len(suffixes[0]) if suffixes[0].startswith("0") else 1
        if len(suffixes) == 1 or any(each != str(int(each)).zfill(width) for each in suffixes):
            groups += [prefix[0] + each for each in suffixes]
            continue
        spans = indices.runs(list(map(int, suffixes)))
        texts = [f"{span[0]:0{width}}" + (f"-{span[-1]:0{width}}" if len(span) > 1 else "") for span in spans]
        groups.append(f"{prefix[0]}[{','.join(texts)}]")
    return ",".join(groups)


def stem(name: str) -> str:
    return re.sub(r"[0-9]{1,9}$", "", name)
