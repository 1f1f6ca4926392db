"""Each release and this tree, installed, for tests that hand over between them."""

import pytest

from tests.support.installs import RELEASES, Environment, build_wheel, check_out, copy_source

NEW = "99.0"
GPU = '[gpus]\ndevices = ["/dev/full"]\nenforce = false\n'
FAILS_WHEN_TOLD = """
import trio
def setup(context):
    async def task():
        while not (context.config_dir / "fail").exists():
            await trio.sleep(0.01)
        1 / 0
    context.add_task(task)
"""


def installed(source, folder):
    Environment(folder).install(build_wheel(source))
    return folder


@pytest.fixture(scope="session", params=RELEASES.values(), ids=lambda commit: commit[:7])
def old(request, tmp_path_factory):
    return installed(check_out(request.param, tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    return installed(copy_source(tmp_path_factory.mktemp("source"), NEW), tmp_path_factory.mktemp("new"))


once = pytest.mark.xdist_group("upgrade")  # So that one worker builds the environments.


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)
