"""A slot runs once: the real worker and store in virtual time, through daylight saving and a clock that is set."""

import contextlib
import random
from datetime import UTC, datetime

import pytest

from instard.config.schedules import Schedule
from instard.schedules.cron import Cron, zone_named
from instard.schedules.loop import Schedules
from instard.schedules.plan import Planned
from tests.support.simulation import Simulation

HOUR = 3600


class Clockwork:
    """`ran` has the time of each job, in UTC."""

    def __init__(self, node, start, cron, timezone="UTC", **settings):
        self.node, self.machine, self.ran = node, node.machine, []
        self.machine.epoch = datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp() - self.machine.mono
        self.timezone, self.settings = timezone, settings
        self.load(cron)

    def load(self, cron=None, *, applied=True, was_down=False, were_configured=("s",)):
        self.cron, now = cron or self.cron, self.machine.now().wall
        self.node.restart()
        settings = Schedule(self.cron, ["true"], **self.settings)
        planned = Planned("s", settings, Cron(self.cron, zone_named(self.timezone), now), self.timezone, now)
        self.worker = Schedules({"s": planned}, self.node.store, self.node.jobs, self.node.queue, self.node.settings)
        self.worker.resume(None)
        with self.node.store.transaction():
            if applied:
                self.worker.apply(was_down=was_down, were_configured=were_configured)

    def work(self):
        while self.worker.alarm.at <= self.machine.mono:
            with self.node.store.transaction():
                self.worker.work()
            self.node.settle()
            for child in self.machine.running():
                self.ran.append(datetime.fromtimestamp(self.machine.now().wall, UTC).strftime("%d %H:%M"))
                self.machine.end(child, 0)
            self.node.settle()

    def live(self, seconds, step=30):
        for _ in range(int(seconds / step)):
            self.work()
            self.machine.mono += step
        return self.ran


@pytest.fixture
def clockwork():
    with contextlib.closing(Simulation()) as node:
        yield lambda *arguments, **options: Clockwork(node, *arguments, **options)


@pytest.mark.parametrize(
    ("start", "cron", "timezone", "expected"),
    [
        ("2027-03-27T22:00", "30 2 * * *", "Europe/Paris", ["28 01:00"]),
        ("2027-03-27T22:00", "0 2,3 * * *", "Europe/Paris", ["28 01:00"]),
        (
            "2027-03-27T22:00",
            "30 * * * *",
            "Europe/Paris",
            ["27 22:30", "27 23:30", "28 00:30", "28 01:30", "28 02:30"],
        ),
        ("2027-10-30T22:00", "30 2 * * *", "Europe/Paris", ["31 00:30"]),
        (
            "2027-10-30T22:00",
            "30 * * * *",
            "Europe/Paris",
            ["30 22:30", "30 23:30", "31 00:30", "31 01:30", "31 02:30"],
        ),
        ("2027-03-27T22:00", "0 30 2 * * *", "Europe/Paris", ["28 01:00"]),
        ("2027-10-30T22:00", "0 30 2 * * *", "Europe/Paris", ["31 00:30"]),
        ("2027-09-05T02:00", "@daily", "America/Santiago", ["05 04:00"]),
        ("2027-04-03T13:00", "45 1 * * *", "Australia/Lord_Howe", ["03 14:45"]),
    ],
)
def test_daylight_saving_with_a_new_daemon_every_twenty_minutes(clockwork, start, cron, timezone, expected):
    clock = clockwork(start, cron, timezone)
    for _ in range(15):
        clock.live(1200, 60)
        clock.load()
    assert clock.ran == expected


def test_a_clock_that_is_set_back_repeats_nothing_and_one_set_forward_skips_to_one_job(clockwork):
    clock = clockwork("2027-01-01T00:30", "0 * * * *", catch_up=False)
    clock.live(2 * HOUR)
    clock.machine.epoch -= 2 * HOUR
    assert clock.live(3 * HOUR) == ["01 01:00", "01 02:00", "01 03:00"]
    clock.machine.epoch += 20 * 24 * HOUR
    assert clock.live(60)[3:] == ["21 03:30"]
    clock.machine.epoch -= 20 * 24 * HOUR + 2 * HOUR
    assert clock.live(3 * HOUR)[4:] == ["01 04:00"]


@pytest.mark.parametrize(("catch_up", "expected"), [(True, ["04 00:30", "04 01:00"]), (False, ["04 01:00"])])
def test_a_node_that_was_down_catches_up_once_if_asked(clockwork, catch_up, expected):
    clock = clockwork("2027-01-01T00:30", "0 * * * *", catch_up=catch_up)
    clock.machine.mono += 72 * HOUR
    clock.load(was_down=True)
    assert clock.live(HOUR) == expected


@pytest.mark.parametrize("catch_up", [True, False])
def test_so_does_one_that_was_down_for_seconds(clockwork, catch_up):
    clock = clockwork("2027-01-01T00:00", "*/5 * * * * *", catch_up=catch_up)
    clock.machine.mono += 32
    clock.load(was_down=True)
    assert len(clock.live(1, 1)) == catch_up


def test_a_job_that_can_never_start_does_not_block_its_schedule(clockwork):
    clock = clockwork("2027-01-01T00:30", "0 * * * *", cpus=999)
    assert clock.live(HOUR) == []
    clock.settings = {"cpus": 1}
    clock.load()
    assert clock.live(HOUR) == ["01 02:00"] and "needs 999 CPUs" in clock.node.record("1").job.reason


def test_a_schedule_that_comes_back_after_a_downgrade_owes_nothing(clockwork):
    clock = clockwork("2027-01-01T00:30", "0 * * * *")
    clock.machine.mono += 5 * HOUR
    clock.load(were_configured=())
    assert clock.live(HOUR) == ["01 06:00"]


def test_a_changed_schedule_waits_for_its_verdict_and_owes_nothing_for_the_past(clockwork):
    clock = clockwork("2027-01-01T00:50", "0 * * * *")
    clock.load(applied=False)
    assert clock.live(HOUR / 2) == ["01 01:00"]
    clock.load("*/5 * * * *", applied=False)
    assert clock.live(HOUR) == ["01 01:00"]
    clock.load("0 * * * *")  # The rollback.
    assert clock.live(HOUR / 2)[1:] == ["01 02:20"]
    clock.load("30,55 * * * *")
    assert clock.live(HOUR / 4)[2:] == ["01 02:55"]


@pytest.mark.parametrize("seed", range(4))
def test_no_slot_that_the_clock_shows_is_lost_or_run_twice(clockwork, seed):
    clock, chance, shown = clockwork("2027-01-02T00:01", "*/10 * * * *"), random.Random(seed), set()
    start = clock.machine.now().wall
    for _ in range(60):
        for _ in range(chance.randint(1, 15)):
            shown.add(clock.machine.now().wall)
            clock.live(60, 60)
        trouble = chance.choice(["daemon", "back", "commit"])
        if trouble == "daemon":
            clock.load()
        elif trouble == "back":
            clock.machine.epoch -= min(60 * chance.randint(2, 25), clock.machine.now().wall - start)
        else:
            with contextlib.suppress(ZeroDivisionError), clock.node.store.transaction():
                clock.node.store.on_rollback(clock.worker.alarm.ring)
                clock.worker.work()
                raise ZeroDivisionError
    slots = [datetime.fromtimestamp(each, UTC).strftime("%d %H:%M") for each in sorted(shown) if each % 600 == 0]
    assert clock.ran == slots != []


def test_a_frequent_schedule_keeps_only_its_last_jobs(clockwork):
    clock = clockwork("2027-01-01T00:00", "* * * * *")
    assert len(clock.live(2 * HOUR)) == 119 and len(clock.node.records()) == 100
