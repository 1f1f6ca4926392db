"""What a user can grow has a cap, and pruning gives the room back."""

import contextlib
import os
import sqlite3

import pytest

from instar.errors import CallError
from tests.support.greed import ACCESS, USER
from tests.support.harness import until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to call as another user")
FEW_KEYS = "from instard.store import keys\ndef setup(context):\n keys.KEPT_FOR_EACH_USER = 20"
HASTY = "from instard.jobs import retention\ndef setup(context):\n retention._SPARED_SECONDS = 0.05"


def refusal(user, **parameters):
    user.send("Submit", {"command": ["true"], **parameters})
    reply = user.receive()
    assert reply["error"] == "io.instar.LimitExceeded"
    return reply["parameters"]["message"]


def finished(user, *command, **parameters):
    return user.call("Wait", id=user.call("Submit", command=command, **parameters)["id"])["job"]["id"]


def log_bytes(node):
    return sum(path.stat().st_size for path in node.dir.glob("state/logs/*/*"))


@pytest.mark.parametrize("key", ["max_size_per_user", "max_size"])
def test_a_full_share_of_the_store_refuses_users_until_there_is_room(idle, key):
    idle.configure(f'{ACCESS}[store]\n{key} = "1M"')
    node, env = idle.start(), {"LARGE": "x" * 400_000}
    node.client.drain()
    with node.raw(USER) as user:
        first, _ = (user.call("Submit", command=["true"], env=env)["id"] for _ in range(2))
        node.client.reconfigure()
        node.roll_back()
        assert f"store.{key}, 1M" in refusal(user, env=env) and f"store.{key}" in refusal(user, array="1-1000")
    node.kill_daemon()
    with node.raw(USER) as user:
        assert refusal(user, env=env) and node.status().jobs["queued"] == 2
        node.client.cancel(node.sh("true", env=env))
        user.call("Cancel", id=first)
        assert user.call("Submit", command=["true"], env=env)


def test_the_caps_on_jobs_in_all_and_on_steps_bind_users_alone(idle):
    idle.configure(f"{ACCESS}[queue]\nmax_unfinished = 5\nmax_steps_per_job = 1")
    node = idle.start()
    with node.raw(USER) as user:
        job = user.call("Submit", command=["sleep", "600"])["id"]
        user.call("Submit", command=["sleep", "600"], inJob=job)
        assert "queue.max_steps_per_job" in refusal(user, inJob=job)
        node.sh("exec sleep 600", array="1-10%1")
        assert refusal(user).endswith("queue.max_unfinished")


def test_a_users_oldest_finished_jobs_make_room_and_nobody_elses(idle):
    idle.configure(f'{ACCESS}[store]\nmax_size_per_user = "500K"\n' + idle.plugin("hasty", HASTY))
    node = idle.start()
    roots = node.client.wait(node.client.submit(["true", *["x" * 100_000] * 2]))
    with node.raw(USER) as user:
        ids = [finished(user, "true", "x" * 100_000) for _ in range(4)]
    until(lambda: [job.id for job in node.client.list_jobs(all=True).jobs] == [roots.id, *ids[2:]])


def test_a_users_logs_stay_within_their_cap_and_each_loss_is_told(idle):
    idle.configure(f'{ACCESS}[store]\nmax_logs_per_user = "4M"\n' + idle.plugin("hasty", HASTY))
    node = idle.start()
    with node.raw(USER) as user:
        script = "head -c 9000000 /dev/zero; echo done; exec sleep 600"
        hogs = [user.call("Submit", command=["sh", "-c", script])["id"] for _ in range(3)]
        until(lambda: all(node.output(hog).endswith(b"done\n") for hog in hogs))
        assert 1 << 16 < log_bytes(node) < 2.3 * 2**20 and next(node.client.logs(hogs[0])).gap
        for hog in hogs:
            node.client.wait(node.client.cancel(hog).id)
        ids = [finished(user, "head", "-c", "900000", "/dev/zero") for _ in range(4)]
    until(lambda: sorted(os.listdir(node.dir / "state/logs")) == ids[2:])
    assert "deleted" in next(node.client.logs(ids[0])).reason and node.client.get_job(ids[0]).state == "succeeded"
    assert len(node.output(node.finished("head -c 9000000 /dev/zero").id)) == 9_000_000


def test_the_logs_of_jobs_between_runs_count_too(idle):
    idle.configure(f'{ACCESS}[store]\nmax_logs_per_user = "4M"\n' + idle.plugin("hasty", HASTY))
    node = idle.start()
    script = "test $INSTAR_RUN = 2 || { head -c 900000 /dev/zero; echo; exec sleep 600; }; echo second"
    with node.raw(USER) as user:
        ids = []
        for _ in range(4):
            ids.append(user.call("Submit", command=["sh", "-c", script])["id"])
            until(lambda: node.output(ids[-1]).endswith(b"\n"))
            user.call("Requeue", id=ids[-1], hold=True)
            until(lambda: node.client.get_job(ids[-1]).state == "queued")
    until(lambda: log_bytes(node) < 2 * 2**20)
    node.client.unhold(ids[0])
    assert node.output(ids[0], follow=True) == node.output(ids[0], run=2) == b"second\n"
    assert next(node.client.logs(ids[0])).reason == "its log is capped"


def test_prune_takes_what_is_finished_and_the_callers_to_take(idle):
    idle.configure(ACCESS)
    node = idle.start()
    roots, running = node.finished("echo a", array="1-2"), node.running()
    with node.raw(USER) as user:
        own = [finished(user, "echo", "x" * 5000) for _ in range(2)]
        user.send("Prune", {"ids": [roots.id]})
        assert user.receive()["error"] == "io.instar.PermissionDenied"
        assert user.call("Prune", olderThanSeconds=3600)["jobs"] == 0 and user.call("Prune", ids=own[:1])["jobs"] == 1
        assert user.call("Prune", olderThanSeconds=0)["jobs"] == 1
    for ids, words in (([roots.id, running.id], "cancel it first"), ([f"{roots.id}_1"], "goes with"), ([], "name the")):
        with pytest.raises(CallError, match=words):
            node.client.prune(ids=ids)
    assert node.cli("prune", roots.id).stdout == "pruned: 1\n" and not os.listdir(node.dir / "state/logs")
    assert {state: count for state, count in node.status().jobs.items() if count} == {"running": 1}
    event = next(each for each in node.client.events(cursor=0) if each.job and each.job.id == own[0])
    assert event.job.command == ["echo", "x" * 5000]


def test_the_usage_records_and_the_retry_keys_of_signals_have_an_end(idle):
    idle.configure("[retention]\nusage_records = 2\n" + idle.plugin("few", FEW_KEYS))
    node = idle.start()
    node.finished("true", array="1-5")
    node.client.reconfigure()
    until(lambda: node.client.get_usage()[0].jobs == 2)
    job = node.running()
    with node.raw() as raw:
        for number in range(30):
            raw.call("Signal", id=job.id, signal=28, key=str(number))
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        assert store.execute("SELECT count(*) FROM retry_keys WHERE method = 'Signal'").fetchone() == (20,)
