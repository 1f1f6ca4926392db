"""Schedules on a real daemon, with slots a second apart."""

import contextlib
import json
import sqlite3
import time

import pytest

from tests.support.harness import until


def schedule(name="tick", cron="* * * * * *", script="echo $INSTAR_SCHEDULE", extra=""):
    return f'[schedules.{name}]\ncron = "{cron}"\ncommand = ["sh", "-c", "{script}"]\n{extra}\n'


def jobs_of(node, name="tick"):
    return list(node.client.iter_jobs(name=name, all=True))


def timetable(node, name="tick"):
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        return json.loads(store.execute("SELECT body FROM schedules WHERE name = ?", (name,)).fetchone()[0])


@pytest.mark.parametrize("extra", ["overlap = true", "overlap = true\nretries = 1"])
@pytest.mark.long
def test_every_slot_runs_once_through_reconfigures_rollbacks_and_crashes(idle, extra):
    idle.configure(schedule(extra=extra), probation="1s")
    node = idle.start()
    until(lambda: jobs_of(node))
    node.shake()
    count = len(jobs_of(node))
    until(lambda: len(jobs_of(node)) > count)
    node.cli("shutdown")
    table = timetable(node)
    ((first, last),) = table["done"]
    assert len(set(table["jobs"])) == len(table["jobs"]) == last - first + 1


def test_a_schedule_that_is_rolled_back_never_runs(node):
    node.configure(schedule() + '[services.bad]\ncommand = ["sh", "-c", "sleep 1.5; false"]\nready = "exit"')
    node.cli("reconfigure", status=1)
    assert jobs_of(node) == [] and node.client.list_schedules() == []


def test_a_schedule_is_listed_started_and_read_by_its_name(idle):
    idle.write("vars", "\ufeffFROM_FILE=f\r\n")
    extra = 'timezone = "Asia/Tokyo"\nenv = { SECRET = "hunter2" }\nenv_files = ["vars"]\n'
    extra += 'cwd = "."\nretries = 1\ntime = "1h"'
    script = "echo $INSTAR_SCHEDULE $SECRET $FROM_FILE; until test -e go; do sleep 0.02; done; exit 3"
    node = idle.start()
    node.configure(schedule("backup", "0 3 1 1 *", script, extra))
    assert "hunter2" not in node.cli("reconfigure").stdout
    assert "has not run yet" in node.cli("logs", "backup", status=1).stderr
    (listed,) = node.client.list_schedules()
    assert (time.gmtime(listed.next_at)[1:4], listed.last_id) == ((12, 31, 18), None)
    id = node.cli("start", "backup").stdout.strip()
    assert "set overlap = true" in node.cli("start", "backup", status=1).stderr
    node.write("go", "")
    node.cli("wait", "backup", status=3)
    assert node.cli("logs", "backup").stdout == "backup hunter2 f\n" * 2
    assert node.cli("schedules").stdout.split()[-3:] == [id, "failed", "0"]
    assert (node.client.get_job("backup").time_seconds, node.client.get_job(id).schedule) == (3600, "backup")
    assert "instar start backup" in node.cli("rerun", id, status=1).stderr
    assert node.client.start_schedule("backup", key="k") == node.client.start_schedule("backup", key="k")
    node.configure()
    node.client.reconfigure()
    assert "no service backup" in node.cli("start", "backup", status=1).stderr


@pytest.mark.long
def test_without_overlap_slots_are_skipped_while_the_last_job_runs(idle):
    idle.configure(schedule(script="exec sleep 600"))
    node = idle.start()
    until(lambda: node.client.list_schedules()[0].skipped >= 2)
    assert len(jobs_of(node)) == 1 and node.metric("instar_schedule_slots_total", result="skipped") >= 2
    node.cli("cancel", "tick")
    until(lambda: len(jobs_of(node)) == 2)


def test_the_slots_of_a_long_stop_give_one_job_or_none(idle):
    cron = f"0 {(time.gmtime().tm_hour + 12) % 24} * * *"
    zone = 'timezone = "UTC"\n'
    idle.configure(schedule("eager", cron, extra=zone) + schedule("idle", cron, extra=f"{zone}catch_up = false"))
    node = idle.start()
    node.cli("shutdown")
    until(lambda: not node.processes())
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store, store:
        for name in ("eager", "idle"):
            table = timetable(node, name)
            table["through"] -= 5 * 86400
            store.execute("UPDATE schedules SET body = ? WHERE name = ?", (json.dumps(table).encode(), name))
    node.start()
    until(lambda: jobs_of(node, "eager"))
    node.kill_daemon()
    assert all(each.next_at > time.time() for each in node.client.list_schedules())
    assert (len(jobs_of(node, "eager")), jobs_of(node, "idle")) == (1, [])


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (schedule(cron="61 * * * *"), "line 2: schedules.tick.cron: bad minute"),
        (schedule(cron="30 3 * * 0 root"), "with no user or command"),
        (schedule(cron="* * *"), "wrong number of fields"),
        (schedule(cron="0 0 31 2 *"), "bad day-of-month"),
        (schedule(cron="@reboot"), 'ready = "exit"'),
        (schedule(extra='timezone = "Paris"'), "line 4: schedules.tick.timezone: there is no time zone 'Paris'"),
        (schedule(extra='timezone = "../../etc/passwd"'), "there is no time zone"),
        (schedule(extra='user = "no-such-user"'), "there is no user"),
        (schedule(extra='swap = "1G"'), "comes on top of a memory limit"),
        (schedule(extra='time = "2h"') + '[jobs.maxima]\ntime = "1h"', "more than jobs.maxima.time"),
        (schedule(extra="gpus = 99"), "schedule tick: it needs 99 GPUs"),
        (schedule(extra='cwd = "/no/such"'), "is not a directory"),
        (schedule() + '[services.tick]\ncommand = ["true"]', "a service has that name"),
        ('[queue]\nshares = { "no.such" = 2 }', "line 2: queue.shares: there is no user 'no.such'"),
        ("[queue]\nshares = { root = 0 }", "must be a number from 0.001"),
    ],
)
@pytest.mark.long
def test_a_bad_one_is_refused_at_load(shared, config, problem):
    shared.configure(config)
    assert problem in shared.cli("reconfigure", status=1).stderr
    checked = shared.instard("--check")
    assert checked.returncode == 1 and problem in checked.stdout + checked.stderr
    shared.configure()


def test_a_program_that_is_missing_is_reported_before_and_after(idle):
    idle.configure('[schedules.tar]\ncron = "@yearly"\ncommand = ["tar -czf a b"]')
    node = idle.start()
    assert any("a string of its own" in each.message for each in node.client.doctor())
    node.client.wait(node.client.start_schedule("tar"))
    until(lambda: "of schedule tar failed: cannot run" in node.log())
