"""After a power cut; see tests/support/power.py."""

from tests.support.power import JOBS, start


def states(sync):
    return [job.state for job in start(sync).list_jobs(all=True).jobs]


def test_with_sync_every_acknowledged_call_has_survived():
    assert states("true") == ["queued"] * (JOBS - 1) + ["cancelled"]


def test_without_it_the_last_calls_are_lost_and_the_store_is_sound():
    assert "cancelled" not in states("false")
