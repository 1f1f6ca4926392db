"""Events and listings that overtake each other, and logs that come in odd pieces."""

from instar import messages as m
from instartop._log import Lines
from instartop._mirror import Mirror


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
