"""Prologs, epilogs, and chains of hooks across a handoff or a crash."""

import json
import os
from pathlib import Path

import pytest

from tests.support.harness import hook, until

EVENTS = ("prolog", "postsuspend", "preresume", "epilog")


def test_hooks_get_the_job_and_none_of_its_environment_or_cgroup(idle):
    script = "cat >$0.job; env >$0.env; cat /proc/self/cgroup >$0.cgroup"
    plugin = idle.plugin("extra", "def setup(context):\n context.add_hook('epilog', ['./epilog'])")
    hook(idle, "epilog", script)
    idle.configure(hook(idle, "prolog", script) + plugin)
    job = idle.start().finished("exit 3", env={"SECRET": "hunter2"})
    seen = {event: json.loads((idle.dir / f"{event}.job").read_text()) for event in ("prolog", "epilog")}
    assert (seen["prolog"]["id"], seen["epilog"]["state"], seen["epilog"]["exitCode"]) == (job.id, "failed", 3)
    for event in seen:
        assert "hunter2" not in "".join((idle.dir / f"{event}.{what}").read_text() for what in ("job", "env"))
        assert f"job-{job.id}" not in (idle.dir / f"{event}.cgroup").read_text()


@pytest.mark.parametrize(
    ("script", "words"),
    [("echo no scratch >&2; exit 1", "no scratch"), ("kill -9 $$", "SIGKILL"), ("exec sleep 600", "timed out")],
)
def test_a_failed_prolog_fails_the_job_and_the_epilog_still_runs(idle, script, words):
    timeout = "0.3s" if "sleep" in script else "60s"
    idle.configure(hook(idle, "prolog", script, timeout) + hook(idle, "epilog", "touch $0.ran"))
    assert words in idle.start().cli("run", "touch", "job.ran", status=126).stderr
    assert (idle.dir / "epilog.ran").exists() and not (idle.dir / "job.ran").exists()


def test_every_epilog_runs_whatever_the_outcome_and_changes_none(idle):
    idle.configure(hook(idle, "epilog", "exit 1", name="bad") + hook(idle, "epilog", "echo $INSTAR_JOB_ID >>$0.ran"))
    node = idle.start()
    ids = [node.sh("true"), node.sh("sleep 600", time_seconds=0.05), node.client.submit(["absent"]), node.running().id]
    node.client.cancel(ids[-1])
    assert [node.client.wait(id).state for id in ids] == ["succeeded", "timeout", "failed", "cancelled"]
    assert sorted((node.dir / "epilog.ran").read_text().split()) == ids


@pytest.mark.parametrize("how", ["reconfigure", "rollback", "kill"])
def test_a_chain_neither_repeats_nor_skips_a_hook(idle, how):
    node, trace, gate = idle, idle.write("trace", ""), idle.dir / "gate"
    os.mkfifo(gate)
    config = "".join(
        hook(node, event, f"echo {event}{step} >>{trace}" + f"; read _ <{gate}" * (step == 2), name=f"{event}{step}")
        for event in EVENTS
        for step in (1, 2, 3)
    )
    node.configure(config)
    node.start()

    def disturb_and_go_on(event):
        until(lambda: trace.read_text().endswith(f"{event}2\n"))
        assert node.status().jobs["queued"] == 0  # A hook stalls no call.
        if how == "reconfigure":
            node.configure()  # The chain in flight goes on, although the config drops it.
            node.client.reconfigure()
            node.configure(config)
        {"reconfigure": node.client.reconfigure, "rollback": node.roll_back, "kill": node.kill_daemon}[how]()
        Path(gate).write_text("\n")

    id = node.sh("exec sleep 600")
    disturb_and_go_on("prolog")
    until(lambda: node.client.get_job(id).state == "running")
    node.client.suspend(id)
    disturb_and_go_on("postsuspend")
    resume = node.popen("resume", id)
    disturb_and_go_on("preresume")
    assert resume.wait() == 0
    node.client.cancel(id)
    disturb_and_go_on("epilog")
    assert [each.outcome for each in node.client.wait(id).hooks] == ["accepted"] * 12
    assert trace.read_text().split() == [f"{event}{step}" for event in EVENTS for step in (1, 2, 3)]


def test_a_hook_that_cannot_run_is_a_config_error(idle):
    idle.configure(hook(idle, "prolog", "true"))
    (idle.dir / "prolog").chmod(0o644)
    assert "line 3: hooks[0].command" in (said := idle.instard("--check").stderr) and "chmod +x" in said
