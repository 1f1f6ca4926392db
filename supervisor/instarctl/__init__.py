"""The `instar` command. Its modules are private. It imports little, and late, because it starts often."""

import gc

gc.set_threshold(20_000)  # The imports make no garbage, and collecting after each 700 objects would slow every command.
