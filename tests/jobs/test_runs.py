"""Jobs that run more than once, on the real keeper: retries, requeue and rerun."""

import contextlib
import json
import os
import signal
import sqlite3

import pytest

from instar.errors import CallError, InvalidRequest, WrongState
from tests.support.harness import PATIENCE, alive, hook, until


def rows(node, sql):
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        return store.execute(sql).fetchall()


def run_again(node, job):
    until(lambda: node.output(job.id).count(b"\n") == job.run)
    node.client.requeue(job.id)
    return node.in_run(job.id, job.run + 1)


def test_each_run_has_its_own_process_and_cgroup_and_the_job_ends_after_its_last(idle):
    idle.configure("".join(hook(idle, event, f"cat >>{idle.dir}/hooks") for event in ("prolog", "epilog")))
    node = idle.start()
    first, release = node.gated("echo last; exit 7", before="echo $$;")
    dependant = node.sh("true", after_any=[first.id])
    second = run_again(node, first)
    assert not alive(first.pid) and (first.cgroup is None or second.cgroup == f"{first.cgroup}-run-2")
    node.shake()
    assert node.client.get_job(first.id).pid == second.pid
    third = run_again(node, second)
    step = node.finished("echo step $INSTAR_RUN", in_job=first.id)
    assert (step.state, node.output(step.id)) == ("succeeded", b"step 3\n")
    assert third.cgroup is None or step.cgroup == f"{third.cgroup}/step-1"
    assert node.client.get_job(dependant).state == "queued"
    assert rows(node, "SELECT value FROM facts WHERE name = 'oldest_reader'") == [(b"2",)]
    release()
    assert node.output(first.id, follow=True).split() == [b"%d" % run.pid for run in (first, second, third)] + [b"last"]
    assert (node.client.wait(first.id).exit_code, node.client.wait(dependant).state) == (7, "succeeded")
    seen = [json.loads(line) for line in (node.dir / "hooks").read_text().splitlines()]
    epilogs = [(job["run"], job["state"], job["finishedAt"] is None) for job in seen[1:6:2]]
    assert (len(seen), epilogs) == (8, [(1, "queued", True), (2, "queued", True), (3, "failed", False)])
    assert rows(node, "SELECT value FROM facts WHERE name = 'oldest_reader'") == [(b"1",)]
    by_state = {row.key: row.jobs for row in node.client.get_usage(by="state")}
    assert by_state == {"cancelled": 2, "failed": 1, "succeeded": 1}


def test_a_later_run_outlives_its_keeper_and_its_store(node):
    job = run_again(node, node.running("echo up; exec sleep 600"))
    until(lambda: node.output(job.id) == b"up\nup\n")
    keeper = node.status().keeper_pid
    os.kill(keeper, signal.SIGKILL)
    until(lambda: node.status().keeper_pid not in (None, keeper))
    node.cli("shutdown")
    for path in node.dir.glob("state/instar.db*"):
        path.unlink()
    node.start()
    until(lambda: node.client.list_jobs().jobs)
    assert (node.client.get_job(job.id).pid, node.output(job.id)) == (job.pid, b"up\nup\n")
    assert "its command is unknown" in node.cli("requeue", job.id, status=1).stderr
    node.client.cancel(job.id)
    assert node.client.wait(job.id).state == "cancelled" and not alive(job.pid)


def test_retries_end_with_a_success_or_run_out_and_each_run_has_its_log_and_usage(shared):
    script = "echo a$INSTAR_RUN; echo b$INSTAR_RUN; test $INSTAR_RUN = 3"
    ran = shared.cli("run", "--retries", "5", "sh", "-c", script)
    assert ran.stdout.split() == ["a1", "b1", "a2", "b2", "a3", "b3"]
    id = shared.sh(script, retries=1)
    assert (shared.client.wait(id).state, shared.client.get_job(id).run) == ("failed", 2)
    assert [shared.output(id, run=run, follow=True) for run in (1, 2)] == [b"a1\nb1\n", b"a2\nb2\n"]
    assert [shared.output(id, run=run, tail=tail) for run, tail in ((1, 1), (2, 9))] == [b"b1\n", b"a2\nb2\n"]
    assert shared.cli("logs", "--run", "1", "--grep", "b", id).stdout == "b1\n"
    assert "has no run 3" in shared.cli("logs", "--run", "3", id, status=1).stderr
    runs = shared.client.list_runs(id)
    assert [(run.run, run.exit_code, run.usage.cpu_seconds is not None) for run in runs] == [(1, 1, True), (2, 1, True)]
    assert shared.cli("show", id).stdout.count("exited with status 1") == 3
    assert shared.finished("sleep 600", retries=3, time_seconds=0.05).run == 1


def test_later_runs_append_and_the_first_only_if_asked(shared):
    for append, expected in ((False, "1\n2\n"), (True, "old\n1\n2\n")):
        path = shared.write("out", "old\n")
        shared.finished("echo $INSTAR_RUN; false", retries=1, output="out", append=append)
        assert path.read_text() == expected


def test_a_retry_delay_outlives_the_daemon_and_a_cancel_ends_it(node):
    id = node.sh("echo x; false", retries=3, retry_delay_seconds=3600)
    mourner = node.sh("true", after_fail=[id])
    until(lambda: node.client.get_job(id).run == 2)
    node.shake()
    job = node.client.get_job(id)
    assert (job.state, job.reason, job.position) == ("queued", "waits 1h before retry 1 of 3", None)
    assert 3500 < job.expected_start_at - job.submitted_at < 3700 and node.client.get_job(mourner).state == "queued"
    node.client.cancel(id)
    assert (node.client.wait(id).state, node.client.wait(mourner).state) == ("cancelled", "succeeded")
    assert node.output(id) == b"x\n" and node.metric("instar_jobs_requeued_total", cause="retry") == 1


def test_a_drain_is_over_when_the_last_job_goes_back_to_the_queue(node):
    job, release = node.gated(retries=1)
    drain = node.popen("drain", "--wait")
    until(lambda: node.status().drained)
    release()
    assert drain.wait(PATIENCE) == 0 and "drained" in node.client.get_job(job.id).reason


@pytest.mark.long
def test_crashes_between_runs_never_start_two(node):
    script = "mkdir lock$INSTAR_JOB_ID || echo overlap; echo $INSTAR_RUN; rmdir lock$INSTAR_JOB_ID; false"
    ids = [node.sh(script, retries=150), f"{node.sh(script, retries=150, array='4')}_4"]
    for kill in range(1, 7):
        until(lambda: node.client.get_job(ids[0]).run > 15 * kill)  # noqa: B023
        node.kill_daemon()
    for id in ids:
        assert node.output(id, follow=True).split() == [b"%d" % run for run in range(1, 152)]
        assert [run.run for run in node.client.list_runs(id)] == list(range(51, 152))


def test_each_task_has_its_own_retries_within_the_arrays_limit(shared):
    script = "mkdir one || exit 9; echo $INSTAR_ARRAY_INDEX.$INSTAR_RUN >>order; rmdir one; "
    script += "test $INSTAR_RUN -gt $INSTAR_ARRAY_INDEX"
    array = shared.finished(script, array="0-3%1", retries=2)
    assert (array.array.counts, array.exit_code) == ({"succeeded": 3, "failed": 1}, 1)
    assert (shared.dir / "order").read_text().split() == ["0.1", "1.1", "2.1", "3.1", "1.2", "2.2", "3.2", "2.3", "3.3"]


def test_a_job_that_requeues_itself_goes_to_the_back(idle):
    idle.configure("[queue]\nmax_running = 1")
    node = idle.start()
    node.client.drain()
    script = f"echo $0 >>order; test $INSTAR_RUN = 3 || {{ {node.bin}/instar requeue $INSTAR_JOB_ID; sleep 600; }}"
    ids = [node.submit("sh", "-c", script, "a"), node.submit("--array", "0", "sh", "-c", script, "b")]
    ids.append(node.submit("sh", "-c", "echo c >>order"))
    node.client.undrain()
    node.cli("wait", *ids)
    assert "".join((node.dir / "order").read_text().split()) == "abcabab"


def test_requeue_can_hold_takes_an_array_and_happens_once_for_a_key(shared):
    client, array = shared.client, shared.sh("exec sleep 600", array="0-2%2")
    tasks = [shared.in_run(f"{array}_{index}", 1).id for index in (0, 1)]
    shared.cli("requeue", "--hold", array)
    until(lambda: client.get_job(array).array.counts == {"queued": 3})
    assert "held by" in client.get_job(tasks[0]).reason
    client.unhold(array)
    again = until(lambda: [id for id in tasks if client.get_job(id).state == "running"])[0]
    for _ in range(2):
        client.requeue(again, key="once", hold=True)
    assert until(lambda: client.get_job(again).state == "queued") and client.get_job(again).run == 3
    client.cancel(array)
    assert client.wait(array).array.counts == {"cancelled": 3}
    with pytest.raises(WrongState, match="instar rerun"):
        client.requeue(array)


def test_what_cannot_run_again_is_refused(shared):
    fed = shared.running("cat", stdin=True)
    step = shared.running(in_job=fed.id)
    for call, words in (
        (lambda: shared.client.requeue(fed.id), "reads its input"),
        (lambda: shared.client.requeue(step.id), "is a step"),
        (lambda: shared.sh("true", retries=1, stdin=True), "input cannot be given twice"),
        (lambda: shared.sh("true", preemptible=True, in_job=fed.id), "takes no --preemptible"),
        (lambda: shared.sh("true", retries=1, name="p", part={"nodes": "n"}), "takes no --retries"),
        (lambda: shared.sh("true", retry_delay_seconds=1), "needs --retries"),
    ):
        with pytest.raises(InvalidRequest, match=words):
            call()
    shared.client.cancel(fed.id)


def test_rerun_takes_the_failed_tasks_with_their_values_script_and_environment(node):
    node.write("job.sh", 'echo "$1 $SECRET $INHERITED"; test $1 = b -o $1 = d -o -e mended\n')
    options = ("--env", "SECRET=s", "--output", "%j.out", "--label", "k=v", "--time", "1h", "--sweep", "x=a,b,c,d,e")
    first = node.submit(*options, "--script", "job.sh", "{x}", env={**node.env, "INHERITED": "i"})
    node.cli("wait", first, status=1)
    (node.dir / "job.sh").unlink()
    node.write("mended", "")
    node.shake()
    ran = node.cli("rerun", "--failed", first, "--time", "2h", "--array", "%1", "--key", "k")
    second = node.client.wait(ran.stdout.strip())
    assert (second.state, second.array.indices, second.array.limit, ran.stderr) == ("succeeded", "0,2,4", 1, "")
    assert (second.time_seconds, second.labels) == (7200, {"k": "v"})
    assert [path.read_text() for path in sorted(node.dir.glob(f"{second.id}_*"))] == ["a s i\n", "c s i\n", "e s i\n"]
    assert node.cli("rerun", "--failed", first, "--time", "2h", "--array", "%1", "--key", "k").stdout == ran.stdout
    assert "nothing failed" in node.cli("rerun", "--failed", second.id, status=1).stderr
    assert "give SECRET again" in node.cli("rerun", second.id, status=1).stderr
    ran = node.cli("rerun", f"{second.id}_2", "--env", "SECRET=t", env={**node.env, "INHERITED": "now"})
    node.cli("wait", third := ran.stdout.strip())
    assert "gets yours" in ran.stderr and (node.dir / f"{third}_2.out").read_text() == "c t now\n"
    assert node.client.prune(older_than_seconds=0) == 3
    assert rows(node, "SELECT count(*) FROM recipes UNION ALL SELECT count(*) FROM sweeps") == [(0,), (0,)]
    assert rows(node, "SELECT sum(abs(value)) FROM tallies WHERE name GLOB 'stored*'") == [(0,)]


def test_rerun_includes_tasks_that_never_started_and_refuses_what_has_not_ended(shared):
    array = shared.sh("test $INSTAR_ARRAY_INDEX = 0 || sleep 600", array="0-4999%1")
    shared.in_run(f"{array}_1", 1)
    with pytest.raises(WrongState, match="still running"):
        shared.client.rerun(array)
    shared.client.cancel(array)
    shared.client.wait(array)
    again = shared.client.rerun(array, failed=True, hold=True)
    assert shared.client.cancel(again).array.indices == "1-4999"


def test_rerun_keeps_the_rlimits_that_were_chosen_and_not_those_of_an_old_config(idle):
    idle.configure("[jobs]\nrlimits = { nofile = 777 }")
    node = idle.start()
    job = node.finished("false", rlimits={"core": 0})
    node.configure()
    node.client.reconfigure()
    assert node.client.wait(node.client.rerun(job.id)).rlimits == {"core": "0"} != job.rlimits


def test_the_environment_of_a_failed_job_goes_after_its_time(idle):
    idle.configure('[retention]\nrerun = "1s"')
    node = idle.start()
    failed = node.finished("false", env={"TOKEN": "hunter2"})
    until(lambda: rows(node, "SELECT env FROM recipes") == [(None,)])
    with pytest.raises(CallError, match=r"retention\.rerun; give TOKEN again"):
        node.client.rerun(failed.id)
