import pytest

from tests.support.machines import Machine, debian_root, require_namespaces


@pytest.fixture(scope="session")
def debian():
    require_namespaces()
    return debian_root()


@pytest.fixture
def machine(debian, tmp_path):
    machine = Machine(debian, tmp_path / "machine")
    (machine.root / "etc/apt/apt.conf.d/70debconf").unlink()  # It slows each install by a search for questions.
    yield machine
    machine.close()
