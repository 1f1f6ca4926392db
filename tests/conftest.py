import os
import pwd
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import users  # noqa: E402
from tests.support.disks import cramped  # noqa: E402, F401 (a fixture)
from tests.support.harness import IN_GUEST, USABLE, Node  # noqa: E402
from tests.support.upgrades import new, old  # noqa: E402, F401 (fixtures)

if not IN_GUEST:  # It runs no property test, and compiling hypothesis is slow under emulation.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
os.umask(0o022)


def module_fixtures(item):
    """Each with its parameter, if it has one."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    found = item._fixtureinfo.name2fixturedefs.items()
    return [f"{name}{parameters.get(name, '')}" for name, definitions in found if definitions[-1].scope == "module"]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by these marks, and xdist groups by them.
def pytest_collection_modifyitems(items):
    for item in items:
        if "daemons" in item.fixturenames:
            item.add_marker(pytest.mark.daemon)
        if item.get_closest_marker("long"):  # A last resort: each wait in a test has a deadline of its own.
            item.add_marker(pytest.mark.timeout(1200))
        if (fixtures := module_fixtures(item)) and not item.get_closest_marker("xdist_group"):
            # Or each worker would start a daemon of its own for the module.
            item.add_marker(pytest.mark.xdist_group("-".join([item.path.stem, *sorted(fixtures)])))


@pytest.hookimpl(tryfirst=True)  # Before the test's fixtures are set up.
def pytest_runtest_setup(item):
    Node.allowed = "daemons" in item.fixturenames


@pytest.fixture(scope="session")
def daemons():
    """Whatever makes a `Node` must ask for this, which keeps its tests out of `make test-fast`."""


@pytest.fixture
def make_node(daemons):
    nodes = []
    yield lambda *args, **options: nodes.append(Node(*args, **options)) or nodes[-1]
    for node in nodes:
        node.close()


@pytest.fixture
def idle(make_node):
    """An instance that has not been started."""
    return make_node()


@pytest.fixture
def node(idle):
    return idle.start()


@pytest.fixture(scope="module")
def shared(daemons):
    """For tests that change nothing but their own jobs."""
    node = Node().start()
    yield node
    node.close()


@pytest.fixture(scope="module", params=["v2", "v1", "none"])
def each_backend(request, daemons):
    if request.param not in USABLE:
        pytest.skip(f"no writable cgroup {request.param} here; `make test-vm` has it")
    node = Node(request.param).start()
    yield node
    node.close()


@pytest.fixture(scope="session")
def user_named():
    with tempfile.TemporaryDirectory(prefix="instar-test-") as folder:
        os.chmod(folder, 0o755)
        if (python := users.publish(Path(folder))) is None:
            pytest.skip("other users cannot run this version of Python; install it where they can read it")
        yield lambda name: users.User(name, python, folder)


@pytest.fixture
def ordinary_user(user_named):
    if os.geteuid() != 0 and os.path.isdir(f"/run/user/{os.geteuid()}"):
        pytest.skip("this would use your own instance's socket")
    return user_named("nobody" if os.geteuid() == 0 else pwd.getpwuid(os.geteuid()).pw_name)
