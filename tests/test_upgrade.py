"""A running earlier release hands everything over to this tree, and takes it back."""

import base64
import subprocess

import pytest

from harness import ROOT, alive, free_port, hook, until
from test_install import Environment, build_wheel, copy_source

# The subject of one commit for each version of the stored formats. A subject, unlike a hash, survives a rebase.
EARLIER = ["Test upgrades from here, with formats at version 1"]


def check_out(subject, folder):
    log = subprocess.run(["git", "log", "--format=%H %s"], cwd=ROOT, capture_output=True, text=True).stdout
    if len(log.splitlines()) < 2 or (ROOT / ".git/shallow").exists():
        pytest.skip("needs the git history")
    (commit,) = [line[:40] for line in log.splitlines() if line[41:] == subject]
    folder.mkdir()
    subprocess.run(
        ["tar", "-x", "-C", folder], input=subprocess.check_output(["git", "archive", commit], cwd=ROOT), check=True
    )
    return folder


@pytest.mark.parametrize("subject", EARLIER)
def test_an_earlier_commit_hands_over_to_this_tree_and_back(make_node, tmp_path, subject):
    for name, source in (("old", check_out(subject, tmp_path / "a")), ("new", copy_source(tmp_path / "b", "99.0"))):
        Environment(tmp_path / name).install(build_wheel(source))
    (current := tmp_path / "current").symlink_to("old")
    node = make_node(bin=current / "bin")
    web = f'[services.web]\ncommand = ["sleep", "600"]\nlisten = ["127.0.0.1:{free_port()}"]\nsettle = "0"\n'
    node.configure(web + hook(node, "preresume", "until test -e $0.go; do sleep 0.02; done"))
    client, earlier = node.start().client, node.status().version
    done, frozen = node.finished("echo kept; exit 3"), node.running()
    job, release = node.gated("echo after; exit 7", before="echo before;")
    queued = node.sh("true", array="0-2", after_any=[job.id])
    fed = node.running("cat", stdin=True)
    client.suspend(frozen.id)
    with node.raw() as logs, node.raw() as waiting, node.raw() as events, node.raw() as resuming:
        logs.send("Logs", {"id": job.id, "follow": True}, more=True)
        waiting.send("Wait", {"id": job.id})
        events.send("Events", {"cursor": 0}, more=True)
        resuming.send("Resume", {"id": frozen.id})
        for offset, (name, version) in enumerate((("new", "99.0"), ("old", earlier), ("new", "99.0"))):
            instance = until(lambda: client.get_job("web:0").pid)
            current.unlink()
            current.symlink_to(name)
            client.reconfigure()
            assert (node.status().version, node.status().keeper_version) == (version, version)
            assert alive(job.pid) and client.get_job("web:0").pid == instance
            assert (client.get_job(done.id).exit_code, node.output(done.id)) == (3, b"kept\n")
            client.restart_services("web")
            client.input(fed.id, b"x", offset=offset, close=offset == 2)
        release()
        node.write("preresume.go", "")
        output = b""
        while (reply := logs.receive()).get("continues"):
            output += base64.b64decode(reply["parameters"]["data"])
        assert output == b"before\nafter\n" and waiting.receive()["parameters"]["job"]["exitCode"] == 7
        assert resuming.receive()["parameters"]["job"]["state"] == "running"
        assert client.wait(queued).state == "succeeded" and node.output(fed.id, follow=True) == b"xxx"
        last = node.status().cursor
        assert [events.receive()["parameters"]["cursor"] for _ in range(last)] == list(range(1, last + 1))
    node.kill_daemon()  # The earlier front starts this tree's daemon.
    node.assert_healthy()
