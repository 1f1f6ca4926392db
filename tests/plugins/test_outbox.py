"""The outbox of `notify`, in virtual time and with couriers that do as the test says."""

import logging
import random
import re

import pytest

from instar.messages import Attempt, Event, NodeEvent
from instard.plugins.notify import outbox
from instard.plugins.notify.news import Note, notes_of
from instard.plugins.notify.routes import Routes
from instard.plugins.notify.senders import OK


class Post:
    def __init__(self, folder, **options):
        self.folder, self.options, self.now, self.cursor = folder, options, 1e9, 0
        self.under_way, self.receipts, self.sent, self.tries = {}, {}, [], 0
        self.answer = lambda url: OK

    def outbox(self):
        """A new one each time, as after a handoff."""
        return outbox.Outbox(self.folder, Routes(self.options), self, logging.getLogger(__name__))

    def add(self, kind="failed", user=None, times=1):
        self.cursor += 1
        for _ in range(times):
            self.outbox().add(Event(self.cursor, "job", self.now), [Note(kind, self.now, f"n{self.cursor}", "", user)])

    def verdict(self):
        self.cursor += 1
        attempt = Attempt(1, self.now, "-", "rpc", "applied", 1, [])
        self.outbox().add(Event(self.cursor, "reconfigure", self.now, reconfigure=attempt), [])

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(self.now + self.outbox().advance(self.now)[1], end)

    def told(self, url):
        """How many notes its messages stand for."""
        titles = [message.title.partition(": ")[2] for _, each, message in self.sent if each == url]
        return sum(sum(map(int, re.findall(r"\b(\d+) ", title))) or 1 for title in titles)

    def start(self, name, address, message):
        assert name not in self.under_way
        self.under_way[name] = address.url, message
        self.tries += 1

    def outcome(self, name):
        if name in self.under_way and (answer := self.answer(self.under_way[name][0])):
            self.receipts[name], sent = answer, self.under_way.pop(name)
            self.sent += [(self.now, *sent)] * (answer == OK)
        return self.receipts.get(name)

    def forget(self, name):
        self.receipts.pop(name, None)

    def reap(self):
        return False


@pytest.mark.parametrize("seed", range(8))
def test_each_url_is_told_of_each_note_once_whatever_fails(tmp_path, seed):
    chance, wanted = random.Random(seed), dict.fromkeys(("a", "b", "own", "to/bob"), 0)
    post = Post(tmp_path, urls=["a", "b"], users={"alice": ["own"], "*": ["to/{user}"]})
    post.answer = lambda url: chance.choice((OK, "refused", None))
    for _ in range(60):
        user, urls = chance.choice(((None, ("a", "b")), ("alice", ("own",)), ("bob", ("to/bob",))))
        post.add(chance.choice(("failed", "succeeded")), user, times=chance.randint(1, 2))
        wanted |= {url: wanted[url] + 1 for url in urls}
        post.run(chance.choice((0, 0, 0.5, 3, 40)))
        post.now -= chance.choice((0,) * 20 + (86400,))
    post.answer = lambda url: OK
    post.run(700)
    assert {url: post.told(url) for url in wanted} == wanted


def test_a_burst_is_one_message_and_a_long_storm_one_a_minute(tmp_path):
    post = Post(tmp_path, urls=["a"])
    for _ in range(100):
        post.add()
        post.run(0.1)
    post.run(3)
    assert len(post.sent) == 1 and post.told("a") == 100
    for _ in range(200):
        post.add()
        post.run(3)
    times = [at for at, _, _ in post.sent]
    assert len(times) < 17 and times[-1] - times[-2] == pytest.approx(60, abs=3)
    assert (tmp_path / "outbox.json").stat().st_size < 2000

    post.run(1000)
    post.add()
    post.run(3)
    assert post.told("a") == 301


def test_a_url_that_stays_dead_is_tried_ever_less_and_then_given_up(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(outbox, "KEPT_SECONDS", 3600)
    post = Post(tmp_path, urls=["a"])
    post.answer = lambda url: "refused"
    post.add()
    post.run(7200)
    assert 15 < post.tries < 25 and "giving up on telling the admins at urls[0] of n1" in caplog.text
    assert post.outbox().advance(post.now) == ([], float("inf"))


def test_a_url_for_everyone_has_few_couriers_and_holds_up_no_other(tmp_path):
    post = Post(tmp_path, urls=["a"], users={"*": ["to/{user}"]})
    post.answer = lambda url: OK if url == "a" else None
    for number in range(20):
        post.add(user=f"u{number}")
    post.add()
    post.run(3)
    assert post.told("a") == 1 and len(post.under_way) == outbox.COURIERS_OF_A_URL
    post.answer = lambda url: OK
    post.run(3)
    assert [post.told(f"to/u{number}") for number in range(20)] == [1] * 20


def test_a_clock_that_is_set_back_neither_stops_the_tries_nor_hurries_them(tmp_path):
    post = Post(tmp_path, urls=["a"])
    post.answer = lambda url: "refused"
    post.add()
    post.run(2000)
    post.now, post.tries = post.now - 7200, 0
    post.run(700)
    assert post.tries == 2


def test_a_backlog_gets_a_try_after_days_without_power_and_lists_its_newest(tmp_path):
    post = Post(tmp_path, urls=["a"])
    post.answer = lambda url: "refused"
    for _ in range(30):
        post.add()
        post.run(1)
    post.run(10)
    post.now, post.answer = post.now + 10 * 86400, lambda url: OK
    post.run(1)
    ((_, _, message),) = post.sent
    assert list(map(int, re.findall(r" n(\d+)", message.body))) == [1, 2, 3, 4, 5, 26, 27, 28, 29, 30]


def test_a_backlog_moves_only_after_the_verdict_to_new_urls_and_never_to_other_people(tmp_path):
    post = Post(tmp_path, urls=["good", "wrong", "worse"], users={"alice": ["hers"]})
    post.verdict()
    post.answer = lambda url: "refused" if url in ("wrong", "worse", "hers") else OK
    post.add()
    post.add(user="alice")
    post.run(10)
    post.options = {"urls": ["good", "mended"]}
    post.run(100)
    assert (post.told("good"), post.told("mended")) == (1, 0)
    post.verdict()
    post.run(100)
    assert (post.told("good"), post.told("mended")) == (1, 1)
    post.options["users"] = {"alice": ["her new one"]}
    post.verdict()
    post.run(100)
    assert post.told("her new one") == 1


def test_a_new_store_and_a_later_releases_kind_of_news_are_told(tmp_path):
    post = Post(tmp_path, urls=["a"])
    post.add()
    post.cursor, post.now = 0, post.now + 1
    post.add("unheard of")
    post.run(3)
    assert post.sent[0][2].title.endswith(": 1 job did not succeed, 1 other event")


@pytest.mark.parametrize("name", ["john smith", "o'neil", "bob@elsewhere.example", "a,b", "a&to=b", "CORP\\bob"])
def test_a_name_that_would_be_read_as_another_is_put_in_no_url(name):
    routes = Routes({"users": {"*": ["to/{user}"]}})
    assert routes.reaches("a.b-c_1") and not routes.reaches(name)
    assert Routes({"users": {"*": ["to/{user}"], name: ["own"]}}).addresses(name)[0].url == "own"


def test_a_damaged_outbox_is_named_and_begun_afresh(tmp_path, caplog):
    (tmp_path / "outbox.json").write_bytes(b"\0" * 100)
    post = Post(tmp_path, urls=["a"])
    post.add()
    post.run(3)
    assert post.told("a") == 1 and "outbox.json is damaged" in caplog.text


def test_a_users_text_cannot_call_a_chat_room_or_hide_a_link():
    text = "@everyone <!channel> [a](http://b) <http://c|d> \x1b[2J" + "x" * 1000
    (note,) = notes_of(Event(1, "node", 0, node=NodeEvent("drained", f"drained: {text}")))
    assert not re.search(r"@\w|<[!\w]|\]\(|\x1b", note.detail) and len(note.detail) < 320
    assert note.detail.replace("\u2060", "").startswith("@everyone <!channel> [a](http://b)")
