import pytest

from tests.support.soak import Soak


@pytest.mark.long
def test_a_short_soak(idle):
    soak = Soak(idle, seed=3)
    soak.run(40)
    assert {"cancel", "resume", "restart", "reconfigure_badly", "kill_daemon"} <= set(soak.done)
