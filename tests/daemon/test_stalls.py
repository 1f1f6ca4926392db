"""No user and no disk stops the daemon. These are the outcomes; bench/stalls.py has the times."""

import contextlib
import os
import time

import pytest

from tests.support import greed, mishaps
from tests.support.harness import until

pytestmark = [pytest.mark.long, pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for other users and disks")]
SIZES = {greed.too_big_to_start: 0.02, mishaps.bad_records: 0.01}


@pytest.mark.parametrize("scenario", greed.SCENARIOS + mishaps.SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_node_withstands(idle, scenario):
    scenario(idle, SIZES.get(scenario, 0.1), contextlib.nullcontext)


SLOW_MEND = """
import time
from instard.store import rescue
def setup(context, copy=rescue.copy):
    rescue.copy = lambda *arguments: time.sleep(0.1) or copy(*arguments)
"""


def test_the_store_is_replaced_safely_while_the_stand_in_reads_it(idle):
    idle.configure(idle.plugin("slow", SLOW_MEND))
    daemon = idle.start().status().pid
    for _ in range(10):
        (idle.dir / "state/instar.db").unlink()
        with idle.raw() as writing:
            writing.send("Undrain")
            with greed.crowd(idle, 10, greed.frame("Metrics", {}) * 30, 0) as readers:
                assert all("error" not in each.receive() for each in readers for _ in range(30))
            assert "error" not in writing.receive()
    assert idle.status().pid == daemon


def test_on_a_full_disk_the_store_keeps_its_blocks_from_a_job_that_goes_on_writing(idle):
    with mishaps.on_a_disk(idle) as disk:
        jobs = [idle.running() for _ in range(2)]
        hog = idle.running("while :; do cat /dev/zero >>state/hog; done 2>/dev/null")
        until(lambda: "all new jobs are refused" in " ".join(idle.status().problems))
        idle.client.wait(idle.client.cancel(jobs[0].id).id)
        time.sleep(6)  # The write-ahead log is emptied 5 s after a job ends, if at all.
        assert (disk.path / "instar.db-wal").stat().st_blocks * 512 >= 5 << 20
        assert [idle.client.wait(idle.client.cancel(job.id).id).state for job in (jobs[1], hog)] == ["cancelled"] * 2


def test_a_shutdown_just_after_another_program_has_written_is_recorded(node):
    job = node.running()
    with node.raw() as raw:
        with mishaps.outsider(node, "VACUUM"):
            pass
        assert raw.call("Shutdown", kill=True)["jobsLeft"] == 0
    node.front.wait()
    assert node.start().client.get_job(job.id).state == "cancelled"
