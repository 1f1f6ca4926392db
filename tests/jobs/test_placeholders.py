"""What a run fills in, the numbers of tasks, and steps that take turns."""

import time

import pytest

from instar.errors import CannotStart, InvalidRequest


def test_each_task_has_a_number_that_no_job_gets(shared, tmp_path):
    client = shared.client
    run_env = {"FOUND": "%{number} %{array} %{index:3} %{id} %%{id} %j %{other}", "GONE": "%{restarts}"}
    files = {"output": str(tmp_path / "%{number}/out"), "make_folders": True}
    id = shared.sh(
        'echo "$FOUND" ${GONE-unset}', array="9,2-3", numbered=True, run_env=run_env, env={"GONE": "1"}, **files
    )
    assert int(shared.sh("true")) == int(id) + 3 and client.wait(id).state == "succeeded"
    for index, number in ((9, int(id) + 1), (2, int(id) + 2), (3, int(id))):
        assert client.get_job(f"{id}_{index}").number == number
        expected = f"{number} {id} 00{index} {id}_{index} %{{id}} %j %{{other}} unset\n"
        assert (tmp_path / f"{number}/out").read_text() == expected
    assert client.get_job(id).array.reached == 3
    with pytest.raises(InvalidRequest, match="numbered is for"):
        shared.sh("true", numbered=True)


def test_since_leaves_out_what_ended_before(shared):
    old, running = shared.finished("true", name="since").id, shared.running(name="since").id
    moment = time.time()
    new = shared.finished("true", name="since").id
    assert [job.id for job in shared.client.iter_jobs(all=True, name="since", since_at=moment)] == [running, new]
    assert shared.client.list_jobs(ids=[old], since_at=moment).jobs == []
    assert shared.client.update(running, name="other").name == "other"
    shared.client.cancel(running)


@pytest.mark.long
def test_a_step_waits_for_its_share_across_handoffs(idle):
    idle.configure('[gpus]\ndevices = ["/dev/full", "/dev/zero"]\nenforce = false\n')
    client = idle.start().client
    id = idle.running(gpus=2).id
    first, second = (idle.sh("exec sleep 600", in_job=id, share={"gpus": 1}) for _ in range(2))
    with pytest.raises(CannotStart, match="asks for 3 GPUs"):
        idle.sh("true", in_job=id, share={"gpus": 3})
    with idle.raw() as waiting:
        waiting.send("Submit", {"command": ["sleep", "600"], "inJob": id, "share": {"gpus": 1}})
        client.reconfigure()
        idle.roll_back()
        assert idle.finished("true", in_job=id).id == f"{id}.3"  # One without a share waits for nobody.
        client.cancel(first)
        third = waiting.receive()["parameters"]["id"]
        idle.kill_daemon()
    assert [client.get_job(each).share.gpu_positions for each in (second, third)] == [[1], [0]]
    step = {"command": ["true"], "inJob": id, "share": {"gpus": 1}}
    with idle.sent_together(("Submit", step), ("Cancel", {"id": id})) as (waiting, _):
        assert waiting.receive()["error"] == "io.instar.WrongState"
