"""Holds a task until the test has reconfigured the cluster. It is also a command, for tasks that are not Python."""

import os
import time
import uuid
from pathlib import Path

GATE = Path(os.environ["GATE"])


def until(condition):
    while not condition():
        time.sleep(0.1)


def is_open():
    return (GATE / "open").exists()


def wait():
    """The test counts each call as one arrival."""
    (GATE / uuid.uuid4().hex).touch()
    until(is_open)


if __name__ == "__main__":
    wait()
