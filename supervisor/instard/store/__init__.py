"""The SQLite store, and all SQL. It is the daemon's only state, so a successor has nothing to catch up on."""

from instard.notifier import Notifier
from instard.store.bookings import Bookings
from instard.store.bulk import Bulk
from instard.store.charges import Charges
from instard.store.database import BadRecord, DamagedStore, Database, NotNow, StoreError, StoreUnwritable
from instard.store.events import EventLog
from instard.store.facts import Facts
from instard.store.files import set_aside
from instard.store.history import History
from instard.store.jobs import JobTable
from instard.store.keys import RetryKeys
from instard.store.ledger import Ledger
from instard.store.past_use import PastUse
from instard.store.queue import QueueTable
from instard.store.recipes import Recipes
from instard.store.releases import ReleaseTable
from instard.store.repairs import Repairs
from instard.store.schedules import ScheduleTable
from instard.store.services import ServiceTable
from instard.store.specs import Specs
from instard.store.sweeps import Sweeps
from instard.store.tallies import Tallies
from instard.store.upkeep import Upkeep
from instard.store.waits import Waits

__all__ = ["BadRecord", "DamagedStore", "NotNow", "Store", "StoreError", "StoreUnwritable", "set_aside"]


class Store(Database):
    """The transactions of `Database`, and a class for each group of tables."""

    def __init__(self, state_dir: str) -> None:
        super().__init__(state_dir, Notifier())
        self.facts = Facts(self)
        self.tallies = Tallies(self)
        self.keys = RetryKeys(self)
        self.bulk = Bulk(self)
        self.events = EventLog(self, self.bulk)
        self.history = History(self, self.facts, self.events, self.tallies, self.keys)
        self.ledger = Ledger(self)
        self.queue = QueueTable(self)
        self.bookings = Bookings(self, self.tallies, self.facts)
        self.jobs = JobTable(self, self.tallies, self.bulk)
        self.specs = Specs(self)
        self.charges = Charges(self, self.tallies)
        self.recipes = Recipes(self, self.specs, self.charges)
        self.sweeps = Sweeps(self, self.charges)
        self.past_use = PastUse(self)
        self.schedules = ScheduleTable(self)
        self.waits = Waits(self, self.jobs)
        self.services = ServiceTable(self)
        self.releases = ReleaseTable(self)
        self.repairs = Repairs(self)
        self.upkeep = Upkeep(self)
