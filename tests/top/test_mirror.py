"""Events and listings that overtake each other, and logs that come in odd pieces."""

import asyncio
from types import SimpleNamespace

from instar import messages as m
from instar.errors import from_reply
from instartop._feed import Feed
from instartop._log import Lines
from instartop._mirror import Mirror
from tests.support.harness import PATIENCE


def job(id, state, cpu=None):
    return m.Job(id, "name", "user", 0, state, [], {}, 0, m.Limits(), m.Usage(cpu), started_at=0, elapsed_seconds=10)


def states(mirror):
    return {id: entry.job.state for id, entry in mirror.entries.items()}


def test_the_later_of_an_event_and_a_listing_holds():
    mirror = Mirror(None)
    mirror.take_event(m.Event(4, "job", 0, job("1", "running")), 0)
    mirror.take_event(m.Event(6, "job", 0, job("2", "failed")), 0)
    mirror.take_event(m.Event(7, "job", 0, job("3", "queued")), 0)
    mirror.take_listing([(job("2", "running"), 0), (job("4", "running"), 0)], 5)
    mirror.take_event(m.Event(5, "job", 0, job("4", "starting")), 0)
    assert states(mirror) == {"2": "failed", "3": "queued", "4": "running"}


def test_a_rate_is_the_mean_at_first_and_starts_anew_with_a_run():
    mirror, rates = Mirror(None), []
    for now, cpu in ((0, 5), (2, 9), (2.1, 9), (4, 1)):
        mirror.take_listing([(job("1", "running", cpu), now)], 1)
        rates.append(mirror.entries["1"].cpus)
    assert rates == [0.5, 2, 2, 0.1]


def test_finished_jobs_leave_but_for_the_one_that_is_being_read():
    mirror = Mirror(None)
    for number in range(300):
        mirror.take_event(m.Event(number, "job", 0, job(str(number), "failed")), 0)
    mirror.expire(1, keep="0")
    assert list(mirror.entries) == ["0", *map(str, range(200, 300))]
    mirror.expire(61, keep="0")
    assert list(mirror.entries) == ["0"]


def test_a_line_may_be_split_anywhere_and_between_the_pieces_of_another_stream():
    lines = Lines()
    for byte in "1%\r99%\r\ncafé\n".encode() + b"\xff":
        lines.take(m.LogChunk("stdout", bytes([byte]), ""))
        lines.take(m.LogChunk("stderr", b"." if byte == 0xC3 else b"", ""))
    assert sorted(lines.all()) == [".", "99%", "\\xff", "café"]


def test_lines_that_ended_instances_left_open_neither_pile_up_nor_cover_later_output():
    lines = Lines()
    for number in range(3000):
        lines.take(m.LogChunk("stdout", b"dying", "", id=str(number)))
    lines.take(m.LogChunk("stdout", b"alive\n", "", id="last"))
    assert lines.all()[-1] == "alive" and len(lines.all()) == 1000


def test_an_open_line_goes_on_after_the_lines_of_others():
    lines = Lines()
    for id, data in (("1", b"10%"), ("2", b"other\n"), ("1", b"\r100%\nnext\n")):
        lines.take(m.LogChunk("stdout", data, "", id=id))
    assert lines.all() == ["other", "100%", "next"] and lines.count == 3


class Gap:
    """A client whose events skip a reconfigure, and the deploy that followed a rollback."""

    def __init__(self):
        self.attempts, self.was_asked = ["before"], asyncio.Event()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def status(self):
        return SimpleNamespace(cursor=1)

    async def list_services(self):
        return []

    async def list_jobs(self, **_):
        return m.JobPage([], 1)

    async def get_load(self):
        return None

    async def history(self, limit):
        self.was_asked.set()
        return self.attempts

    async def events(self, cursor):
        if cursor is None:
            await asyncio.Event().wait()
        yield m.Event(2, "service", 0, service=m.ServiceEvent("web", "rolled_back"))
        await self.was_asked.wait()
        self.attempts = ["after"]
        raise from_reply("io.instar.CursorExpired", {"message": "", "oldest": 9})


def test_what_only_events_would_tell_is_not_trusted_after_a_gap():
    mirror = Mirror(SimpleNamespace(cursor=1))

    async def watch():
        client = Gap()
        feed = asyncio.create_task(Feed(lambda: client, mirror, lambda: None).run())
        async with asyncio.timeout(PATIENCE):
            while mirror.attempts != ["after"] and not feed.done():
                await asyncio.sleep(0.01)

    asyncio.run(watch())
    assert (mirror.attempts, mirror.service_news) == (["after"], {})
