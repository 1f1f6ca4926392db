"""Scripts, sweeps, holds, times to begin, warnings and selectors."""

import os
import signal
import time

import numpy
import pytest

from instar.errors import CallError
from tests.support.harness import until

GREETING = '#!/bin/sh -e\necho "hi $1"\nfalse\necho unreached\n'


@pytest.mark.parametrize(
    "saved",
    [
        GREETING.encode(),
        GREETING.replace("\n", "\r\n").encode(),
        GREETING.replace("\n", "\r\n").encode("utf-8-sig"),
        GREETING.replace("\n", "\r").encode(),
        GREETING.encode("utf-16"),
        b'echo "hi $1" # caf\xe9\nexit 1\n\0\xff',
    ],
)
def test_a_script_runs_as_people_save_it(shared, saved):
    shared.write("job", saved)
    assert shared.cli("run", "--script", "job", "--", "-a b", status=1).stdout == "hi -a b\n"


def test_a_script_is_a_copy_that_outlives_the_daemon_and_goes_with_its_job(node):
    node.write("job.sh", "#!/usr/bin/env python3\nimport sys\nprint(open(sys.argv[0]).read().count('#'), sys.argv[1:])")
    id = node.submit("--hold", "--script", "job.sh", "a")
    node.write("job.sh", "changed")
    node.shake()
    node.cli("unhold", id)
    assert node.output(id, follow=True) == b"2 ['a']\n" and node.client.wait(id).command == ["job.sh", "a"]
    assert node.cli("run", "--script", "-", input="echo from stdin\n").stdout == "from stdin\n"
    until(lambda: os.listdir(node.dir / "instar-scripts") == [])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_only_its_user_can_read_the_copy_of_a_script(shared):
    job = shared.client.wait(shared.client.submit(["s"], script=b"stat -c '%U %a' $0", user="nobody", cwd="/"))
    assert shared.output(job.id) == b"nobody 500\n"


@pytest.mark.parametrize(
    ("words", "input", "problem"),
    [
        (["--script", "/no/such"], None, "cannot read the script /no/such: No such file"),
        (["--script", "/"], None, "Is a directory"),
        (["--script", "/dev/zero"], None, "larger than 1 MiB"),
        (["--script", "/bin/true"], None, "is a program and no script"),
        (["--script", "-"], " \n", "the script is empty"),
        (["--script", "-"], "#!\necho", "must name an interpreter"),
        (["--each", "-", "true"], "\n \n", "--each has no values"),
        (["--each", "-", "true"], "a\0b", "holds a NUL"),
        (["--each", "-", "bash", "-euo", "pipefail", "-c", "echo {}"], "a; reboot", 'write "$INSTAR_ITEM" for {}'),
        (["--sweep", "a=1,$(id)", "env", "sh", "-ec", "echo {a}"], None, 'write "$a" for {a}'),
        (["--sweep", "a=1", "--sweep", "a=2", "true"], None, "swept twice"),
        (["--sweep", "a-b=1", "true"], None, "cannot be swept"),
        (["--sweep", "INSTAR_RUN=1", "true"], None, "cannot be swept"),
        (["--sweep", "CUDA_VISIBLE_DEVICES=0,1", "true"], None, "with --gpus 1"),
        (["--each", "-", "echo", "{}" * 100], "x" * 4000, "also with its values filled in"),
        (["--each", "-", "--sweep", "a=" + "x" * 3000, "true"], "x" * 3000, "at most 4096 characters"),
        (["--sweep", "a=1,2", "--array", "0-2", "true"], None, "make the tasks 0-1"),
        (["--sweep", "a=1,2", "--output", "same", "true"], None, "overwrite each other"),
        ([*(f"--sweep={name}=1,2,3,4" for name in "abcdefghijk"), "true"], None, "at most 1000000 tasks"),
        (["--sweep", "a=1,2", "--output", "{a}-%a", "true"], None, "use %a"),
        (["--array", "%2", "true"], None, "needs its indices"),
        (["--after-ok", "1_[1-2]", "true"], None, "only selectors take a range"),
        (["--append", "true"], None, "needs --output"),
        (["--warn-to", "all", "true"], None, "needs --warn"),
        (["--hold", "--now", "true"], None, "cannot both"),
        (["--after-ok", "1", "--after-fail", "1", "true"], None, "can never start"),
    ],
)
def test_bad_input_is_refused_at_submit(shared, words, input, problem):
    assert problem in shared.cli("submit", *words, input=input, status=1).stderr


@pytest.mark.parametrize("words", [["--sweep", "a="], ["--begin", "25:00"], ["--begin", "60"]])
def test_a_wrong_command_line_says_how_to_write_it(shared, words):
    assert words[0] in shared.cli("submit", *words, "true", status=2).stderr.splitlines()[-1]


def test_options_that_may_be_the_scripts_wipe_no_file(shared):
    model, _ = shared.write("model", "weights"), shared.write("train", 'echo "$@"')
    assert "would overwrite model" in shared.cli("run", "--script", "train", "--output", "model", status=2).stderr
    assert "put -- before" in shared.cli("run", "--script", "train", "--lr", "1", status=2).stderr
    assert shared.cli("run", "--script", "train", "--", "--output", "model").stdout == "--output model\n"
    assert model.read_text() == "weights"
    shared.cli("run", "--output", "model", "--script", "train", "x")
    assert model.read_text() == "x\n"


def test_values_that_would_go_unused_get_a_warning(shared):
    warned = shared.cli("submit", "--each", "-", "--sweep", "lr=1", "true", "{LR}", "{.}", "{print}", input="a").stderr
    assert [line.split()[2:4] for line in warned.splitlines()] == [["the", "command"], ["{LR}", "is"], ["{.}", "is"]]
    assert "given twice" in shared.cli("submit", "--each", "a", "--each", "b", "true", status=2).stderr


def test_a_sweep_is_the_product_and_outlives_the_daemon(node):
    command = ["sh", "-c", 'echo {seed} ${lr} "$@"', "sh", "--lr={lr}", "{other}", "{}"]
    id = node.submit("--hold", "--sweep", r"lr=0.1,{seed}\, x", "--sweep", "seed=1,2", "--array", "%3", *command)
    assert node.client.get_job(f"{id}_3").variables == {"lr": "{seed}, x", "seed": "2"}
    node.shake()
    node.cli("unhold", id)
    assert node.client.wait(id).array.limit == 3
    assert [node.output(f"{id}_{index}").decode() for index in range(4)] == [
        f"{seed} {lr} --lr={lr} {{other}} {{}}\n" for lr in ("0.1", "{seed}, x") for seed in (1, 2)
    ]


def test_a_task_shows_its_values_also_in_a_long_command_and_a_script_keeps_its_name(shared):
    id = shared.client.submit(["{}", "{}", "x" * 2000], script="basename $0", each=["{}{}"])
    assert shared.client.wait(f"{id}_0").command[:2] == ["{}", "{}{}"] and shared.output(f"{id}_0") == b"{}\n"


def test_an_item_stays_one_argument(shared):
    items = [b"two words", b"$(touch pwned); `x` '\"", b"caf\xe9", b" -n *", b"{}"]
    shared.write("list", b"\xef\xbb\xbf" + b"\r\n\r\n".join(items))
    id = shared.submit("--each", "list", "sh", "-c", 'printf "%s|" $# "$1" "$INSTAR_ITEM"', "sh", "{}")
    shared.cli("wait", id)
    assert [shared.output(f"{id}_{index}") for index in range(5)] == [b"1|%s|%s|" % (item, item) for item in items]
    id = shared.client.submit(["echo", "{}", "{n}"], each=[shared.dir], sweep={"n": numpy.arange(1)})
    assert shared.output(f"{id}_0", follow=True).decode() == f"{shared.dir} 0\n"


def test_holds_and_times_to_begin_outlive_the_daemon_and_hold_up_nobody(idle):
    idle.configure("[queue]\nmax_running = 1")
    node, client = idle.start(), idle.client
    held, late = node.submit("--hold", "true"), node.submit("--begin", "2100-01-01T09:00", "true")
    _, release = node.gated("true")
    array = node.sh("echo $INSTAR_ARRAY_INDEX >>ran", array="0-5")
    node.cli("hold", f"{array}_[1-2,4]")
    node.shake()
    release()
    until(lambda: client.get_job(array).array.counts == {"succeeded": 3, "queued": 3})
    reasons = [client.get_job(id).reason for id in (held, late, f"{array}_4", array)]
    assert [each.split()[0] for each in reasons] == ["held", "begins", "held", "its"]
    assert client.get_job(late).expected_start_at == time.mktime((2100, 1, 1, 9, 0, 0, 0, 0, -1))
    node.cli("cancel", f"{array}_2")
    listed = node.json("ps", "--tasks", "--state", "queued", array)["jobs"]
    assert [job["id"] for job in listed] == [array, f"{array}_1", f"{array}_4"]
    node.cli("unhold", array, held)
    assert (client.wait(held).state, client.wait(array).array.counts) == ("succeeded", {"succeeded": 5, "cancelled": 1})
    assert (node.dir / "ran").read_text().split() == ["0", "3", "5", "1", "4"]
    soon = client.wait(node.submit("--begin", "300ms", "true"))
    assert soon.started_at >= soon.submitted_at + 0.3


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_users_cannot_lift_an_admins_hold_or_select_the_jobs_of_others(idle):
    idle.configure('[access]\nusers = ["nobody"]')
    node = idle.start()
    theirs, ours = node.sh("false", hold=True), node.finished("false")
    with node.raw(65534) as user:
        id = user.call("Submit", command=["true"], hold=True)["id"]
        assert [job["id"] for job in user.call("ListJobs", controllable=True)["jobs"]] == [id]
        node.client.hold(id)
        for method, target in (("Unhold", id), ("Hold", theirs), ("Requeue", theirs), ("Rerun", ours.id)):
            user.send(method, {"id": target})
            assert user.receive()["error"] == "io.instar.PermissionDenied"


def test_after_fail_is_cancelled_by_any_success(shared):
    failed, fine, slow = shared.finished("false"), shared.sh("true", hold=True), shared.sh("true", hold=True)
    starts, in_vain = (shared.submit("--after-fail", ids, "true") for ids in (failed.id, f"{fine},{slow}"))
    shared.client.unhold(fine)
    assert shared.client.wait(starts).state == "succeeded"
    assert shared.client.wait(in_vain).reason == f"cancelled, as job {fine} succeeded"
    shared.client.cancel(slow)


@pytest.mark.parametrize(
    ("whom", "warned"), [("main", {"main"}), ("all", {"main", "child", "step"}), ("steps", {"step"})]
)
def test_a_warning_goes_to_whom_it_was_meant_for(shared, tmp_path, whom, warned):
    script = "trap 'touch $0' USR1; trap 'touch $0.done' USR2; touch $0.up; while :; do sleep 0.02; done"
    timing = {"time_seconds": 3600, "warn_signal": signal.SIGUSR1, "warn_seconds": 600, "warn_to": whom}
    id = shared.client.submit(["sh", "-c", f'sh -c "$1" child & {script}', "main", script], cwd=tmp_path, **timing)
    shared.in_run(shared.client.submit(["sh", "-c", script, "step"], cwd=tmp_path, in_job=id), 1)
    until(lambda: len(list(tmp_path.glob("*.up"))) == 3)
    shared.client.update(id, time_seconds=600.001)
    until(lambda: all((tmp_path / name).exists() for name in warned))
    shared.client.signal(id, signal.SIGUSR2, all=True)
    until(lambda: len(list(tmp_path.glob("*.done"))) == 3)
    shared.client.cancel(id)
    assert {path.name for path in tmp_path.iterdir() if not path.suffix} == warned


def test_selectors_and_a_new_limit_for_a_running_array(node):
    client = node.client
    other, array = node.running(name="other"), node.sh("exec sleep 600", array="0-9%1", name="sweep", labels={"k": "v"})

    def counts():
        return client.get_job(array).array.counts

    node.cli("update", array, "--array", "%3")
    until(lambda: counts() == {"running": 3, "queued": 7})
    node.cli("update", array, "--array", "%1")
    assert "is no array" in node.cli("update", other.id, "--array", "%1", status=1).stderr
    assert [job["id"] for job in node.json("ps", f"{array}_[2-3,9-99]")["jobs"]] == [f"{array}_{n}" for n in (2, 3, 9)]
    node.in_run(f"{array}_0", 1)
    node.cli("signal", "KILL", "--all", f"{array}_[0,5]")
    node.cli("cancel", "--state", "queued", "--label", "k=v")
    until(lambda: counts() == {"running": 2, "failed": 1, "cancelled": 7})
    assert "no job matches" in node.cli("cancel", "--name", "swep", status=1).stderr
    assert "by id, or with --name" in node.cli("cancel", status=2).stderr
    node.cli("cancel", "--name", "sweep", "--user", other.user)
    node.cli("wait", "--name", "sweep", status=143)
    assert [job["id"] for job in node.json("ps")["jobs"]] == [other.id]
    with pytest.raises(CallError, match="is no array"):
        client.list_jobs(ids=[f"{other.id}_[1]"])


def test_a_range_is_listed_whole_through_its_pages(shared):
    array = shared.sh("true", array="0-1999:2", hold=True)
    listed = shared.client.iter_jobs(ids=[f"{array}_[10-1500]", array], page_size=77)
    assert [job.id for job in listed] == [*(f"{array}_{index}" for index in range(10, 1501, 2)), array]
    shared.client.cancel(array)
