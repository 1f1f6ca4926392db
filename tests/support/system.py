"""The guest's system instance, as the shipped unit runs it."""

import subprocess
from pathlib import Path

from instar.client import Client
from tests.support.harness import PATIENCE

CONFIG = Path("/etc/instar/instar.toml")
SAVED = Path("/var/saved")  # What jobs write as the guest shuts down.
client = Client("/run/instar/instar.sock", reconnect_seconds=PATIENCE)


def run(command, status=0):
    result = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == status, result
    return result


def scopes():
    return run("systemctl list-units --plain --no-legend 'instar-*.scope'").stdout.splitlines()


def shown(unit, name):
    return run(f"systemctl show --value --property={name} {unit}").stdout.strip()


def the_scope():
    (line,) = scopes()
    return line.split()[0]


def keepers():
    return subprocess.run(["pgrep", "-x", "instar-keeper"], capture_output=True, text=True).stdout.split()
