"""Arrays and steps."""

import pytest

from tests.support.harness import PATIENCE, Terminal, alive, until


@pytest.mark.long
def test_ten_thousand_tasks_run_exactly_once_through_reconfigures_and_a_kill(node):
    id = node.sh("echo $INSTAR_ARRAY_INDEX >>ran; exit $((INSTAR_ARRAY_INDEX % 7))", array="0-9999%4")
    for round in range(20):
        if round == 10:
            node.kill_daemon()
        node.client.reconfigure()
        assert node.client.get_job(id).state == "running"
    waiter = node.popen("wait", id)
    for count in range(100, 10_001, 100):  # So that a stall fails, and a busy machine does not.
        until(lambda: (node.dir / "ran").read_bytes().count(b"\n") >= count, f"{count} tasks")  # noqa: B023
    assert "the first that did not succeed" in waiter.communicate(timeout=PATIENCE)[1] and waiter.returncode == 1
    assert sorted(map(int, (node.dir / "ran").read_text().split())) == list(range(10_000))
    tasks = node.json("ps", "--all", "--tasks")["jobs"][1:]
    assert [(task["arrayIndex"], task["exitCode"]) for task in tasks] == [(n, n % 7) for n in range(10_000)]
    assert node.client.get_job(id).array.counts == {"succeeded": 1429, "failed": 8571}


def test_lists_strides_and_output_names(shared):
    script = "echo $INSTAR_ARRAY_ID $INSTAR_ARRAY_INDEX"
    id = shared.cli("submit", "--array", "1,10-20:5", "--output", "t%a.txt", "sh", "-c", script).stdout.strip()
    shared.cli("wait", id)
    assert {path.name: path.read_text() for path in shared.dir.glob("t*.txt")} == {
        f"t{index}.txt": f"{id} {index}\n" for index in (1, 10, 15, 20)
    }
    assert shared.client.get_job(id).array.limit == shared.status().total.cpus


@pytest.mark.parametrize(
    ("array", "words"),
    [("5-1", "0-99"), ("1,1", "twice"), ("0-9%0", "at once"), ("0-99999999", "at most"), ("", "0-99")],
)
def test_a_bad_array_is_refused(shared, array, words):
    assert words in shared.cli("submit", "--array", array, "true", status=1).stderr


def test_one_task_or_all_can_be_cancelled_and_ps_folds_them(shared):
    id = shared.sh("exec sleep 600", array="0-99%2")
    until(lambda: shared.client.get_job(f"{id}_1").state == "running")
    shared.cli("cancel", f"{id}_2", f"{id}_0")
    until(lambda: shared.client.get_job(f"{id}_3").state == "running")
    (row,) = shared.cli("ps").stdout.splitlines()[1:]
    assert "96 queued" in row and "2 cancelled" in row
    last = shared.popen("wait", f"{id}_99")
    with Terminal(shared, "wait", id) as terminal:
        terminal.expect("2/100")
        shared.cli("cancel", id)
        assert terminal.status() == 143 == last.wait()


def test_a_step_shares_its_jobs_cgroup_and_ends_with_it(each_backend):
    node = each_backend
    job, release = node.gated("true")
    said = node.cli("run", "--in", job.id, "sh", "-c", "echo $INSTAR_STEP_ID; cat /proc/$$/cgroup; exit 4", status=4)
    assert said.stdout.startswith(f"{job.id}.1\n") and (f"job-{job.id}/step-1" in said.stdout) == bool(job.cgroup)
    assert node.client.get_job(f"{job.id}.1").usage.cpu_seconds is not None and node.output(job.id) == b""
    assert "takes no --memory" in node.cli("run", "--in", job.id, "--memory", "1G", "true", status=125).stderr
    step = node.running(in_job=job.id)
    node.client.reconfigure()
    node.kill_daemon()
    release()
    assert node.client.wait(job.id).state == "succeeded" and not alive(step.pid)
    assert node.client.get_job(step.id).reason == f"ended with job {job.id}"
    assert "can take no step" in node.cli("submit", "--in", job.id, "true", status=1).stderr


def test_an_array_starts_although_a_task_was_cancelled_as_its_wait_ended(node):
    node.client.drain()
    first = node.sh("true")
    array = node.sh("true", array="0-1", after_any=[first])
    with node.raw() as raw:
        raw.sock.sendall(
            b"".join(
                b'{"method":"io.instar.Cancel","parameters":{"id":"%b"}}\0' % id.encode()
                for id in (first, f"{array}_0")
            )
        )
        assert "error" not in raw.receive() | raw.receive()
    node.client.undrain()
    assert node.client.wait(array).array.counts == {"cancelled": 1, "succeeded": 1}


def test_an_array_is_listed_as_queued_and_shows_what_its_tasks_use(shared):
    array = shared.sh("i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done; echo up; exec sleep 600", array="0-99%2")
    until(lambda: shared.output(f"{array}_0") and shared.output(f"{array}_1"))
    for state, is_listed in (("queued", True), ("running", True), ("suspended", False), ("queued,failed", True)):
        assert (array in [job["id"] for job in shared.json("ps", "--state", state)["jobs"]]) == is_listed
    tasks = [shared.client.get_job(f"{array}_{index}").usage for index in (0, 1)]
    usage = shared.client.get_job(array).usage
    assert usage.cpu_seconds >= sum(task.cpu_seconds for task in tasks) > 0
    assert (usage.memory_bytes is None) == (tasks[0].memory_bytes is None)
    shared.client.cancel(array)
    assert shared.client.wait(array).usage.memory_bytes is None


@pytest.mark.parametrize(
    ("path", "clashes"),
    [("o%%a", True), ("/dev/shm/o", True), ("/dev/../tmp/o", True), ("o%%%a", False), ("/dev/null", False)],
)
def test_tasks_may_not_share_an_output_file(shared, path, clashes):
    result = shared.cli("submit", "--array", "0-1", "--output", path, "true", status=int(clashes))
    assert ("overwrite each other" in result.stderr) == clashes
