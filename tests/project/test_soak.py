import pytest

from tests.support.soak import soak


@pytest.mark.long
def test_a_short_soak(idle):
    assert {"cancel", "resume", "restart", "reconfigure_badly", "kill_daemon"} <= set(soak(idle, 40, seed=3).done)
