"""Started by the front or by the previous generation, with one JSON argument."""

import gc

from instard.daemon.boot import before_imports

boot = before_imports()

import trio  # noqa: E402, F401

# Importing trio leaves nearly all the garbage of our imports. It is cheapest to find now, and the rest reuse its room.
gc.collect()

from instard.daemon.main import main  # noqa: E402

gc.freeze()
main(boot)
