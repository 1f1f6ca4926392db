import contextlib

import pytest

from tests.support.tmux import Tmux


@pytest.fixture
def on_terminal():
    """Runs `instar` with these arguments in tmux, at 80 by 24."""
    with contextlib.ExitStack() as stack:

        def start(node, *arguments, env=None):
            return stack.enter_context(Tmux([node.bin / "instar", *arguments], env or node.env))

        yield start


@pytest.fixture
def top(on_terminal):
    def start(node, *arguments, **options):
        terminal = on_terminal(node, "top", *arguments, **options)
        terminal.expect("q quit")
        return terminal

    return start
