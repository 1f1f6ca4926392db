"""The tasks of an srun: the command, the variables, the GPUs and the streams of each."""

from __future__ import annotations

import os
import shlex

from instar.text import from_wire, to_wire
from instarslurm import indices, patterns, values, variables
from instarslurm.failure import Failure, say
from instarslurm.hosts import NODE
from instarslurm.launch import Task
from instarslurm.options import refusal
from instarslurm.shape import gpu_count

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from instarslurm.options import Given
    from instarslurm.streams import Streams
    from instarslurm.view import View

_MAX_CONFIG_BYTES = 1 << 16


class Tasks:
    """What is wrong with the options is found here, before anything is submitted."""

    def __init__(self, given: Given, words: list[str], count: int) -> None:
        self._given, self.count = given, count
        self._commands = _programs(words, count) if "multi-prog" in given else {}
        self._appends = patterns.appends(given) or "SLURM_RESTART_COUNT" in os.environ
        self._gpu_map = _gpu_map(given.get("gpu-bind", ""))
        self._gpus_each, self._tasks_to_a_gpu = (0, 1) if self._gpu_map else _binding(given)
        self._has_terminal = "pty" in given and os.isatty(0)
        if "pty" in given and not self._has_terminal:
            say("srun", "warning: stdin is no terminal, so --pty has no effect")
        for stream in ("output", "error"):
            patterns.require_no_shell_word(given.get(stream, ""), given.get("chdir", ""))
            if values.is_number(given.get(stream, "")):
                raise refusal(f"a task's number in --{stream}", "give each task a file, with %t in its name")

    def make(self, job: View, step: str, gpus: list[int], cwd: str, streams: Streams) -> Iterator[Task]:
        """`gpus` are the positions of the step's among the job's."""
        known = {
            "A": job.array_id,
            "a": job.task_ids or patterns.NO_INDEX,
            "j": job.number,
            "J": f"{job.number}.{step}",
        }
        known |= {"s": step, "u": job.job["user"], "x": job.name}
        shared = {
            "SLURM_NPROCS": str(self.count),
            "SLURM_NTASKS": str(self.count),
            "SLURM_TASKS_PER_NODE": str(self.count),
            "SLURM_STEPID": step,
            "SLURM_STEP_ID": step,
            "SLURM_STEP_NODELIST": NODE,
            "SLURM_STEP_NUM_NODES": "1",
            "SLURM_STEP_NUM_TASKS": str(self.count),
            "SLURM_STEP_TASKS_PER_NODE": str(self.count),
            "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1",
        }
        if "cpus-per-task" in self._given:
            shared["SLURM_CPUS_PER_TASK"] = self._given["cpus-per-task"]
        if "job-name" in self._given:
            shared["SLURM_JOB_NAME"] = to_wire(self._given["job-name"])
        for rank in range(self.count):
            paths = {name: self._path(name, known | {"t": str(rank)}, cwd) for name in ("input", "output", "error")}
            task = Task(shared | variables.of_task(rank, self.count), self._streams(rank, paths, streams))
            task.command, task.has_terminal = self._commands.get(rank), self._has_terminal and rank == 0
            task.step_gpus, task.own_gpus = gpus, self._gpus_of(rank, gpus)
            yield task

    def _gpus_of(self, rank: int, gpus: list[int]) -> list[int]:
        if self._gpu_map:
            if (place := self._gpu_map[rank % len(self._gpu_map)]) >= len(gpus):
                raise Failure(f"--gpu-bind names GPU {place}, and the step has {len(gpus)}, which count from 0")
            return [gpus[place]]
        if not gpus or not self._gpus_each:
            return gpus
        first = rank // self._tasks_to_a_gpu * self._gpus_each
        return [gpus[(first + offset) % len(gpus)] for offset in range(min(self._gpus_each, len(gpus)))]

    def _path(self, stream: str, known: dict[str, str], cwd: str) -> str | None:
        """None for our own stream."""
        pattern = self._given.get(stream) or "all"
        if values.is_number(pattern):
            return None if pattern == known["t"] else os.devnull
        if pattern.lower() in ("all", "none"):
            return None if pattern.lower() == "all" else os.devnull
        return os.fsdecode(from_wire(os.path.join(cwd, patterns.fill(to_wire(pattern), known))))

    def _streams(self, rank: int, paths: dict[str, str | None], streams: Streams) -> list[int]:
        if self._has_terminal:
            first = streams.terminal() if rank == 0 else os.open(os.devnull, os.O_RDWR)
            return [first, os.dup(first), os.dup(first)]
        given, is_unbuffered = self._given, "unbuffered" in self._given
        error_path = paths["error"] if "error" in given else paths["output"]
        out = streams.open(paths["output"], appends=self._appends) if paths["output"] else 1
        err = streams.open(error_path, appends=self._appends) if error_path else 2
        label = f"{rank:{len(str(self.count - 1))}}: " if "label" in given else ""
        by_lines = bool(label or self.count > 1) and not is_unbuffered
        stdin = streams.input(paths["input"], is_shared=self.count > 1 and not given.get("input", "").isdigit())
        stdout = streams.output(out, label=label, by_lines=by_lines, as_terminal=is_unbuffered)
        if os.path.sameopenfile(out, err):  # Its writes keep their order only if they share one stream.
            return [stdin, stdout, os.dup(stdout)]
        return [stdin, stdout, streams.output(err, label=label, by_lines=by_lines, as_terminal=False)]


def _gpu_map(text: str) -> list[int]:
    """For map_gpu:0,1,1: a GPU for each task."""
    kind, _, places = text.removeprefix("verbose,").partition(":")
    if kind != "map_gpu" or not all(map(values.is_number, places.split(","))):
        return []
    return list(map(int, places.split(",")))


def _binding(given: Given) -> tuple[int, int]:
    """How many GPUs each task sees, with 0 for all, and how many tasks in a row see the same."""
    kind, _, number = given.get("gpu-bind", "").removeprefix("verbose").lstrip(",").partition(":")
    if kind in ("none", "closest"):
        return 0, 1
    if kind in ("per_task", "single") and values.is_number(number) and int(number):
        return (int(number), 1) if kind == "per_task" else (1, int(number))
    if kind:
        raise refusal(f"--gpu-bind={given['gpu-bind']}", "use per_task:N, single:N, map_gpu:N,N or none")
    if per_gpu := values.count(given, "ntasks-per-gpu"):
        return 1, per_gpu
    return gpu_count(given.get("gpus-per-task", "0")), 1


def _programs(words: list[str], count: int) -> dict[int, list[str]]:
    """For --multi-prog. Each line has ranks or *, and a command, where %t is the rank and %o its place in the line."""
    from instarslurm.directives import text_of

    path, commands = words[0], dict[int, list[str]]()
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {_MAX_CONFIG_BYTES >> 10} KiB")
        lines = [shlex.split(line, comments=True) for line in text_of(data).replace("\\\n", "").split("\n")]
    except (OSError, ValueError) as error:
        raise Failure(f"cannot read {path} for --multi-prog: {getattr(error, 'strerror', error)}") from None
    for ranks, *command in filter(None, lines):
        chosen = [rank for rank in range(count) if rank not in commands] if ranks == "*" else indices.expand(ranks)
        if not command or any(rank in commands or rank >= count for rank in chosen):
            raise Failure(f"in {path}, the line for {ranks} needs a command, and ranks below {count} that no other has")
        for place, rank in enumerate(chosen):
            commands[rank] = [word.replace("%t", str(rank)).replace("%o", str(place)) for word in command] + words[1:]
    if missing := set(range(count)) - commands.keys():
        raise Failure(f"{path} has no command for task {min(missing)}")
    return commands
