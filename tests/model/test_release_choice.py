"""Which release a rollback chooses, and what it takes from that release."""

import random

import pytest
from msgspec.structs import replace

from instar.errors import CallError
from instard.config.services import Service as Settings
from instard.model import targets
from instard.model.plan import Plan
from instard.model.releases import Release, choose, go_back, previous_good
from instard.model.service import Service, Target


def target(cwd, release=1, count=1, **settings):
    return Target(release, Settings(["a"], **settings), cwd, count)


def release(number, cwd, verdict="applied", **options):
    kept = None if verdict == "rolled_back" else target(cwd, number, **options)
    return Release(number, 0, "ann", "restart", cwd, verdict=verdict, target=kept)


def history(words):
    """Each word is a cwd, and may have its verdict after a colon. They are numbered from 1."""
    return [release(number, *word.split(":")) for number, word in enumerate(words.split(), 1)]


@pytest.mark.parametrize(
    ("words", "live", "expected"),
    [
        ("", "v1", None),
        ("v1", "v1", None),
        ("v1 v1", "v1", None),
        ("v1 v2 v3", "v3", 2),
        ("v1 v1 v2 v2", "v2", 2),
        ("v1 v2 v1", "v1", 2),
        ("v1 v2:rolled_back v3", "v3", 1),
        ("v1 v2 v3:rolled_back", "v2", 1),
        ("v1 v2 v3:pending", "v2", 1),
        ("v1 v2 v3:taken_back v2", "v2", 1),
        ("v1 v2 v3:taken_back v2:taken_back v1", "v1", None),
        ("v1 v2:taken_back v1 v3", "v3", 3),
        ("v1 v2 v2:taken_back v1", "v1", None),  # What was left is bad in its earlier deploys too.
        ("v1 v2:taken_back v1 v2 v3", "v3", 4),  # A later deploy of it has been kept.
    ],
)
def test_the_previous_good_release(words, live, expected):
    chosen = previous_good(history(words), target(live))
    assert (chosen and chosen.number) == expected


@pytest.mark.parametrize("settings", [{"env": {"A": "1"}}, {"user": "bob"}, {"nice": 1}])
def test_settings_that_need_new_processes_make_another_release(settings):
    assert previous_good(history("v1 v2"), target("v2", **settings)).number == 2


def test_another_count_makes_no_other_release():
    assert previous_good(history("v1 v2"), target("v2", count=3, instances=3)).number == 1


def test_a_release_that_never_ran_is_not_known_to_be_good():
    empty, stopped = release(2, "v2", count=0), release(3, "v3")
    stopped.target.stopped_by = "autostart = false"
    assert previous_good([release(1, "v1"), empty, stopped], target("v4")).number == 1


def test_rollbacks_visit_each_good_release_once_from_the_latest():
    chance = random.Random(1)
    for _ in range(200):
        words = ["v0"] + [f"v{chance.randrange(6)}{chance.choice(['', '', ':rolled_back'])}" for _ in range(10)]
        releases = history(" ".join(words))
        live = next(each for each in reversed(releases) if each.target)
        visited = [live.cwd]
        for _ in words:
            if chosen := previous_good(releases, live.target):
                live.verdict, live = "taken_back", release(len(releases) + 1, chosen.cwd)
                releases.append(live)
                visited.append(live.cwd)
        assert visited == list(dict.fromkeys(word for word in reversed(words) if ":" not in word))


@pytest.mark.parametrize(("number", "expected"), [(None, 3), (1, 1), (2, 2), (5, 5)])
def test_a_number_can_name_any_release_that_was_applied(number, expected):
    releases = history("v1 v2:taken_back v1 v3:rolled_back v4")
    assert choose("web", releases, target("v4"), number).number == expected


@pytest.mark.parametrize(
    ("live", "number", "problem"),
    [
        (target("v1"), None, "it has no earlier good release with another resolved cwd or other settings; see"),
        (target("v3"), 0, "it has no release 0; see `instar releases web`"),
        (target("v3"), 2, "release 2 was never applied; see `instar releases web`"),
        (target("v3", listen=[":80"]), None, "release 1 had another listen; put that in the config"),
        (target("v3", proxy="tcp"), 1, "release 1 had another proxy; put that in the config"),
    ],
)
def test_a_refusal_says_why(live, number, problem):
    with pytest.raises(CallError) as refused:
        choose("web", history("v1 v2:rolled_back"), live, number)
    assert refused.value.name == "io.instar.InvalidRequest"
    assert f"cannot roll web back: {problem}" in str(refused.value)


def test_going_back_takes_the_release_and_leaves_what_is_about_the_node():
    of_the_node = {"instances": 3, "autostart": False, "after": ["db"], "socket_mode": 0, "trusted_proxies": ["unix"]}
    live = target("v2", 2, 5, env={"A": "new"}, memory=1 << 30, **of_the_node)
    earlier = target("v1", env={"A": "old"}, grace=3)
    live.watched_until, live.relapse = 100, "it crashed"
    earlier.watched_until, earlier.configured, earlier.stopped_by = 50, Settings(["b"]), "ann"
    settings = Settings(["a"], env={"A": "old"}, grace=3, **of_the_node)
    assert go_back(live, earlier, 7) == Target(
        7, settings, "v1", 5, configured=live.settings, is_proven=True, left=["v2"]
    )


def test_what_is_configured_is_remembered_only_while_it_differs():
    first, second, third = (target(f"v{number}", number, nice=number) for number in (1, 2, 3))
    twice = go_back(go_back(third, second, 4), first, 5)
    assert (twice.settings, twice.configured) == (first.settings, third.settings)
    assert go_back(twice, third, 6).configured is None
    assert go_back(third, replace(third, cwd="v2"), 4).configured is None


def test_a_rollback_holds_until_a_restart_or_an_edit():
    live = target("v2", 2, nice=2)
    back = go_back(live, target("v1", nice=1), 3)
    stored = [Service("web", "boot", back)]
    assert Plan({"web": live.settings}, stored).names == []
    assert Plan({"web": replace(live.settings, grace=1)}, stored).names == ["web"]
    assert targets.restart(back, 4, "v2") == replace(live, release=4)
