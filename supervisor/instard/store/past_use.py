"""What each user's finished runs had booked, for `order = "fair"`. It is kept under either order."""

from instard.model.amounts import RESOURCES, needs
from instard.model.job import Record
from instard.model.use import decay, worth
from instard.store.database import Database


class PastUse:
    def __init__(self, database: Database) -> None:
        self._db = database

    def of(self, uid: int, now: float, half_life: float) -> dict[str, float]:
        """`now` is Unix time, as use outlives a restart of the machine."""
        for at, *amounts in self._db.rows("SELECT at, millicpus, memory, gpus, slots FROM past_use WHERE uid = ?", uid):
            left = decay(now - at, half_life)
            return {resource: amount * left for resource, amount in zip(RESOURCES, amounts, strict=True)}
        return dict.fromkeys(RESOURCES, 0.0)

    def add(self, ended: Record, now: float, half_life: float) -> None:
        if not ended.wall_seconds:
            return
        uid, booked, seconds = ended.job.uid, needs(ended.job), worth(ended.wall_seconds, half_life)
        use = [amount + booked[resource] * seconds for resource, amount in self.of(uid, now, half_life).items()]
        sql = "REPLACE INTO past_use (uid, at, millicpus, memory, gpus, slots) VALUES (?, ?, ?, ?, ?, ?)"
        self._db.write(sql, uid, now, *use)
