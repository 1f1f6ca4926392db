"""The SQLite store. It is the daemon's only state, so a successor has nothing to catch up on."""

from instard.notifier import Notifier
from instard.store.database import Database
from instard.store.events import EventLog
from instard.store.history import History
from instard.store.keys import RetryKeys
from instard.store.tallies import Tallies


class Store:
    def __init__(self, state_dir: str) -> None:
        self.notifier = Notifier()
        self.database = Database(state_dir)
        self.tallies = Tallies(self.database)
        self.keys = RetryKeys(self.database)
        self.events = EventLog(self.database, self.notifier)
        self.history = History(self.database, self.events, self.tallies, self.keys)
