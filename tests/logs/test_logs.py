"""Capped logs: their format, their cursors, and reading them."""

import os
import re
import shutil
import socket
import struct
import subprocess
import tempfile
import time

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from instard.keeper.logs import Writer
from instard.logs.log import Entry, Log
from instard.services import forwarder
from tests.support.harness import until
from tests.support.logs import CAP, read


def disk_use(folder):
    sizes = []
    for name in os.listdir(folder):
        try:
            sizes.append(os.stat(folder / name).st_size)
        except FileNotFoundError:
            return disk_use(folder)
    return sum(sizes)


pieces = st.tuples(st.text("ab\n", min_size=1, max_size=8), st.sampled_from([1, 1, 900]), st.integers(0, 1))


@given(st.lists(pieces, max_size=60), st.integers(0, 30), st.binary(max_size=40))
def test_a_log_is_the_end_of_what_was_written(writes, tail, torn):
    with tempfile.TemporaryDirectory() as state:
        writer, written = Writer(f"{state}/logs/1"), b""
        for text, times, stream in writes:
            writer.append(text.encode() * times, CAP, 0, 0, stream)
            written += text.encode() * times * (stream == 0)
        chunks = read(state)
        kept = b"".join(chunk.data for chunk in chunks)
        assert written.endswith(kept) and any(chunk.gap for chunk in chunks) == (writer.end > CAP)
        assert kept == written or writer.end > CAP
        for position, chunk in enumerate(chunks):
            rest = b"".join(each.data for each in read(state, cursor=chunk.cursor))
            assert rest == b"".join(each.data for each in chunks[position + 1 :])
        if writes:  # A keeper is killed in mid-write, and the next one goes on.
            with open(f"{state}/logs/1/{max(map(int, os.listdir(f'{state}/logs/1')))}", "ab") as file:
                file.write(b"\xff" + torn)
        last_lines = b"".join(kept.splitlines(keepends=True)[-tail:] if tail else ())
        assert b"".join(chunk.data for chunk in read(state, tail=tail)) == last_lines
        Writer(f"{state}/logs/1").append(b"after", CAP, 0, 0, 0)
        assert read(state)[-1].data.endswith(b"after")


def test_a_flood_stays_within_its_cap_and_is_followed_across_a_reconfigure(idle):
    idle.configure('[services.flood]\ncommand = ["nice", "seq", "1000000000000"]\nlog_size = "1M"\nsettle = "0"')
    node, folder = idle.start(), idle.dir / "state/logs/flood"
    until(lambda: Log(node.dir / "state", "flood").oldest)
    reconfigure, last, gaps, end = node.popen("reconfigure"), None, 0, None
    with node.raw() as raw:
        raw.send("Logs", {"id": "flood", "follow": True}, more=True)
        while True:
            chunk = raw.receive()["parameters"]
            numbers = [int(line) for line in msgspec.convert(chunk["data"], bytes).split(b"\n")[1:-1]]
            gaps, last = gaps + chunk["gap"], None if chunk["gap"] else last
            if numbers:  # Whatever is missing is announced.
                assert numbers == list(range(numbers[0], numbers[-1] + 1)) and last in (None, numbers[0] - 2)
            last = numbers[-1] if numbers else None
            end = end or (reconfigure.poll() is not None and Log(node.dir / "state", "flood").end())
            if end and int(chunk["cursor"]) > end:
                break
    assert reconfigure.returncode == 0 and gaps
    assert "older output of flood is gone" in node.cli("logs", "flood").stderr
    node.cli("shutdown")
    end = Log(node.dir / "state", "flood").end()
    until(lambda: disk_use(folder) > 1 << 20 or Log(node.dir / "state", "flood").oldest > end + (8 << 20))
    assert disk_use(folder) <= 1 << 20


def test_an_attached_job_waits_for_its_reader_instead_of_losing_output(idle):
    idle.configure('[jobs]\nlog_size = "4M"')
    run = idle.start().popen("run", "seq", "3000000", text=False)
    first = run.stdout.read(1)
    idle.client.reconfigure()
    assert first + run.stdout.read() == subprocess.check_output(["seq", "3000000"]) and run.wait() == 0
    assert disk_use(idle.dir / "state/logs/1") <= 4 << 20


def test_tail_since_and_timestamps(shared):
    job, release = shared.gated("printf 'three\\nfour'; echo warning >&2", before="echo one; echo two;")
    until(lambda: shared.output(job.id) == b"one\ntwo\n")
    between = time.time()
    release()
    shared.client.wait(job.id)
    assert shared.cli("logs", "--tail", "3", job.id).stdout == "two\nthree\nfour"
    assert shared.output(job.id, since_at=between) == b"three\nfour"
    assert shared.cli("logs", "--since", "1h", job.id).stdout.startswith("one")
    assert shared.cli("logs", "--since", "2999-01-01", job.id).stdout == ""
    stamped = shared.cli("logs", "--timestamps", job.id).stdout
    assert re.sub(r"(?m)^\d{4}-\d\d-\d\dT[\d:.]{12}[+-]\d{4} ", "@", stamped) == "@one\n@two\n@three\n@four"


def test_a_services_log_can_be_read_by_instance_and_by_job(idle):
    script = "echo $INSTAR_SERVICE_INDEX:$INSTAR_JOB_ID; exec sleep 600"
    idle.configure(f'[services.a]\ncommand = ["sh", "-c", "{script}"]\ninstances = 2\nsettle = "0"')
    node = idle.start()
    until(lambda: len(node.output("a").split()) == 2)
    node.cli("restart", "a")
    until(lambda: len(node.output("a").split()) == 4)
    assert node.output("a:1") == b"1:2\n1:4\n" and node.output("2") == b"1:2\n"


def test_a_line_for_the_journal_cannot_add_fields(tmp_path, monkeypatch):
    monkeypatch.setattr(forwarder, "JOURNAL", str(tmp_path / "journal"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(forwarder.JOURNAL)
        assert forwarder._to_journal(journal, "web", Entry(0, 0, 0, 7, 0, 0, b"a\0b\nPRIORITY=0\n"), 0) == 4
        assert journal.recv(999).endswith(b"MESSAGE\n" + struct.pack("<Q", 3) + b"a\0b\n")


def test_a_follower_gets_past_a_log_that_was_deleted(shared):
    job, release = shared.gated("echo after", before="echo before;")
    until(lambda: shared.output(job.id))
    shutil.rmtree(shared.dir / "state/logs" / job.id)
    chunks = shared.client.logs(job.id, follow=True)
    assert next(chunks).gap
    release()
    assert [chunk.data for chunk in chunks] == [b"after\n"]
