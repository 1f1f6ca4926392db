"""A whole reconfigure, against the least that any fresh daemon must do."""

import sys

import rig

IMPORTS = [sys.executable, "-c", "import trio, msgspec, prometheus_client, sqlite3, h11, jeepney"]


def main():
    with rig.instance() as (_, client):
        times = rig.in_turn(20, lambda: client.reconfigure(probation_seconds=0), lambda: rig.quietly(IMPORTS))
    rig.report("reconfigure against importing the dependencies", *(each * 1000 for each in times), "ms", "at most 2")
