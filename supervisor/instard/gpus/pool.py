"""Giving GPUs to a job: which ones, what it is denied, and what CUDA and ROCm are told."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from instard.backend import Support
from instard.errors import refusal
from instard.gpus.stock import Stock
from instard.plugin import Gpu

# Each picks GPUs by number, and the submitter's numbers mean other GPUs inside the job.
_SELECTORS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


class Grant(Struct, frozen=True):
    keys: list[str] = []
    names: list[str] = []
    env: dict[str, str] = {}
    hidden: list[str] = []  # The devices that the run must be denied.


def without_selectors(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _SELECTORS}


class GpuPool:
    def __init__(self, gpus: Mapping[str, Gpu], enforce: bool) -> None:
        """`gpus` is keyed by device numbers, which stay the same when the config is reordered."""
        self._enforce = enforce
        self.restock(Stock(dict(gpus)))

    def restock(self, stock: Stock) -> None:
        self.stock = stock
        self._gpus = dict(sorted(stock.bookable.items(), key=lambda item: (self._is_amd(item[0]), item[1].index)))

    def __len__(self) -> int:
        return len(self._gpus)

    def free(self, booked: set[str]) -> list[str]:
        return [device for device in self._gpus if device not in booked]

    def why_not_fenced(self, support: Support) -> str | None:
        if not self._gpus or not self._enforce or "devices" in support.controllers:
            return None
        return f"{support.missing['devices']}; or set [gpus] enforce = false, to book GPUs without a fence"

    def require_enforceable(self, count: int, support: Support) -> None:
        why = self.why_not_fenced(support) if count else None
        if why:
            raise refusal("NotEnforceable", f"cannot keep a job to its own GPUs: {why}")

    def grant(self, own: list[str], support: Support) -> Grant:
        if self.why_not_fenced(support):  # No job can book one, so jobs choose for themselves.
            return Grant()
        own = [key for key in self._gpus if key in own]  # In one order, so that cuda:0 stays the same card.
        is_fenced = self._enforce and "devices" in support.controllers
        hidden = [key for key in (*self._gpus, *self.stock.awaited_keys) if key not in own] if is_fenced else []
        if not self._gpus:
            return Grant(hidden=hidden)
        env = self._variables(own, {*hidden, *self.stock.denied}, is_fenced)
        return Grant(own, [self._gpus[key].name for key in own], env, hidden)

    def _variables(self, own: list[str], closed: Collection[str], is_fenced: bool) -> dict[str, str]:
        numbers = {key: self._number(key, own, closed, is_fenced) for key in own}
        rocm = [numbers[key] for key in own if self._is_amd(key)]
        cuda = [numbers[key] for key in own if not self._is_amd(key)]
        uuids = [self._gpus[key].uuid or "" for key in own]
        variables = {
            # HIP reads CUDA's variable or its own, and counts within what ROCR_VISIBLE_DEVICES has left.
            "CUDA_VISIBLE_DEVICES": _join(cuda or range(len(rocm))),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "INSTAR_GPUS": _join(self._gpus[key].name for key in own),
            "INSTAR_GPU_UUIDS": _join(uuids) if all(uuids) else "",
        }
        if any(map(self._is_amd, self._gpus)):
            variables["ROCR_VISIBLE_DEVICES"] = _join(rocm)
            variables["HIP_VISIBLE_DEVICES"] = _join(range(len(rocm)))  # Ray refuses to start with ROCR's alone.
        return variables

    def _number(self, key: str, own: list[str], closed: Collection[str], is_fenced: bool) -> int:
        """CUDA and ROCm number only the GPUs that the process can open, from 0."""
        numbered = self.stock.numbered
        if key in numbered:
            same_vendor = [other for other, gpu in numbered.items() if gpu.vendor == numbered[key].vendor]
            return [other for other in same_vendor if other not in closed].index(key)
        if is_fenced:  # No driver tells of other GPUs, so we take the job's to be all that it can open.
            return [other for other in own if self._is_amd(other) == self._is_amd(key)].index(key)
        index = self._gpus[key].index
        return index - sum(gpu.index < index for other, gpu in self.stock.denied.items() if other not in numbered)

    def _is_amd(self, key: str) -> bool:
        return (self.stock.numbered.get(key) or self.stock.bookable[key]).vendor == "amd"


def _join(values: Iterable[object]) -> str:
    return ",".join(map(str, values))
