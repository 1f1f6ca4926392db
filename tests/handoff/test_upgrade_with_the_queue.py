"""Going back to a release that knows no retries, holds, preemption or schedules."""

import contextlib

import pytest

from tests.support.harness import PATIENCE, until
from tests.support.upgrades import FAILS_WHEN_TOLD, GPU, NEW, once, point

pytestmark = pytest.mark.long

TICK = '[schedules.tick]\ncron = "* * * * * *"\ncommand = ["true"]\n'


@once
def test_a_rollback_from_probation_gets_no_work_that_the_earlier_release_would_run_wrongly(
    make_node, tmp_path, old, new
):
    point(current := tmp_path / "current", old)
    node = make_node(bin=current / "bin")
    node.configure(GPU.replace('"/dev/full"', '"/dev/full", "/dev/zero"'))
    client, config = node.start().client, (node.dir / "instar.toml").read_text()
    holder, release = node.gated("true", gpus=1, time_seconds=3600)
    big = node.sh("echo big", gpus=2)
    short = node.sh("echo short; until test -e go; do sleep 0.02; done", gpus=1, time_seconds=600)
    point(current, new)
    node.write("instar.toml", config + TICK + node.plugin("doomed", FAILS_WHEN_TOLD))
    reconfigure = node.popen("reconfigure", "--probation", "10m")
    until(lambda: node.status().version == NEW)
    node.in_run(short, 1)
    options = ({"retries": 1}, {"preemptible": True}, {"hold": True}, {"beginSeconds": 60}, {"each": ["1"]})
    options += ({"runEnv": {"A": "%{id}"}}, {"output": "a/b", "makeFolders": True}, {"array": "1", "numbered": True})
    calls = [("Submit", {"command": ["true"], **each}) for each in options]
    calls += [("Hold", {"id": big}), ("Requeue", {"id": holder.id}), ("StartSchedule", {"name": "tick"})]
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(node.raw()) for _ in calls]
        for connection, call in zip(connections, calls, strict=True):
            connection.send(*call)
        assert node.finished("sleep 1.5").state == "succeeded"  # A slot passes.
        node.write("fail", "")
        assert reconfigure.wait(PATIENCE) == 1
        refusals = [each.receive()["error"].rpartition(".")[2] for each in connections]
    assert refusals == ["InvalidParameter"] * len(options) + ["MethodNotFound"] * 3
    assert [job.id for job in client.list_jobs().jobs] == [holder.id, big, short] and node.status().version != NEW
    node.write("go", "")
    release()
    assert [node.output(id, follow=True) for id in (short, big)] == [b"short\n", b"big\n"]
    assert "tick" not in [job.name for job in client.list_jobs(all=True).jobs]


@once
def test_jobs_that_run_again_or_wait_bar_going_back_until_they_are_done(make_node, tmp_path, old, new):
    point(current := tmp_path / "current", new)
    node = make_node(bin=current / "bin")
    node.configure(GPU + TICK)
    client = node.start().client
    until(lambda: client.list_schedules()[0].last_state == "succeeded")
    node.configure(GPU)
    client.reconfigure()

    def assert_barred():
        point(current, old)
        assert "much newer instar" in node.cli("reconfigure", status=1).stderr and node.status().version == NEW

    retried, release = node.gated("test $INSTAR_RUN = 2", before="echo $INSTAR_RUN;", retries=1)
    assert_barred()
    release()
    node.in_run(retried.id, 2)
    assert_barred()
    release()
    assert client.wait(retried.id).state == "succeeded"
    victim, release = node.gated("true", gpus=1, preemptible=True)
    urgent, finish = node.gated("true", gpus=1, priority=1)
    assert_barred()
    finish()
    node.in_run(victim.id, 2)
    release()
    assert (client.wait(urgent.id).state, client.wait(victim.id).state) == ("succeeded", "succeeded")
    for options in ({"begin_seconds": 600}, {"sweep": {"a": [1]}, "hold": True}, {"script": b"sleep 600"}):
        waiting = client.submit(["x"], **options)
        assert_barred()
        client.cancel(waiting)
        client.wait(waiting)
    failed = node.finished("echo $KEPT; false", env={"KEPT": "yes"})
    held = node.sh("until test -e go; do sleep 0.02; done; echo once", hold=True, gpus=1)
    assert_barred()
    client.unhold(held)
    node.in_run(held, 1)
    queued = [node.sh("echo queued", gpus=1, time_seconds=60) for _ in range(2)]
    patterned = node.sh("echo $INSTAR_JOB_ID", gpus=1, output="out-%j")

    client.reconfigure()
    assert node.status().version != NEW and node.output(retried.id) == b"1\n2\n"
    assert all(client.get_job(id).state == "succeeded" for id in (retried.id, victim.id))
    client.cancel(queued[0])
    queued.append(node.sh("echo queued", gpus=1, time_seconds=60))
    client.update(patterned, priority=-1)
    early = node.finished("echo kept", output="out-%j")
    assert "sleep" in node.cli("ps", "--all").stdout
    point(current, new)
    client.reconfigure()
    assert [client.get_job(id).position for id in queued] == [None, 1, 2]
    node.write("go", "")
    assert [node.output(id, follow=True) for id in (held, *queued)] == [b"once\n", b"", b"queued\n", b"queued\n"]
    assert [run.state for run in client.list_runs(retried.id)] == ["failed", "succeeded"]
    assert node.output(client.rerun(failed.id), follow=True) == b"yes\n"
    assert "give --output" in node.cli("rerun", early.id, status=1).stderr
    again = client.wait(client.rerun(client.wait(patterned).id)).id
    outputs = [(node.dir / f"out-{id}").read_text().strip() for id in (early.id, patterned, again)]
    assert outputs == ["kept", patterned, again]
    node.assert_healthy()
