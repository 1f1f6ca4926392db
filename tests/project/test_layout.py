"""The rules for the tests themselves."""

import ast

import pytest

from tests.support.harness import ROOT, Node

FILES = sorted(ROOT.glob("tests/**/*.py"))


def imports(source):
    """Each imported name in full. A relative one keeps its dots."""
    for statement in ast.walk(ast.parse(source)):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            yield from (f"{module}.{alias.name}" for alias in statement.names)


def forbidden_imports(source):
    ours = [name for name in imports(source) if name.startswith(("tests.", "."))]
    return [name for name in ours if name.split(".")[:2] != ["tests", "support"]]


def test_of_the_tests_only_the_support_package_is_imported():
    assert [(path, name) for path in FILES for name in forbidden_imports(path.read_text())] == []


@pytest.mark.parametrize(
    "line", ["import tests.jobs.test_jobs", "from tests import conftest", "from .test_a import b", "from . import a"]
)
def test_an_import_of_another_test_is_noticed(line):
    assert forbidden_imports(line)


def test_every_test_file_is_in_a_folder():
    assert list(ROOT.glob("tests/test_*.py")) == []


def test_a_fast_test_cannot_make_a_node(request):
    assert not request.node.get_closest_marker("daemon")
    with pytest.raises(AssertionError, match="must ask for the `daemons` fixture"):
        Node()


def test_a_fixture_that_makes_a_node_marks_its_test(request, idle):
    assert request.node.get_closest_marker("daemon")
