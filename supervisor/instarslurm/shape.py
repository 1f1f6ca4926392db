"""How many tasks, CPUs and GPUs and how much memory the options come to."""

from instarslurm import values
from instarslurm.failure import Failure
from instarslurm.options import Given, listed, refusal

MAX_TASKS = 512
_ONE_NODE = "instar runs a job on one node"


class Shape:
    """`tasks` is None unless an option tells it, and `memory` is in MiB, with 0 for all."""

    def __init__(self, given: Given, *, default_tasks: int | None = None, default_gpus: int = 0) -> None:
        _require_one_node(given)
        self._given = given
        self.gpus = _gpus_of_the_node(given)
        self.tasks = self._tasks(default_gpus) or default_tasks
        tasks = self.tasks or 1
        if tasks > MAX_TASKS:
            raise Failure(f"a node runs at most {MAX_TASKS} tasks of a job, not {tasks}")
        if "gpus-per-task" in given:
            self.gpus = max(self.gpus or 0, gpu_count(given["gpus-per-task"]) * tasks)
        elif self.gpus is None and (per_gpu := values.count(given, "ntasks-per-gpu")):
            self.gpus = -(-tasks // per_gpu)
        gpus = default_gpus if self.gpus is None else self.gpus
        if not gpus and (lacking := {"cpus-per-gpu", "mem-per-gpu"} & given.keys()):
            raise Failure(f"--{min(lacking)} needs a number of GPUs, as from --gpus")
        per_task = values.count(given, "cpus-per-task") or 1
        self.cpus = per_task if "overcommit" in given else per_task * tasks
        self.cpus = max(
            self.cpus, (values.count(given, "cpus-per-gpu") or 0) * gpus, values.count(given, "mincpus") or 0
        )
        self._gpus_meant = gpus

    def _tasks(self, default_gpus: int) -> int | None:
        given = self._given
        tasks, per_node = values.count(given, "ntasks"), values.count(given, "ntasks-per-node")
        if tasks and per_node and tasks > per_node:
            raise Failure(f"--ntasks={tasks} with --ntasks-per-node={per_node} needs several nodes, and {_ONE_NODE}")
        if tasks or per_node:
            return tasks or per_node
        if per_gpu := values.count(given, "ntasks-per-gpu"):
            return per_gpu * (self.gpus or default_gpus or 1)
        if self.gpus and (per_task := gpu_count(given.get("gpus-per-task", "0"))):
            return max(self.gpus // per_task, 1)
        return None

    @property
    def memory(self) -> int | None:
        for name, times in (("mem", 1), ("mem-per-cpu", self.cpus), ("mem-per-gpu", self._gpus_meant)):
            if name in self._given:
                return values.mebibytes(self._given[name]) * times
        return None


def gpu_count(text: str) -> int:
    """Of [TYPE:]N, or of several with commas between. The type is not compared with the node's."""
    counts = [each.rpartition(":")[2] for each in text.split(",")]
    if not all(map(values.is_number, counts)):
        raise Failure(f"{text!r} is no number of GPUs; write 2, or a100:2")
    return sum(map(int, counts))


def _gpus_of_the_node(given: Given) -> int | None:
    counts: dict[str, int] = {name: gpu_count(given[name]) for name in ("gpus", "gpus-per-node") if name in given}
    for resource in listed(given, "gres"):
        name, *rest = resource.removeprefix("gres:").removeprefix("gres/").split(":")
        if name not in ("gpu", "none", "NONE"):
            raise refusal(f"--gres={resource}", "the only such resource is gpu")
        last = rest[-1] if rest else "1"
        if not values.is_number(last) and (len(rest) > 1 or not last.strip("+-.0123456789kKmM")):
            raise Failure(f"--gres={resource} must end in a whole number of GPUs")
        number = int(rest[-1]) if rest and values.is_number(rest[-1]) else int(name == "gpu")
        counts["gres"] = counts.get("gres", 0) + number
    if len(set(counts.values())) > 1:
        raise Failure(f"--{' and --'.join(counts)} give different numbers of GPUs, and {_ONE_NODE}")
    return next(iter(counts.values()), None)


def _require_one_node(given: Given) -> None:
    if (nodes := given.get("nodes", "1")).partition("-")[0].strip() != "1":
        raise Failure(f"--nodes={nodes} is refused, as {_ONE_NODE}; give --nodes=1")
    if given.get("nodelist") or given.get("exclude"):
        from instarslurm import hosts

        if len(set(hosts.expand(given.get("nodelist", "")))) > 1:
            raise Failure(f"--nodelist names several nodes, and {_ONE_NODE}")
        if hosts.NODE in hosts.expand(given.get("exclude", "")):
            raise Failure(f"--exclude names {hosts.NODE}, which is the only node")
