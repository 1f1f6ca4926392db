"""No user and no disk stops the daemon. These are the outcomes; bench/stalls.py has the times."""

import contextlib
import os

import pytest

from tests.support import greed, mishaps

pytestmark = [pytest.mark.long, pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for other users and disks")]
SIZES = {greed.too_big_to_start: 0.02, mishaps.bad_records: 0.01}


@pytest.mark.parametrize("scenario", greed.SCENARIOS + mishaps.SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_node_withstands(idle, scenario):
    scenario(idle, SIZES.get(scenario, 0.1), contextlib.nullcontext)
