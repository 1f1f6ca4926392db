"""No released name goes away. released.txt is what support/released.py prints for commit b434bb6."""

import msgspec
import pytest

from instar import client, messages
from instarctl import commands, control
from instard import plugin
from tests.support import released
from tests.support.harness import ROOT

RELEASED = set((ROOT / "tests/project/released.txt").read_text().splitlines())


def test_every_released_name_is_still_there(node):
    assert sorted(RELEASED - released.names(node)) == []


def test_the_list_has_names_of_every_kind():
    assert {line.split()[0] for line in RELEASED} == {
        *("command", "alias", "flag", "choice", "entry-point", "extra", "key", "value"),
        *("method", "parameter", "reply", "type", "error", "metric", "label", "python"),
    }


SWAPPED = msgspec.defstruct("Caller", [("name", str), ("uid", int), ("is_admin", bool)], module="instard.plugin")


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "lost"),
    [
        (control, "cancel_arguments", lambda parser: None, "flag instar cancel --grace VALUE"),
        (client.Client, "wait", lambda self, job: None, "python instar.client.Client.wait(id=)"),
        (
            client.Client,
            "shutdown",
            lambda self, *, kill: None,
            "python instar.client.Client.shutdown(kill is optional)",
        ),
        (plugin, "Caller", SWAPPED, "python instard.plugin.Caller(0: uid)"),
        (messages, "Submitted", SWAPPED, "python instar.messages.Submitted.id"),
    ],
)
def test_a_break_is_noticed(monkeypatch, owner, name, replacement, lost):
    assert lost in RELEASED & {*released.commands(), *released.python()}
    monkeypatch.setattr(owner, name, replacement)
    assert lost not in {*released.commands(), *released.python()}


def test_a_lost_alias_is_noticed(monkeypatch):
    monkeypatch.delitem(commands.ALIASES, "reload")
    assert "alias reload reconfigure" in RELEASED - set(released.commands())
