"""Services. An instance is a job; this package only decides when to start and stop one.

Wanted state is a `Target`: the `live` one, and during a roll the `next`. Actual state is a `Slot` for each
instance. `instances` moves slots towards targets. A roll is the all-or-nothing change from `live` to `next`
of some services: its verdict is one transaction that keeps or drops each `next`, and the rest follows.
"""
