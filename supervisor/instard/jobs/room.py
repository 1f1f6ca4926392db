"""Whether the store and its disk have room for a job, and whose finished jobs must make room."""

from collections.abc import Callable

from instar._units import format_size
from instard.config import model
from instard.errors import refusal
from instard.runner.disk import disk_of, log_caps
from instard.store import Store, charges

PRUNE = "`instar prune` deletes finished jobs and their logs"


class Room:
    def __init__(self, store: Store, config: model.Store, is_admin: Callable[[int], bool]) -> None:
        self._store = store
        self._config = config
        self._is_admin = is_admin

    def require(self, uid: int, *, by_admin: bool) -> None:
        """Once the job is written, in the transaction that a refusal undoes."""
        config, disk = self._config, disk_of(self._store.state_dir, self._config)
        if disk.free < disk.reserve // (4 if by_admin else 2):
            left = f"{format_size(disk.free)} is left, and store.reserve is {format_size(disk.reserve)}"
            raise refusal("Unavailable", f"nothing was changed, because the disk is full: {left}; {PRUNE}")
        if by_admin:
            return
        for whose, owner, key, cap in (
            ("your", uid, "max_size_per_user", config.max_size_per_user),
            ("all", None, "max_size", config.max_size),
        ):
            stored = self._store.charges.by_user(charges.STORED)
            excess = (sum(stored.values()) if owner is None else stored[owner]) - cap
            if excess > 0 and self._store.recipes.make_room(excess, owner) > 0:
                raise refusal(
                    "LimitExceeded", f"{whose} jobs would take more than store.{key}, {format_size(cap)}; {PRUNE}"
                )

    def over_half(self, what: str) -> list[int]:
        """The users whose oldest finished jobs or logs must go, as those may take half of a cap."""
        sizes = self._store.charges.by_user(what)
        per_user, total = self._config.max_size_per_user, self._config.max_size
        if what == charges.LOGS:
            caps = log_caps(self._store.state_dir, self._config)
            per_user, total = caps["per_user"], caps["total"]
        over = [uid for uid, size in sizes.items() if size > per_user // 2 and not self._is_admin(uid)]
        if sum(sizes.values()) > total // 2:
            over.append(max(sizes, key=sizes.__getitem__))
        return over
