"""What must stay in sight on a small screen, drawn without a terminal or a daemon."""

import time
from types import SimpleNamespace

from instar import messages as m
from instartop._mirror import Mirror
from instartop._view import View


def mirror_of(generation=7):
    room = SimpleNamespace(cpus=4, memory_bytes=1 << 30, gpus=0)
    status = {"total": room, "free": room, "drained": None, "problems": [], "jobs": {}, "version": "0.1.0"}
    return Mirror(SimpleNamespace(generation=generation, **status))


def screen(mirror, width=80):
    view = View(mirror, "node")
    view.fill(0)
    return ["".join(piece.text for piece in line).rstrip() for line in view.draw(width, 24, 0, None)]


def job(id, **fields):
    return m.Job(id, "name", "user", 0, "running", ["true"], {}, 0, m.Limits(), m.Usage(), started_at=0, **fields)


def attempt(trigger, verdict, generation, message=None):
    return m.Attempt(generation, time.time(), "-", trigger, verdict, generation, [], message=message)


def test_services_in_trouble_come_first_and_take_the_rows_that_jobs_leave():
    mirror = mirror_of()
    states = ["running"] * 5 + ["backoff", "failed"]
    mirror.services = [m.Service(f"s{place}", state, 1, 0, [], []) for place, state in enumerate(states)]

    def names():
        return [line.split()[0] for line in screen(mirror) if line.startswith(" s")]

    assert names() == ["s6", "s5", "s0", "s1", "s2", "s3", "s4"]
    mirror.take_listing([(job(str(id)), 0) for id in range(30)], 1)
    assert names() == ["s6", "s5", "s0", "s1"] and "Services: 2 of 7 in trouble" in screen(mirror)[4]


def test_an_array_shows_its_failures_first():
    mirror, counts = mirror_of(), {"queued": 4, "running": 2, "succeeded": 1, "failed": 1}
    mirror.take_listing([(job("1", array=m.ArraySummary("0-7", 2, 8, counts)), 0)], 1)
    assert "  1 failed, 2/8" in screen(mirror)[6]


def test_the_last_reconfigure_is_not_taken_for_a_later_start_and_a_cut_cause_says_where_the_rest_is():
    mirror = mirror_of()
    mirror.attempts = [attempt("rpc", "applied", 5), attempt("restart", "applied", 6), attempt("start", "applied", 7)]
    assert "generation 7; daemon started " in screen(mirror)[3] and "; generation 5 applied " in screen(mirror)[3]
    mirror.attempts.append(attempt("rpc", "rolled_back", 7, "why " * 30))
    assert screen(mirror)[4].startswith("Cause  why why") and screen(mirror)[4].endswith("… see `instar history`")


def test_the_first_line_keeps_its_parts_apart():
    mirror = mirror_of()
    mirror.load = SimpleNamespace(host="gpu01", cpus=4, used_memory_bytes=1, memory_bytes=2, gpus=[])
    mirror.host_meter.rate = 1
    assert screen(mirror, 40)[0] == "gpu01    whole host: CPU 25%, memory 50%"
