import pytest

from tests.support.soak import soak


@pytest.mark.long
def test_a_short_soak(idle):
    wanted = {"cancel", "resume", "restart", "reconfigure_badly", "kill_daemon", "retry", "preempt", "hold", "unhold"}
    assert wanted <= set(+soak(idle, 40, seed=3).done)
