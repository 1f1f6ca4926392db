"""Several logs at once, up to a time, and filtered."""

import asyncio
import datetime
import re
import subprocess
import tempfile
import time

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instar import errors
from instar.aio import AsyncClient
from instar.messages import LogsRequest
from instard.keeper.logs import Writer
from instard.logs.log import Log
from instard.logs.merge import Merge, Strand
from instard.logs.reading import Source
from instard.notifier import AnyOf, Notifier
from tests.support.harness import PATIENCE, Node, until
from tests.support.logs import CAP
from tests.support.services import service

NAMES = ("a", "b")


def merged(state, cursor=None, **options):
    """Reads the logs a and b, with the progress passed through JSON at each step, as in a handoff."""
    request, progress, chunks = LogsRequest("a", "both", also=["b"], **options), [{}, {}], []
    parts = cursor.split(",") if cursor else [None, None]
    while True:
        strands = {}
        for place, name in enumerate(NAMES):
            own = msgspec.structs.replace(request, id=name, cursor=parts[place])
            strands[place] = Strand(Log(state, name), Source(name, True, is_service=True), own, progress[place])
        more = Merge(request, strands, ["0", "0"]).step(only_one=False)
        if more is None:
            return chunks
        chunks, progress = chunks + more, msgspec.json.decode(msgspec.json.encode(progress))


def write(state, writes):
    writers = {name: Writer(f"{state}/logs/{name}") for name in NAMES}
    for name, index, data in writes:
        writers[name].append(data, CAP, index + 1, index, 0)


def of(chunks, writer):
    return b"".join(chunk.data for chunk in chunks if chunk.writer == writer)


data = st.lists(st.sampled_from([b"x", b"\xff", b"\n", b"x\xff"]), min_size=1, max_size=5).map(b"".join)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(NAMES), st.integers(0, 1), data), max_size=14))
def test_a_filter_keeps_whole_lines_and_resumes_from_any_cursor(writes):
    with tempfile.TemporaryDirectory() as state:
        write(state, writes)
        assert [(each.writer, each.data) for each in merged(state, timestamps=True)] == [
            (f"{name}:{index}", data) for name, index, data in writes
        ]
        chunks = merged(state, contains="x\0ff")
        for name, index in {each[:2] for each in writes}:
            lines = b"".join(each[2] for each in writes if each[:2] == (name, index)).splitlines(keepends=True)
            assert of(chunks, f"{name}:{index}") == b"".join(line for line in lines if b"x\xff" in line)
        for position, chunk in enumerate(chunks):
            assert merged(state, chunk.cursor, contains="x\0ff") == chunks[position + 1 :]


@settings(max_examples=40)
@given(st.lists(data, max_size=14), st.integers(0, 3))
def test_a_tail_counts_the_lines_that_pass_the_filter(pieces, tail):
    with tempfile.TemporaryDirectory() as state:
        write(state, [("a", 0, piece) for piece in pieces])
        lines = [line for line in b"".join(pieces).splitlines(keepends=True) if b"x\xff" in line]
        assert of(merged(state, contains="x\0ff", tail=tail), "a:0") == b"".join(lines[-tail:] if tail else ())


def test_a_merge_keeps_its_order_over_many_steps_and_names_the_log_with_a_gap(tmp_path):
    write(tmp_path, [("a" if number % 7 else "b", 0, b"%d\n" % number) for number in range(3000)])
    chunks = merged(str(tmp_path))
    numbers = [int(word) for chunk in chunks for word in chunk.data.split()]
    assert numbers == sorted(numbers) and numbers[0] == 0 and numbers[-2000:] == list(range(1000, 3000))
    assert [chunk.source for chunk in chunks if chunk.gap] == ["a"]


def test_a_wait_for_any_topic_wakes_once_and_leaves_nothing():
    notifier, woken = Notifier(), []
    notifier.subscribe(AnyOf(("a", "b")), lambda: woken.append("topic"))
    notifier.subscribe(AnyOf(("c",), at=1), lambda: woken.append("time"))
    notifier.subscribe(AnyOf(("d",)), woken.clear)
    notifier.unsubscribe(AnyOf(("d",)), woken.clear)
    notifier.notify("b")
    notifier.notify_due()
    assert not notifier._waiting and not notifier._relays
    assert woken == ["topic", "time"] and notifier.seconds_until_due() > PATIENCE


@pytest.fixture(scope="module")
def talkers(daemons):
    """Each instance prints what `say` sends it."""
    node = Node()
    script = 'f=$INSTAR_SERVICE:$INSTAR_SERVICE_INDEX; mkfifo "$f"; exec cat <>"$f"'
    node.configure(service("web", script, instances=2) + service("worker", script))
    node.start()
    until(lambda: all((node.dir / name).exists() for name in ("web:0", "web:1", "worker:0")))
    yield node
    node.close()


def say(node, *writes):
    """Returns once each is in its log, with a time after the last."""
    for instance, text in writes:
        expected = node.output(instance) + text
        (node.dir / instance).write_bytes(text)
        until(lambda: node.output(instance) == expected)  # noqa: B023
    return time.time()


def iso(unix_time):
    return datetime.datetime.fromtimestamp(unix_time, datetime.UTC).isoformat()


def test_several_are_merged_cut_and_searched(talkers):
    since = time.time()
    say(talkers, ("web:0", b"one err"), ("worker:0", b"two error\n"), ("web:1", b"three\n"), ("web:0", b"or \xff\n"))
    job = talkers.finished("echo four >&2").id
    middle = say(talkers, ("worker:0", "fivé\n".encode()))
    say(talkers, ("web:1", b"six error\nseven\n"))

    def logs(*arguments):
        return talkers.cli("logs", "--since", iso(since), *arguments, text=False, stderr=subprocess.STDOUT).stdout

    assert logs("--until", iso(middle), "web", "worker", job, "web:0").splitlines() == [
        b"worker:0 | two error",
        b"web:1    | three",
        b"web:0    | one error \xff",
        f"{job:<8} | four".encode(),
        "worker:0 | fivé".encode(),
    ]
    assert logs("-f", "-n", "1", "--until", iso(middle), "worker") == "fivé\n".encode()
    assert logs("--grep", "(?i)ERROR .$", "web") == b"one error \xff\n"
    stamped = logs("-t", "-n", "1", "-g", "error", "web", "worker")
    assert re.sub(rb"\d{4}-\S+", b"@", stamped) == b"worker:0 | @ two error\nweb:1    | @ six error\n"

    async def search():
        async with AsyncClient(dir=talkers.dir) as client:
            chunks = client.logs("web", also=["worker"], since_at=since, until_at=middle, grep="^(t|fiv.$)", tail=1)
            return [(chunk.source, chunk.writer, chunk.data) async for chunk in chunks]

    assert asyncio.run(search()) == [("web", "web:1", b"three\n"), ("worker", "worker:0", "fivé\n".encode())]
    assert talkers.output("web", since_at=since, contains=b"error \xff") == b"one error \xff\n"
    first = talkers.client.call("Logs", id="web", also=["worker"], sinceAt=since, contains="error")
    rest = talkers.output("web", also=["worker"], contains="error", cursor=first["cursor"], since_at=since)
    assert (first["writer"], rest) == ("worker:0", b"one error \xff\nsix error\n")


def test_a_search_finds_a_last_line_that_has_no_newline(talkers):
    job = talkers.finished("printf 'a1\\nb\\na2'").id
    assert talkers.output(job, grep="a", tail=5, follow=True) == talkers.output(job, contains="a") == b"a1\na2"


def test_a_follow_of_jobs_ends_with_the_last_and_outlives_a_prune(talkers):
    first, (second, release) = talkers.finished("echo one").id, talkers.gated("echo two")
    chunks = talkers.client.logs(first, also=[second.id], follow=True)
    assert next(chunks).data == b"one\n"
    talkers.client.prune(ids=[first])
    release()
    assert [(chunk.writer, chunk.data) for chunk in chunks] == [(second.id, b"two\n")]


def test_a_quiet_follow_ends_when_its_time_has_passed(talkers):
    until_at = time.time() + 0.2
    assert talkers.output("web", follow=True, tail=0, until_at=until_at) == b"" and time.time() >= until_at


def test_bad_requests_are_refused(talkers):
    assert "no regular expression" in talkers.cli("logs", "--grep", "(", "web", status=2).stderr
    assert "before --since" in talkers.cli("logs", "--since", "1m", "--until", "1h", "web", status=2).stderr
    with pytest.raises(errors.NoSuchJob, match="absent"):
        talkers.output("web", also=["absent"])
    for options in ({"cursor": "0"}, {"cursor": "0,x"}, {"contains": "a\nb"}, {"attached": True}):
        with pytest.raises(errors.InvalidRequest):
            talkers.output("web", also=["worker"], **options)


@pytest.mark.parametrize("also", [[], ["worker"]])
def test_a_follow_with_an_empty_tail_gets_a_cursor_to_resume_from(talkers, also):
    with talkers.raw() as raw:
        raw.send("Logs", {"id": "web", "also": also, "tail": 0, "follow": True}, more=True)
        cursor = raw.receive()["parameters"]["cursor"]
    say(talkers, ("web:0", b"meanwhile\n"))
    assert talkers.output("web", also=also, tail=0, cursor=cursor) == b"meanwhile\n"


def test_a_follow_survives_a_reconfigure_a_rollback_and_a_killed_daemon(talkers):
    say(talkers, ("web:0", b"hit old\nhit 0\n"))
    chunks = talkers.client.logs("web", also=["worker"], follow=True, tail=1, contains="hit")
    with talkers.popen("logs", "-f", "-n", "1", "-g", "h.t", "--until", "2999-01-01", "web", "worker") as follower:
        try:
            assert (follower.stdout.readline(), next(chunks).data) == ("web:0    | hit 0\n", b"hit 0\n")
            for strike in (talkers.client.reconfigure, talkers.roll_back, talkers.kill_daemon):
                say(talkers, ("web:1", b"miss\nsplit h"), ("web:0", b"hit 1\n"))
                assert (follower.stdout.readline(), next(chunks).data) == ("web:0    | hit 1\n", b"hit 1\n")
                strike()
                say(talkers, ("worker:0", b"hit 2\n"), ("web:1", b"it\n"))
                assert (follower.stdout.readline(), next(chunks).data) == ("worker:0 | hit 2\n", b"hit 2\n")
                assert (follower.stdout.readline(), next(chunks).data) == ("web:1    | split hit\n", b"split hit\n")
        finally:
            follower.kill()
            chunks.close()
