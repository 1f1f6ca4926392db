"""Going on after the store has lost rows to damage."""

import os

from instard.daemon.exit import exit_now
from instard.jobs import repair
from instard.rpc.server import Server
from instard.runner.keeper import Keeper
from instard.store import Store, StoreError

_MADE_BY_A_START = {"generations", "attempts", "services", "rolls", "facts"}


def go_on(store: Store, keeper: Keeper, server: Server, torn: set[str]) -> None:
    """Where that takes more than the jobs, this exits, and the front starts a daemon that assumes nothing."""
    if torn & _MADE_BY_A_START:
        exit_now(os.EX_TEMPFAIL)
    try:
        with store.transaction():
            repair.after_rescue(store)
    except StoreError:
        exit_now(os.EX_TEMPFAIL)
    keeper.resync()
    server.wake_all()
