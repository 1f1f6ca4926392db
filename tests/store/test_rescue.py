"""Writing the store anew on a disk that has no room for two."""

import shutil

import pytest

from instar.errors import Unavailable
from tests.support.harness import until
from tests.support.mishaps import IMPATIENT, assert_recovers, assert_said, on_a_disk

pytestmark = pytest.mark.long


def test_a_deleted_store_waits_for_room_and_takes_none_meanwhile(idle):
    idle.configure(idle.plugin("impatient", IMPATIENT))
    with on_a_disk(idle) as disk:
        job, release = idle.gated()
        idle.client.drain()
        queued = [idle.sh(f": {number} {'x' * 100_000}") for number in range(20)]
        (ballast := disk.path / "ballast").write_bytes(bytes(1 << 20))
        with disk.full():
            ballast.unlink()
            (disk.path / "instar.db").unlink()
            with pytest.raises(Unavailable, match=r"deleted or damaged.*make room.*before instard stops"):
                idle.client.undrain()
            assert_said(idle, "make room", "store")
            assert shutil.disk_usage(disk.path).free > 1 << 19
            idle.cli("reconfigure", status=1)
        until(lambda: not idle.status().problems)
        idle.client.reconfigure()
        idle.kill_daemon()
        assert {idle.client.get_job(id).state for id in queued} == {"queued"}
        release()
        assert idle.client.wait(job.id).exit_code == 7
        idle.client.undrain()
        assert_recovers(idle)
